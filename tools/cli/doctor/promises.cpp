#include "cli/doctor/promises.hpp"

#include <sys/utsname.h>

#include <thread>

#include "cli/any_memory.hpp"
#include "cli/doctor/kernel_files.hpp"
#include "cli/doctor/rdma_devices.hpp"
#include "cli/failure_text.hpp"
#include "cli/run_loop.hpp"
#include "fabric/facts.hpp"
#include "measure/process.hpp"
#include "session/session_core.hpp"
#include "support/internals.hpp"

namespace cofab::cli::doctor {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr std::size_t memory_size = std::size_t{512} << 10U;  // Both ends fit the usual memlock limit.
constexpr std::size_t page_size = 4096;
constexpr std::chrono::milliseconds freeze_time{1500};

// A seed names the pattern that memory is filled with.
constexpr rpc::method<std::uint64_t, remote_region> expose("expose");  // The same memory, each time anew.
constexpr rpc::method<int> use_gpu("gpu");
constexpr rpc::method<std::uint64_t> revoke_and_fill("revoke");
constexpr rpc::method<std::uint64_t> fill("fill");
constexpr rpc::method<std::uint64_t, bool> holds("holds");
constexpr rpc::method<void> freeze("freeze");
constexpr rpc::method<void, double> cpu_used("cpu");
constexpr rpc::method<void, std::string> description("describe");

struct broken : std::runtime_error {
  using runtime_error::runtime_error;
};

void require(bool kept, const char* otherwise) {
  if (!kept) throw broken(otherwise);
}

class target {
 public:
  target(const runtime& fabric, const rpc::server& server) : fabric_(fabric) {
    server.add(expose, [this](std::uint64_t seed) -> asio::awaitable<remote_region> {
      co_await close_and_fill(seed);
      exposed_ = fabric_.register_memory(memory_.bytes(), access::remote_read_write, std::make_shared<region>(memory_));
      co_return exposed_.remote();
    });
    server.add(use_gpu, [this](int gpu) -> asio::awaitable<void> {
      try {
        memory_ = fabric_.allocate_on(gpu, memory_size);
      } catch (const error& failure) {
        throw rpc::status(failure.code(), failure.what());
      }
      co_return;
    });
    server.add(revoke_and_fill, [this](std::uint64_t seed) { return close_and_fill(seed); });
    server.add(fill, [this](std::uint64_t seed) -> asio::awaitable<void> { co_return fill_region(memory_, seed); });
    server.add(holds, [this](std::uint64_t seed) -> asio::awaitable<bool> { co_return region_holds(memory_, seed); });
    server.add(freeze, [this]() -> asio::awaitable<void> {
      co_await fabric_.async_sleep(1ms);
      co_return std::this_thread::sleep_for(freeze_time);
    });
    server.add(cpu_used, []() -> asio::awaitable<double> { co_return measure::cpu_seconds(); });
    server.add(description, []() -> asio::awaitable<std::string> { co_return json_text(describe_host()); });
  }

 private:
  asio::awaitable<void> close_and_fill(std::uint64_t seed) {
    if (const region last = std::exchange(exposed_, {})) co_await last.async_revoke();
    fill_region(memory_, seed);
  }

  runtime fabric_;
  region memory_ = fabric_.allocate(memory_size);
  region exposed_;
};

/// Each trial has a session of its own, returns what it saw, and throws if the promise is broken.
class promise_trial {
 public:
  using seen = asio::awaitable<std::string>;

  promise_trial(const runtime& fabric, std::optional<int> gpu)
      : fabric_(fabric), gpu_(gpu), grace_(fabric.settings().cancel_grace.value()) {}

