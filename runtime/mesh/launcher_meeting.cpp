// Ranks whose launcher tells them only of rank 0's host meet there, to learn each other's addresses.
#include <cofab/mesh.hpp>
#include <cofab/within.hpp>

#include <asio/co_spawn.hpp>

#include <fmt/ranges.h>

#include <sstream>

#include "mesh/launcher.hpp"
#include "support/log.hpp"

namespace cofab::detail::launcher {
namespace {

/// Each rank sends its number, its word and the job's name, and gets every word back, one to a line.
class meeting {
 public:
  meeting(const job& ranks, const runtime& on, const std::string& word, time_point deadline)
      : job_(ranks), runtime_(on), deadline_(deadline), words_(ranks.size) {
    words_[ranks.rank] = word;
  }

  asio::awaitable<std::vector<std::string>> host() {
    const listener door = runtime_.listen(at(job_.place.host.find(':') == std::string::npos ? "0.0.0.0" : "::"));
    while (guests_.size() + 1 < words_.size()) {
      const session guest = co_await door.async_accept(within(deadline_));
      co_await admit(guest);
    }
    door.close();  // A rank that has its answer may come straight back for another mesh.
    const std::string all = fmt::format("{}", fmt::join(words_, "\n"));
    for (const session& guest : guests_) co_await guest.async_send(all, within(deadline_));
    for (const session& guest : guests_) co_await guest.async_close(within(deadline_));
    co_return words_;
  }

  asio::awaitable<std::vector<std::string>> attend() {
    const session first = co_await reach_host();
    const std::string own = fmt::format("{} {} {}", job_.rank, words_[job_.rank], job_.place.name);
    co_await first.async_send(own, within(deadline_));
    const message all = co_await first.async_receive(within(deadline_));
    std::istringstream lines{std::string(all.text())};
    for (std::string& word : words_) std::getline(lines, word);
    co_await first.async_close(within(deadline_));
    co_return words_;
  }

 private:
  [[nodiscard]] std::string at(const std::string& host) const {
    if (job_.on_one_host) return fmt::format("127.0.0.1:{}", job_.place.port);
    const bool bare_v6 = host.find(':') != std::string::npos && !host.starts_with('[');
    return fmt::format("{}:{}", bare_v6 ? "[" + host + "]" : host, job_.place.port);
  }

  // Whoever is not a rank of this job is passed over.
  asio::awaitable<void> admit(session guest) {
    message said;
    try {
      said = co_await guest.async_receive(within(*runtime_.settings().connect_timeout));
    } catch (const asio_exception&) {
      co_return;
    }
    std::istringstream parts{std::string(said.text())};
    std::size_t rank = 0;
    std::string word;
    std::string name;
    std::getline((parts >> rank >> word).ignore(), name, '\0');
    if (name != job_.place.name || rank >= words_.size()) co_return;
    if (!words_[rank].empty())
      raise(errc::invalid_argument, "two processes claim rank {}: check the variables that the launcher sets", rank);
    words_[rank] = word;
    guests_.push_back(guest);
  }

  asio::awaitable<session> reach_host() {
    const std::string address = at(job_.place.host);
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

  const job& job_;
  runtime runtime_;
  time_point deadline_;
  std::vector<std::string> words_;
  std::vector<session> guests_;
};

}  // namespace

// On a runtime of its own, since the caller's is not running, and may be kept off the network that the names are on.
std::vector<std::string> exchange_by_meeting(const job& ranks, const std::string& word,
                                             std::chrono::milliseconds patience, const settings& config) {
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
  meeting place(ranks, runtime(io, plain), word, std::chrono::steady_clock::now() + patience);
  std::vector<std::string> words;
  asio::co_spawn(io, ranks.rank == 0 ? place.host() : place.attend(),
                 [&](const std::exception_ptr& failure, std::vector<std::string> all) {
                   if (failure) std::rethrow_exception(failure);
                   words = std::move(all);
                   io.stop();
                 });
  try {
    io.run();
  } catch (const asio_exception& failure) {
    // If rank 0 runs out of patience first, it closes its sessions.
    if (failure.code() == errc::timed_out || failure.code() == errc::peer_lost || failure.code() == asio::error::eof)
      refuse_missing_ranks(patience);
    throw error(failure.code(), fmt::format("the ranks of job {:?} could not meet on port {} of {:?}: {}",
                                            ranks.place.name, ranks.place.port, ranks.place.host, failure.what()));
  }
  return words;
}

}  // namespace cofab::detail::launcher
