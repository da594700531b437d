// A session between the two hosts of tools/two-hosts, under which this must run.
//
//   write, read, rate  transfers or messages of --size, two at a time
//   beside             64 B round trips beside a saturating write
//   down, silent       the longest standstill of writes or round trips, when the first link is set down or drops all
#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "experiment.hpp"

namespace cofab::bench {
namespace {

using namespace std::chrono_literals;

asio::awaitable<void> attend(listener door, region memory) {
  const session peer = co_await door.async_accept();
  co_await peer.lane(1).async_send(memory.remote().encode());
  for (int worker = 0; worker < 2; ++worker)
    asio::co_spawn(peer.get_executor(), receive_for_ever(peer), asio::detached);
  co_await echo(peer.lane(1));
}

void serve(const arguments& given, const measure::announce& listening) {
  const int far = ::open("/run/netns/far", O_RDONLY | O_CLOEXEC);
  if (far < 0 || ::setns(far, CLONE_NEWNET) != 0) throw std::runtime_error("run this under tools/two-hosts");
  asio::io_context io{1};
  const runtime fabric(io, {.provider = given.provider});
  const listener door = fabric.listen("0.0.0.0:0");
  listening("10.0.0.2" + door.address().substr(door.address().rfind(':')));
  asio::co_spawn(io, attend(door, fabric.allocate(given.sizes.front(), access::remote_read_write)), asio::detached);
  io.run();
}

/// The longest time between two calls of `step`.
class standstill {
 public:
  void step() {
    const auto now = measure::clock::now();
    longest_ = std::max<measure::seconds>(longest_, now - std::exchange(last_, now));
    ++steps_;
  }
  [[nodiscard]] measure::seconds longest() const { return longest_; }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }

 private:
  measure::clock::time_point last_ = measure::clock::now();
  measure::seconds longest_{};
  std::uint64_t steps_ = 0;
};

class experiment {
 public:
  experiment(const runtime& fabric, const arguments& given, const measure::local_server& server)
      : fabric_(fabric), given_(given), address_(server.address()), local_(fabric.allocate(given.sizes.front())) {}

  asio::awaitable<figures> run() {
    peer_ = co_await fabric_.async_connect(address_);
    remote_ = remote_region::decode((co_await peer_.lane(1).async_receive()).bytes());
    for (int worker = 0; worker < 2; ++worker) asio::co_spawn(fabric_.get_executor(), stream(), rethrow);
    co_await fabric_.async_sleep(200ms);
    const bool cuts = given_.mode == "down" || given_.mode == "silent";
    asio::awaitable<figures> measuring = cuts ? failure() : given_.mode == "beside" ? round_trips() : bandwidth();
    co_return co_await std::move(measuring);
  }

 private:
  asio::awaitable<void> stream() {
    for (;; streamed_.step()) {
      asio::awaitable<void> next = given_.mode == "rate"   ? peer_.async_send(local_)
                                   : given_.mode == "read" ? peer_.async_read(remote_, local_)
                                                           : peer_.async_write(local_, remote_);
      co_await std::move(next);
    }
  }

  asio::awaitable<void> round_trip() {
    co_await peer_.lane(1).async_send(local_.bytes().first(64));
    co_await peer_.lane(1).async_receive();
  }

  asio::awaitable<void> until_streamed(std::uint64_t count) {
    while (streamed_.steps() < count) co_await fabric_.async_sleep(200us);
  }

  // From the end of one transfer to the end of another, so that every pause and tail between them counts.
  asio::awaitable<figures> bandwidth() {
    co_await until_streamed(streamed_.steps() + 1);
    const auto began = measure::clock::now();
    const std::uint64_t before = streamed_.steps();
    co_await fabric_.async_sleep(given_.duration);
    co_await until_streamed(streamed_.steps() + 1);
    const measure::seconds took = measure::clock::now() - began;
    figures found;
    found["bytes_per_second"] = static_cast<double>((streamed_.steps() - before) * local_.size()) / took.count();
    co_return found;
  }

  asio::awaitable<figures> round_trips() {
    measure::meter pace(given_.duration);
    for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began)) co_await round_trip();
    figures found;
    found["p99_us"] = pace.latencies().quantile_us(0.99);
    co_return found;
  }

  asio::awaitable<figures> failure() {
    const char* const command = given_.mode == "down"
                                    ? "ip link set near0 down"
                                    : "nft 'table ip cut { chain in { type filter hook input priority 0; "
                                      "iifname near0 drop; }; }'";
    const std::array<const char*, 4> words{"sh", "-c", command, nullptr};
    pid_t child = 0;
    if (::posix_spawnp(&child, "sh", nullptr, nullptr, const_cast<char**>(words.data()), environ) != 0)
      throw std::runtime_error("cannot start a shell");
    standstill echoed;
    streamed_ = {};
    for (std::uint64_t after = 0; after < 1000; echoed.step()) {
      co_await round_trip();
      after += peer_.stats().failovers != 0 && peer_.stats().rails_lost != 0 ? 1 : 0;
    }
    co_await until_streamed(streamed_.steps() + 4);
    ::waitpid(child, nullptr, 0);
    figures found;
    found["standstill_us"] = 1e6 * std::max(echoed.longest(), streamed_.longest()).count();
    co_return found;
  }

  runtime fabric_;
  const arguments& given_;
  std::string address_;
  region local_;
  session peer_;
  remote_region remote_;
  standstill streamed_;
};

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  using namespace cofab::bench;
  return run_program(argc, argv, "A session over several links", {"write", "read", "rate", "beside", "down", "silent"},
                     run_against_server<experiment, serve>);
}