  seen run(std::string address, seen (promise_trial::*body)()) {
    peer = co_await fabric_.async_connect(address);
    co_await peer.async_send(promises_greeting);
    server_ = rpc::client(fabric_, peer);
    ours_ = allocate_in(fabric_, gpu_, memory_size);
    if (gpu_) co_await server_.async_call(use_gpu, *gpu_);
    theirs_ = co_await server_.async_call(expose, 1);
    std::string result = co_await (this->*body)();
    co_await peer.async_close();
    co_return result;
  }

  seen describe() { co_return co_await server_.async_call(description, {}); }

  seen batches() {
    std::vector<transfer> pages;
    for (std::size_t at = memory_size; at != 0; at -= page_size)
      pages.emplace_back(ours_.slice(at - page_size, page_size), theirs_.slice(at - page_size, page_size));
    co_await peer.async_read_batch(pages);
    require(region_holds(ours_, 1), "a batch of reads brought other bytes");
    fill_region(ours_, 2);
    co_await peer.async_write_batch(pages);
    co_await require_theirs(2, "a batch of writes succeeded, and had not landed");
    fill_region(ours_, 3);
    co_await peer.async_write(ours_, theirs_);
    co_await require_theirs(3, "a large write succeeded, and had not landed");
    fill_region(ours_, 4);
    co_await peer.async_read(theirs_, ours_);
    require(region_holds(ours_, 3), "a large read brought other bytes");

    if (gpu_) {
      const session_stats moved = peer.stats();
      co_return fmt::format("{} pages and one large transfer each way were right: {} staged, and {} direct",
                            pages.size(), bytes_text(moved.gpu_bytes_staged), bytes_text(moved.gpu_bytes_direct));
    }
    const std::uint64_t first = co_await peer.async_fetch_add(theirs_, 5);
    const std::uint64_t second = co_await peer.async_compare_swap(theirs_, first + 5, 7);
    const std::uint64_t third = co_await peer.async_fetch_add(theirs_, 0);
    require(second == first + 5 && third == 7, "an atomic gave a wrong value");
    co_return fmt::format("{} pages and one large transfer each way, and 3 atomics, were right", pages.size());
  }

  // After each transfer that is cut short, the memory gets a canary, which must still be there a little later.
  seen deadlines() {
    unsigned cut_short = 0;
    for (std::chrono::microseconds limit{50}; limit < 30ms; limit *= 2) {
      const std::uint64_t canary = 10 + static_cast<std::uint64_t>(limit.count());
      cut_short += co_await ends_as(errc::timed_out, peer.async_read_batch(repeated(1024), within(limit)));
      fill_region(ours_, canary);
      co_await pause();
      require(region_holds(ours_, canary), "a read wrote into memory after it had timed out");

      cut_short += co_await ends_as(errc::timed_out, peer.async_write_batch(repeated(1024), within(limit)));
      co_await server_.async_call(fill, canary + 1);
      co_await pause();
      co_await require_theirs(canary + 1, "a write landed after it had timed out and a later message had arrived");
    }
    require(cut_short != 0, "no transfer was cut short, so nothing was shown");
    co_return fmt::format("{} transfers were cut short, and none touched memory afterwards", cut_short);
  }

  seen frozen_peer() {
    co_await peer.async_read(theirs_, ours_);
    server_.async_call(freeze, {}, [](const std::exception_ptr& /*the next call's too*/) {});
    co_await fabric_.async_sleep(50ms);
    const auto began = clock::now();
    co_await ends_as(errc::timed_out, peer.async_read_batch(repeated(1024), within(10ms)));
    const std::chrono::duration<double, std::milli> took = clock::now() - began;
    fill_region(ours_, 2);
    require(took < grace_ + freeze_time / 2, "a deadline waited for the frozen peer");
    co_await require_theirs(1, "its memory changed");
    co_await pause();
    require(region_holds(ours_, 2), "a read wrote into memory once the peer had thawed");
    co_return fmt::format("a deadline of 10 ms held after {:.0f} ms, and the session lived", took.count());
  }

