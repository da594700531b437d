// What cofab costs the program around it.
//
//   open                            time and memory for each of --sessions idle sessions
//   idle                            CPU use with --sessions idle sessions
//   expose                          the time of a request that exposes and drops a region, among --sessions sessions
//   notice, write-then-send         the time of a write, a message that tells of it, and that message's echo
//   timer-sending, timer-receiving  how late a 1 ms Asio timer fires beside a saturating stream of --size messages
#include <fmt/format.h>

#include "experiment.hpp"

namespace cofab::bench {
namespace {

using namespace std::chrono_literals;

asio::awaitable<void> fill_requests(session peer, region source) {
  for (;;) {
    const remote_region target = remote_region::decode((co_await peer.async_receive()).bytes());
    co_await peer.async_write(source, target);
    co_await peer.async_send("filled");
  }
}

asio::awaitable<void> send_for_ever(session peer, std::size_t size) {
  const std::vector<std::byte> bytes(size, std::byte{1});
  for (;;) co_await peer.async_send(bytes);
}

void start_stream(const session& peer, std::size_t size, bool sending) {
  // A large message moves only while a send and a receive are both pending, so it takes several to saturate.
  const int workers = size > std::size_t{64} * 1024 ? 4 : 1;
  for (int i = 0; i < workers; ++i) {
    asio::co_spawn(peer.get_executor(), sending ? send_for_ever(peer, size) : receive_for_ever(peer), rethrow);
  }
}

bool tells_of_writes(const arguments& given) { return given.mode == "notice" || given.mode == "write-then-send"; }

asio::awaitable<void> accept_all(runtime fabric, listener door, const arguments& given) {
  const region source = fabric.allocate(given.sizes.front(), access::remote_write);
  for (;;) {
    const session peer = co_await door.async_accept();
    if (given.mode.starts_with("timer")) {
      start_stream(peer, given.sizes.front(), given.mode == "timer-receiving");
    } else if (given.mode == "expose") {
      asio::co_spawn(peer.get_executor(), fill_requests(peer, source), rethrow);
    } else {
      if (tells_of_writes(given)) co_await peer.async_send(source.remote().encode());
      asio::co_spawn(peer.get_executor(), echo(peer), rethrow);
    }
  }
}

class experiment {
 public:
  experiment(const runtime& fabric, const arguments& given, const measure::local_server& server)
      : fabric_(fabric), given_(given), server_(server) {}

  asio::awaitable<figures> run() {
    if (given_.mode == "open") return cost_of_opening();
    if (given_.mode == "expose") return cost_of_exposing();
    if (tells_of_writes(given_)) return cost_of_telling();
    return given_.mode == "idle" ? cost_of_idling() : timer_lateness();
  }

 private:
  [[nodiscard]] double cpu_of_both() const { return measure::cpu_seconds() + measure::cpu_seconds(server_.pid()); }

  /// Each carries one round trip, so that what is set up on first use counts.
  asio::awaitable<void> open_sessions(std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      const session peer = co_await fabric_.async_connect(server_.address());
      co_await peer.async_send("hello");
      co_await peer.async_receive();
      sessions_.push_back(peer);
    }
  }

  asio::awaitable<figures> cost_of_opening() {
    co_await open_sessions(1);  // This one pays for the domain and its queues.
    const double client_before = resident_bytes(getpid());
    const double server_before = resident_bytes(server_.pid());
    const std::uint64_t pinned_before = fabric_.stats().pinned_bytes;
    const double cpu_before = cpu_of_both();
    const auto began = measure::clock::now();
    co_await open_sessions(given_.sessions);
    const measure::seconds spent = measure::clock::now() - began;
    const double grown =
        std::max(resident_bytes(getpid()) - client_before, resident_bytes(server_.pid()) - server_before);
    const auto count = static_cast<double>(given_.sessions);
    figures found;
    found["open_us"] = 1e6 * spent.count() / count;
    found["open_cpu_us"] = 1e6 * (cpu_of_both() - cpu_before) / count;
    found["resident_bytes"] = grown / count;
    found["pinned_bytes"] = static_cast<double>(fabric_.stats().pinned_bytes - pinned_before) / count;
    co_return found;
  }

