#include "mesh/slurm.hpp"

#include <cofab/mesh.hpp>
#include <cofab/within.hpp>

#include <asio/co_spawn.hpp>

#include <fmt/ranges.h>

#include <charconv>
#include <sstream>

#include "support/log.hpp"

namespace cofab::detail::launcher {
namespace {

std::string_view slurm_variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only read
  return value ? value : "";
}

/// Of a range or a list, the first.
unsigned slurm_number(const char* name, unsigned least, unsigned most) {
  const std::string_view text = slurm_variable(name);
  const char* const end = text.data() + std::min(text.size(), text.find_first_of("-,"));
  unsigned number = 0;
  const auto [rest, problem] = std::from_chars(std::to_address(text.begin()), end, number);
  if (problem != std::errc() || rest != end || number < least || number > most)
    raise(errc::invalid_argument, "{}={:?} is not a number from {} to {}, as srun would set", name, text, least, most);
  return number;
}

// Below the ports that the kernel hands out, and different for steps that may share a host.
std::uint16_t port_for(unsigned job, unsigned step) {
  if (!slurm_variable("SLURM_STEP_RESV_PORTS").empty())
    return static_cast<std::uint16_t>(slurm_number("SLURM_STEP_RESV_PORTS", 1, UINT16_MAX));
  return static_cast<std::uint16_t>(20'000 + ((job * std::uint64_t{101} + step) % 12'007));
}

/// Each task sends "step rank address", and gets every address back, one to a line.
class meeting {
 public:
  meeting(const slurm_step& step, const runtime& on, const std::string& own_address, time_point deadline)
      : step_(step), runtime_(on), deadline_(deadline), addresses_(step.tasks.size) {
    addresses_[step.tasks.rank] = own_address;
  }

  asio::awaitable<std::vector<std::string>> host() {
    const listener door =
        runtime_.listen(fmt::format("{}:{}", step_.tasks.on_one_host ? "127.0.0.1" : "0.0.0.0", step_.port));
    while (guests_.size() + 1 < addresses_.size()) {
      const session guest = co_await door.async_accept(within(deadline_));
      co_await admit(guest);
    }
    const std::string all = fmt::format("{}", fmt::join(addresses_, "\n"));
    for (const session& guest : guests_) co_await guest.async_send(all, within(deadline_));
    for (const session& guest : guests_) co_await guest.async_close(within(deadline_));
    co_return addresses_;
  }

  asio::awaitable<std::vector<std::string>> attend() {
    const session first = co_await reach_host();
    const std::string own = fmt::format("{} {} {}", step_.name, step_.tasks.rank, addresses_[step_.tasks.rank]);
    co_await first.async_send(own, within(deadline_));
    const message all = co_await first.async_receive(within(deadline_));
    std::istringstream lines{std::string(all.text())};
    for (std::string& address : addresses_) std::getline(lines, address);
    co_await first.async_close(within(deadline_));
    co_return addresses_;
  }

 private:
  // Whoever is not a task of this step is passed over.
  asio::awaitable<void> admit(session guest) {
    message said;
    try {
      said = co_await guest.async_receive(within(*runtime_.settings().connect_timeout));
    } catch (const asio_exception&) {
      co_return;
    }
    std::string name;
    std::size_t rank = 0;
    std::string address;
    std::istringstream(std::string(said.text())) >> name >> rank >> address;
    if (name != step_.name || address.empty() || rank >= addresses_.size() || !addresses_[rank].empty()) co_return;
    addresses_[rank] = address;
    guests_.push_back(guest);
  }

  asio::awaitable<session> reach_host() {
    const std::string address =
        fmt::format("{}:{}", step_.tasks.on_one_host ? "127.0.0.1" : step_.first_host, step_.port);
    for (;;) {
      try {
        co_return co_await runtime_.async_connect(address);
      } catch (const error& failure) {
        const bool early = failure.code() == std::errc::connection_refused || failure.code() == errc::timed_out;
        if (!early) throw;
      }
      co_await runtime_.async_sleep(std::chrono::milliseconds(50), within(deadline_));
    }
  }

  const slurm_step& step_;
  runtime runtime_;
  time_point deadline_;
  std::vector<std::string> addresses_;
  std::vector<session> guests_;
};

}  // namespace

std::string first_host_of(std::string_view list) {
  std::string name;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return name;
}

std::optional<slurm_step> slurm_step::of_this_process() {
  const std::string_view hosts = slurm_variable("SLURM_STEP_NODELIST");
  if (hosts.empty()) return std::nullopt;
  const unsigned size = slurm_number(
      slurm_variable("SLURM_STEP_NUM_TASKS").empty() ? "SLURM_NTASKS" : "SLURM_STEP_NUM_TASKS", 1, mesh::max_size);
  const unsigned job = slurm_number("SLURM_JOB_ID", 0, UINT32_MAX);
  const unsigned step = slurm_number("SLURM_STEP_ID", 0, UINT32_MAX);
  const std::string first = first_host_of(hosts);
  return slurm_step{{slurm_number("SLURM_PROCID", 0, size - 1), size, first == hosts},
                    fmt::format("{}.{}", job, step),
                    first,
                    port_for(job, step)};
}

// On a runtime of its own, since the caller's is not running, and may be kept off the network that the names are on.
std::vector<std::string> slurm_step::exchange(const settings& config, const std::string& own_address,
                                              std::chrono::milliseconds patience) const {
  options plain{.provider = "tcp",
                .nics = std::vector<std::string>(),
                .endpoints = endpoint_kind::connected,
                .connect_timeout = config.connect_timeout,
                .peer_timeout = patience,
                .max_message_size = 4U << 20U,
                .max_sessions = 2 * mesh::max_size,
                .same_host = false,
                .max_rails = 0,
                .auth_key = std::vector<std::byte>()};
  if (!config.secret.empty()) plain.secret = config.secret;
  asio::io_context io{1};
  meeting place(*this, runtime(io, plain), own_address, std::chrono::steady_clock::now() + patience);
  std::vector<std::string> addresses;
  asio::co_spawn(io, tasks.rank == 0 ? place.host() : place.attend(),
                 [&](const std::exception_ptr& failure, std::vector<std::string> all) {
                   if (failure) std::rethrow_exception(failure);
                   addresses = std::move(all);
                   io.stop();
                 });
  try {
    io.run();
  } catch (const asio_exception& failure) {
    if (failure.code() == errc::timed_out || failure.code() == errc::peer_lost) refuse_missing_ranks(patience);
    throw error(failure.code(), fmt::format("the tasks of step {} could not meet on port {} of {:?}: {}", name, port,
                                            first_host, failure.what()));
  }
  return addresses;
}

}  // namespace cofab::detail::launcher
