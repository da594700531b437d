// When the loop spins, and when it stops doing so.
#include <sched.h>

#include "loop/spin_governor.hpp"
#include "support/remote_peer.hpp"

using namespace test;
using cofab::detail::duration;

namespace {

constexpr duration whole_spin = cofab::detail::longest_governed_spin;

/// Tells a governor of a loop's life, on a clock of its own.
class scripted_loop {
 public:
  [[nodiscard]] bool spins(duration wanted = whole_spin) const { return governor_.allowed(wanted, now_) == wanted; }

  void find_work_after(duration wait) { spin(wait, true); }
  void spin_in_vain() {
    spin(whole_spin / 2, false);
    spin(whole_spin / 2, false);
    governor_.on_sleep(now_);
  }
  void be_preempted_for(duration length) {
    ++preemptions;
    spin(length, true);
  }
  void sleep_for(duration length) {
    governor_.on_sleep(now_);
    now_ += length;
  }

  /// For ten periods of a quota of a quarter of a CPU, or until it stops spinning.
  void wait_under_quota(duration each_wait) {
    for (int period = 0; period < 10 && spins(); ++period) {
      for (duration used{}; used < 25ms; used += each_wait) find_work_after(each_wait);
      be_preempted_for(75ms);
    }
  }

 private:
  void spin(duration length, bool finds_work) {
    governor_.on_wake(now_);
    governor_.on_round(now_, false);
    governor_.on_empty_poll(now_);
    governor_.on_empty_poll(now_ += length);
    governor_.on_round(now_, finds_work);
  }

  static inline long preemptions = 0;
  cofab::detail::spin_governor governor_{[]() noexcept { return preemptions; }};
  cofab::detail::time_point now_{1h};
};

/// Confines this thread, and the processes that it starts, to the CPU that it is on.
class on_one_cpu {
 public:
  on_one_cpu() {
    cpu_set_t one{};
    CPU_SET(::sched_getcpu(), &one);
    REQUIRE(::sched_getaffinity(0, sizeof before_, &before_) == 0);
    REQUIRE(::sched_setaffinity(0, sizeof one, &one) == 0);
  }
  on_one_cpu(const on_one_cpu&) = delete;
  on_one_cpu& operator=(const on_one_cpu&) = delete;
  ~on_one_cpu() { ::sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
};

/// The CPU time of both ends, which other programs on that CPU change little.
duration cost_of_round_trip(const std::optional<std::string>& spin) {
  constexpr int rounds = 2000;
  const scoped_variable chosen("COFAB_SPIN", spin);
  remote_peer peer;
  clockid_t of_peer{};
  REQUIRE(::clock_getcpuclockid(peer.program.id(), &of_peer) == 0);
  const auto used = [of_peer] {
    timespec theirs{};
    ::clock_gettime(of_peer, &theirs);
    return cpu_time() + std::chrono::seconds(theirs.tv_sec) + std::chrono::nanoseconds(theirs.tv_nsec);
  };
  duration spent{};
  stage s;
  s.run([&]() -> task<> {
    co_await peer.dial(s.client);
    const duration before = used();
    for (int round = 0; round < rounds; ++round) {
      co_await peer.link.async_send("ping");
      co_await peer.link.async_receive();
    }
    spent = used() - before;
    peer.link.abort();
  });
  return spent / rounds;
}

}  // namespace

TEST_CASE("spins that find nothing are paused, tried again, and resumed by one that finds work") {
  scripted_loop loop;
  for (int spin = 0; spin < 4; ++spin) loop.spin_in_vain();
  CHECK(!loop.spins());
  CHECK(loop.spins(2 * whole_spin));
  loop.sleep_for(10ms);
  CHECK(loop.spins());
  loop.spin_in_vain();
  CHECK(!loop.spins());
  loop.sleep_for(10ms);
  loop.find_work_after(20us);
  loop.spin_in_vain();
  CHECK(loop.spins());
}

TEST_CASE("a client that rests between calls, works for long, or is held up once, goes on spinning") {
  scripted_loop loop;
  for (int call = 0; call < 100; ++call) {
    loop.find_work_after(5us);
    loop.spin_in_vain();
    REQUIRE(loop.spins());
    loop.sleep_for(1ms);
    loop.find_work_after(50ms);
  }
  loop.be_preempted_for(1s);
  CHECK(loop.spins());
}

TEST_CASE("under a quota, short spins go on and long ones are paused") {
  scripted_loop loop;
  loop.wait_under_quota(10us);
  CHECK(loop.spins());
  loop.wait_under_quota(100us);
  CHECK(!loop.spins());
  loop.sleep_for(4s);
  CHECK(loop.spins());
}

TEST_CASE("two processes on one CPU spend about as much as if they never spun") {
  SKIP_UNLESS(!emulated() && !sanitized(), "a round trip here takes longer than a spin");
  const on_one_cpu confined;
  const duration sleeping = cost_of_round_trip("0");
  const duration by_default = cost_of_round_trip(std::nullopt);
  CHECK(by_default.count() < duration(sleeping + (whole_spin / 2)).count());
}
