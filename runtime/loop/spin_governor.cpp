#include "loop/spin_governor.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

namespace cofab::detail {
namespace {

// About what it costs to sleep and be woken.
constexpr duration wake_up = std::chrono::microseconds(15);
constexpr duration longest_usual_round = std::chrono::microseconds(200);
// A quota's usual period. No single delay counts for more, so none causes a pause by itself.
constexpr duration most_debt = std::chrono::milliseconds(100);
// One part in this many of all time may be lost to spinning.
constexpr int time_per_loss = 32;
constexpr unsigned most_fruitless_spins = 4;

}  // namespace

long preemptions_of_thread() noexcept {
  rusage used{};
  ::getrusage(RUSAGE_THREAD, &used);
  return used.ru_nivcsw;
}

void spin_governor::on_round(time_point now, bool found_work) noexcept {
  const bool was_held_up = now - last_round_ > longest_usual_round && charge_if_preempted(now);
  last_round_ = now;
  asleep_ = false;
  if (!found_work || !waiting_since_) return;
  end_wait();
  if (was_held_up) return;  // The work came while another thread had the CPU, so the spin saved nothing.
  fruitless_spins_ = 0;
  waste_ -= wake_up;
  debt_ = std::max(debt_ - wake_up, duration::zero());
}

// A long round may also be the program's own work, which is no sign that the CPU is scarce.
bool spin_governor::charge_if_preempted(time_point now) noexcept {
  const long before = std::exchange(preemptions_, count_preemptions_());
  if (preemptions_ == before) return false;
  if (now < paused_until_) return true;
  const duration forgiven = (now - std::max(last_charge_, paused_until_)) / time_per_loss;
  const duration loss = std::min(now - last_round_, most_debt);
  last_charge_ = now;
  debt_ = std::max(debt_ - forgiven, duration::zero()) + loss;
  if (std::exchange(waste_, {}) > duration::zero() && debt_ > most_debt) pause_for_loss(loss, now);
  debt_ = std::min(debt_, most_debt);
  return true;
}

void spin_governor::on_sleep(time_point now) noexcept {
  asleep_ = true;
  if (!waiting_since_) return;
  const duration spun = end_wait();
  if (now < paused_until_) return;
  fruitless_spins_ = std::min(fruitless_spins_ + 1, most_fruitless_spins);
  if (fruitless_spins_ == most_fruitless_spins) pause_for_loss(spun, now);
}

duration spin_governor::end_wait() noexcept {
  const duration spun =
      std::min<duration>(last_empty_poll_ - waiting_since_.value_or(last_empty_poll_), longest_governed_spin);
  waiting_since_.reset();
  waste_ += spun;
  return spun;
}

void spin_governor::pause_for_loss(duration loss, time_point now) noexcept {
  paused_until_ = now + (loss * time_per_loss);
}

}  // namespace cofab::detail
