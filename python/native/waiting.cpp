#include "waiting.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace cofab::python {
namespace {

// The native thread takes back a baton that has lain for this long, and looks this often.
constexpr std::chrono::microseconds lease{200};
// After a long run of calls it looks less often, since each look by the native thread takes the CPU from the caller.
constexpr std::chrono::microseconds longest_lease{1000};

// One part in this many of all time may be lost, and `tolerated_loss` at once.
constexpr int time_per_loss = 32;
constexpr std::chrono::microseconds tolerated_loss{1000};
// More is likely to be the scheduler's doing.
constexpr std::chrono::microseconds largest_loss{2000};
constexpr std::chrono::microseconds saving{15};

}  // namespace

void one_time_event::set() noexcept {
  if (word_.exchange(happened) == awaited) ::syscall(SYS_futex, &word_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void one_time_event::wait_until(steady_clock::time_point limit) noexcept {
  if (std::uint32_t before = unset; !word_.compare_exchange_strong(before, awaited) && before == happened) return;
  const auto seconds = std::chrono::floor<std::chrono::seconds>(limit.time_since_epoch());
  const timespec until{seconds.count(), (limit.time_since_epoch() - seconds).count()};
  ::syscall(SYS_futex, &word_, FUTEX_WAIT_BITSET_PRIVATE, std::uint32_t{awaited}, &until, nullptr,
            FUTEX_BITSET_MATCH_ANY);
}

steady_clock::duration baton::lend(const std::function<void()>& then) {
  put_down(false);
  then();
  const auto began = steady_clock::now();
  std::unique_lock lock(mutex_);
  for (auto now = began; place_ == place::borrowed || (place_ == place::lying && now < lies_until_);
       now = steady_clock::now()) {
    // A borrower does not say that it has gone, which would cost it a system call.
    returned_.wait_until(lock, now + std::clamp<steady_clock::duration>((now - began) / 16, lease, longest_lease));
  }
  if (place_.exchange(place::native) == place::native) return {};
  return steady_clock::now() - (lies_until_ - lease);
}

bool baton::try_take() noexcept {
  if (place_ != place::lying) return false;
  const std::scoped_lock lock(mutex_);
  place expected = place::lying;
  return place_.compare_exchange_strong(expected, place::borrowed);
}

void baton::put_down(bool is_urgent) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    place_ = is_urgent ? place::native : place::lying;
    lies_until_ = steady_clock::now() + lease;
  }
  if (is_urgent) returned_.notify_one();
}

void baton::recall() noexcept {
  if (try_take()) put_down(true);
}

bool lending_account::pays(steady_clock::time_point now) const noexcept {
  return settled_at_ < now + (tolerated_loss * time_per_loss);
}

void lending_account::note_saving() noexcept { settled_at_ -= saving * time_per_loss; }

void lending_account::note_loss(steady_clock::duration length) noexcept {
  settled_at_ = std::max(settled_at_, steady_clock::now()) +
                (std::min<steady_clock::duration>(length, largest_loss) * time_per_loss);
}

}  // namespace cofab::python