  seen revocation() {
    fill_region(ours_, 2);
    co_await peer.async_write(ours_, theirs_);
    const auto revoked = std::make_shared<bool>(false);
    server_.async_call(revoke_and_fill, 3,
                       [revoked](const std::exception_ptr& /*the next call's too*/) { *revoked = true; });
    bool refused = false;
    for (bool last = false; !last;) {
      last = *revoked;
      refused = co_await ends_as(errc::access_denied, peer.async_write_batch(repeated(16)));
    }
    co_await pause();
    co_await require_theirs(3, "a write landed after the revocation");
    require(refused, "a write to a revoked region succeeded");
    co_return "writes under way were refused, and none landed afterwards";
  }

  seen recycled_keys() {
    constexpr std::uint64_t rounds = 8;
    fill_region(ours_, 0);
    for (std::uint64_t seed = 2; seed < 2 + rounds; ++seed) {
      co_await peer.async_write(ours_, theirs_);
      const remote_region fresh = co_await server_.async_call(expose, seed);
      const remote_region stale = std::exchange(theirs_, fresh);
      const bool refused = co_await ends_as(errc::access_denied, peer.async_write(ours_, stale));
      co_await require_theirs(seed, "a stale descriptor reached the memory's next registration");
      require(refused, "a write with a stale descriptor succeeded");
    }
    co_return fmt::format("{} stale descriptors of one buffer were refused", rounds);
  }

  // Only an administrator can take a link down, so this fails the rail as a provider's error does.
  seen lost_rail() {
    const detail::rail_set& rails = detail::internals::core(peer).as<detail::session_core>().rails();
    if (!rails.allowed()) co_return "not tried: this session has no rails";
    while (!rails.any_open()) co_await peer.async_write_batch(repeated(8));
    fill_region(ours_, 2);
    const std::uint64_t lost = peer.stats().rails_lost;
    fabric_.async_sleep(100us, [session = peer, &rails](std::error_code /*never cancelled*/) {
      if (!rails.all().empty()) rails.all().front()->lose("cofab check broke it");
    });
    co_await peer.async_write_batch(repeated(8));
    co_await require_theirs(2, "a write succeeded over a lost rail, and had not landed");
    while (peer.stats().rails_lost == lost) co_await pause();
    co_await server_.async_call(fill, 3);
    co_await pause();
    co_await require_theirs(3, "bytes arrived late from the lost rail");
    co_return "a rail was broken under a write, which landed all the same";
  }

  seen idle() {
    constexpr std::chrono::duration<double> length = 2s;
    co_await peer.async_read(theirs_, ours_);
    co_await fabric_.async_sleep(300ms);
    const double theirs_before = co_await server_.async_call(cpu_used, {});
    const double ours_before = measure::cpu_seconds();
    co_await fabric_.async_sleep(length);
    const double here = (measure::cpu_seconds() - ours_before) / length.count();
    const double there = (co_await server_.async_call(cpu_used, {}) - theirs_before) / length.count();
    const std::string used = fmt::format("{:.1f}% of a core here and {:.1f}% there", 100 * here, 100 * there);
    if (std::max(here, there) > 0.1) throw broken("an idle session took " + used);
    co_return used;
  }

  session peer;

 private:
  /// Long enough to be under way on any NIC, in little memory.
  [[nodiscard]] std::vector<transfer> repeated(std::size_t times) const { return {times, transfer(ours_, theirs_)}; }

  /// False for success. Throws any other failure.
  static asio::awaitable<bool> ends_as(errc expected, asio::awaitable<void> operation) {
    try {
      co_await std::move(operation);
    } catch (const detail::asio_exception& failure) {
      if (failure.code() != expected) throw;
      co_return true;
    }
    co_return false;
  }

  /// Gives a late byte time to arrive.
  asio::awaitable<void> pause() { co_await fabric_.async_sleep(20ms); }

  asio::awaitable<void> require_theirs(std::uint64_t seed, const char* otherwise) {
    require(co_await server_.async_call(holds, seed), otherwise);
  }