  asio::awaitable<figures> cost_of_idling() {
    co_await open_sessions(given_.sessions);
    co_await fabric_.async_sleep(100ms);  // Past the spin that follows activity.
    const double client_before = measure::cpu_seconds();
    const double server_before = measure::cpu_seconds(server_.pid());
    co_await fabric_.async_sleep(given_.duration);
    const double used =
        std::max(measure::cpu_seconds() - client_before, measure::cpu_seconds(server_.pid()) - server_before);
    figures found;
    found["cpu_percent"] = 100 * used / given_.duration.count();
    co_return found;
  }

  asio::awaitable<figures> cost_of_exposing() {
    while (sessions_.size() < given_.sessions) sessions_.push_back(co_await fabric_.async_connect(server_.address()));
    measure::meter pace(given_.duration);
    while (pace.admit()) {
      const region target = fabric_.allocate(given_.sizes.front(), access::remote_write);
      co_await sessions_.back().async_send(target.remote().encode());
      co_await sessions_.back().async_receive();
    }
    figures found;
    found["per_second"] = static_cast<double>(pace.admitted()) / pace.elapsed().count();
    co_return found;
  }

  asio::awaitable<figures> cost_of_telling() {
    const session peer = co_await fabric_.async_connect(server_.address());
    const remote_region target = remote_region::decode((co_await peer.async_receive()).bytes());
    const std::vector batch(1, transfer(fabric_.allocate(given_.sizes.front()), target));
    measure::meter pace(given_.duration);
    while (pace.admit()) {
      if (given_.mode == "notice") {
        co_await peer.async_write_and_notify(batch, "landed");
      } else {
        co_await peer.async_write_batch(batch);
        co_await peer.async_send("landed");
      }
      co_await peer.async_receive();
    }
    figures found;
    found["per_second"] = static_cast<double>(pace.admitted()) / pace.elapsed().count();
    co_return found;
  }

  asio::awaitable<figures> timer_lateness() {
    const session peer = co_await fabric_.async_connect(server_.address());
    start_stream(peer, given_.sizes.front(), given_.mode == "timer-sending");
    co_await fabric_.async_sleep(given_.duration / 5);

    const auto bytes_moved = [&peer] { return peer.stats().bytes_sent + peer.stats().bytes_received; };
    const std::uint64_t moved_before = bytes_moved();
    asio::steady_timer timer(fabric_.get_executor());
    measure::meter pace(given_.duration);
    while (pace.admit()) {
      timer.expires_after(1ms);
      co_await timer.async_wait(asio::use_awaitable);
      pace.lap(timer.expiry());
    }
    if (bytes_moved() == moved_before) throw std::runtime_error("the stream beside the timer stood still");
    figures found;
    found["bytes_per_second"] = static_cast<double>(bytes_moved() - moved_before) / pace.elapsed().count();
    found["median_us"] = pace.latencies().quantile_us(0.5);
    found["p99_us"] = pace.latencies().quantile_us(0.99);
    co_return found;
  }

  runtime fabric_;
  const arguments& given_;
  const measure::local_server& server_;
  std::vector<session> sessions_;
};

void serve(const arguments& given, const measure::announce& listening) {
  asio::io_context io{1};
  const runtime fabric(io, {.provider = given.provider});
  const listener door = fabric.listen("127.0.0.1:0");
  listening(door.address());
  asio::co_spawn(io, accept_all(fabric, door, given), rethrow);
  io.run();
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  using namespace cofab::bench;
  return run_program(argc, argv, "What cofab costs the program around it",
                     {"open", "idle", "expose", "notice", "write-then-send", "timer-sending", "timer-receiving"},
                     run_against_server<experiment, serve>);
}
