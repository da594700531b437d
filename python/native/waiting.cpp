#include "waiting.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace cofab::python {
namespace {

// The longest that nobody serves the peers, after a blocking call has returned.
constexpr std::chrono::microseconds lease{200};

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

void baton::lend(const std::function<void()>& then) {
  put_down(false);
  then();
  std::unique_lock lock(mutex_);
  for (auto now = steady_clock::now(); place_ == place::borrowed || (place_ == place::lying && now < lies_until_);
       now = steady_clock::now()) {
    // A borrower does not say that it has gone, which would cost it a system call.
    returned_.wait_until(lock, place_ == place::lying ? lies_until_ : now + lease);
  }
  place_ = place::native;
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

}  // namespace cofab::python