  runtime fabric_;
  std::optional<int> gpu_;
  std::chrono::milliseconds grace_;
  rpc::client server_;
  region ours_;
  remote_region theirs_;
};

asio::awaitable<void> try_each(report& out, json& rows, runtime fabric, std::string address, std::optional<int> gpu,
                               json& peer_host) {
  using named_trial = std::pair<std::string_view, promise_trial::seen (promise_trial::*)()>;
  static constexpr std::array steps{named_trial{"", &promise_trial::describe},
                                    named_trial{"RMA", &promise_trial::batches},
                                    named_trial{"deadlines", &promise_trial::deadlines},
                                    named_trial{"frozen peer", &promise_trial::frozen_peer},
                                    named_trial{"revocation", &promise_trial::revocation},
                                    named_trial{"recycled keys", &promise_trial::recycled_keys},
                                    named_trial{"lost rail", &promise_trial::lost_rail},
                                    named_trial{"idle CPU", &promise_trial::idle}};
  const auto limit = 2 * fabric.settings().peer_timeout.value();
  for (const named_trial& next : steps) {
    promise_trial one(fabric, gpu);
    std::string seen;
    std::string failure;
    try {
      seen = co_await asio::co_spawn(fabric.get_executor(), one.run(address, next.second), within(limit));
    } catch (const std::exception& thrown) {
      failure = failure_text(thrown, one.peer);
      one.peer.abort();
    }
    if (!next.first.empty()) {
      add_row(out, rows, next.first, seen, failure);
    } else if (failure.empty()) {
      peer_host = json::parse(seen, nullptr, false);
    } else {
      co_return add_row(out, rows, "server", "", failure);
    }
  }
}

}  // namespace

json describe_host() {
  utsname system{};
  ::uname(&system);
  json devices = json::array();
  for (const rdma_device& next : rdma_devices()) {
    const std::filesystem::path facts = "/sys/class/infiniband/" + next.name;
    devices.push_back(
        {{"name", next.name}, {"firmware", line_of(facts / "fw_ver")}, {"board", line_of(facts / "board_id")}});
  }
  return {{"cofab", COFAB_VERSION},
          {"libfabric", detail::fabric::libfabric_version()},
          {"kernel", system.release},
          {"machine", system.machine},
          {"devices", devices}};
}

asio::awaitable<void> serve_promises(runtime fabric, session client) {
  const rpc::server server(fabric, {.max_handlers = 1});
  const target memory(fabric, server);
  server.serve(client);
  detail::asio_code ignored;
  co_await client.async_wait_closed(asio::redirect_error(asio::use_awaitable, ignored));
  co_await server.async_drain();
}

json try_promises(report& out, json& rows, const options& settings, const std::string& peer, std::optional<int> gpu) {
  asio::io_context io{1};
  json peer_host;
  run_loop(io, try_each(out, rows, runtime(io, settings), peer, gpu, peer_host));
  return peer_host.is_object() ? peer_host : json();
}

void add_row(report& out, json& rows, std::string_view name, const std::string& seen, const std::string& failure) {
  const bool tried = !seen.starts_with("not tried");
  const char* const result = !failure.empty() ? "failed" : tried ? "passed" : "skipped";
  rows.push_back({{"name", name}, {"result", result}, {"detail", failure.empty() ? seen : failure}});
  out.show(name, fmt::format("{}  {}",
                             painted(fmt::format("{:7}", result), !failure.empty() ? tone::bad
                                                                  : tried          ? tone::good
                                                                                   : tone::warning),
                             failure.empty() ? seen : failure));
  if (failure.empty()) return;
  out.add(severity::problem, fmt::format("{}: {}", name, failure),
          "do not rely on this fabric yet: run cofab doctor on both hosts, and attach the output of `cofab check "
          "--json` to a bug report");
}

}  // namespace cofab::cli::doctor
