#include "loop/loop.hpp"

#include <ctime>

namespace cofab::detail {
namespace {

// Handlers give way to the io_context's timers and sockets after this long, or this many.
constexpr std::chrono::microseconds handler_time_budget{100};
constexpr unsigned handler_count_budget = 4096;
constexpr unsigned handlers_per_clock_read = 32;
constexpr std::chrono::microseconds polling_slice{2};

// Changes every few milliseconds, and is cheap enough to read after each handler, so that one slow handler ends the
// turn.
long kernel_tick() noexcept {
  timespec coarse{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &coarse);
  return coarse.tv_nsec;
}

/// Takes a list's present members aside for one pass, and hands back any that an exception leaves unvisited.
template <class T>
class one_pass {
 public:
  explicit one_pass(list<T>& source) noexcept : source_(source) { left.splice(source); }
  one_pass(const one_pass&) = delete;
  one_pass& operator=(const one_pass&) = delete;
  ~one_pass() { source_.splice(left); }

  list<T> left;

 private:
  list<T>& source_;
};

}  // namespace

time_point now(const loop& owner) noexcept { return owner.now(); }

void complete(loop& owner, operation& op, std::error_code result) noexcept { owner.complete(op, result); }

void timer::expire_at(time_point deadline) {
  if (pending()) owner_.timers_.erase(*this);
  deadline_ = deadline;
  owner_.timers_.insert(*this);
  if (&owner_.timers_.first() == this) owner_.request_turn();
}

void timer::stop() noexcept {
  if (!pending()) return;
  owner_.timers_.erase(*this);
  if (owner_.timers_.empty()) owner_.request_turn();  // To take down the wait that keeps run() going.
}

void poller::join() noexcept {
  owner_.awake_.push_back(*this);
  owner_.request_turn();
}

void poller::watch(int fd, readiness awaited) {
  watch_ = owner_.driver_->watch(fd, awaited, *this);
  wake();
}

void loop::release_later(std::shared_ptr<void> object) {
  if (turning_) garbage_.push_back(std::move(object));
}

void loop::post(std::function<void()> job) {
  with_driver([&job](driver& runner) { runner.post(std::move(job)); });
}

std::optional<time_point> loop::next_deadline() const noexcept {
  return timers_.empty() ? std::nullopt : std::optional(timers_.first().deadline_);
}

duration loop::turn() {
  scheduled_ = false;
  turning_ = true;
  turn_began_ = now();
  try {
    deferred_.splice(waiting_);
    poll_briefly();
    fire_timers();
    run_handlers();
    for (one_pass<task> tasks(deferred_); !tasks.left.empty();) tasks.left.pop_front().run();
    collect_garbage();
  } catch (...) {
    // A handler's exception leaves through run(); the next run() carries on from here.
    turning_ = false;
    request_turn();
    throw;
  }
  end_turn();
  return now() - turn_began_;
}

// A trip through Asio takes longer than a poll of memory, so once turns find nothing each polls several times.
void loop::poll_briefly() {
  const time_point limit = turn_began_ + (found_nothing_ && !virtual_clock_ ? polling_slice : duration::zero());
  for (;;) {
    if (poll_awake() || !ready_.empty() || !deferred_.empty()) {
      found_nothing_ = false;
      return;
    }
    if (awake_.empty()) break;
    turn_began_ = now();
    if (turn_began_ >= limit) break;
  }
  found_nothing_ = true;
}

bool loop::poll_awake() {
  bool any = false;
  for (one_pass<poller> pollers(awake_); !pollers.left.empty();) {
    poller& next = pollers.left.front();
    awake_.push_back(next);
    const bool found = next.poll();
    any = any || found;
    if (std::exchange(next.busy_, false)) next.spin_until_ = turn_began_ + next.spin_;
    if (found || turn_began_ < next.spin_until_ || !next.may_sleep()) continue;
    next.unlink();
    if (next.watch_) next.watch_->arm();
  }
  return any;
}

void loop::fire_timers() {
  while (!timers_.empty() && timers_.first().deadline_ <= turn_began_) {
    timer& due = timers_.first();
    timers_.erase(due);
    due.on_expiry();
  }
}

void loop::run_handlers() {
  if (ready_.empty()) return;
  const long tick = kernel_tick();
  for (unsigned count = 1; count <= handler_count_budget; ++count) {
    operation& op = ready_.pop_front();
    op.finish(op, true);
    if (ready_.empty()) return;
    const bool look = count % handlers_per_clock_read == 0 || kernel_tick() != tick;
    if (look && now() - turn_began_ > handler_time_budget) return;
  }
}

void loop::collect_garbage() noexcept {
  while (!garbage_.empty()) {
    const std::shared_ptr<void> last = std::move(garbage_.back());
    garbage_.pop_back();
  }
}

void loop::end_turn() {
  turning_ = false;
  if (!ready_.empty() || !awake_.empty() || !deferred_.empty()) return request_turn();
  ++sleeps_;
  driver_->wake_at(next_deadline());
}

void loop::shut_down() noexcept {
  stopped_ = true;
  while (!residents_.empty()) residents_.pop_front().shut_down();
  // Destroying a handler can let go of objects that end more operations.
  while (!timers_.empty() || !ready_.empty() || !garbage_.empty()) {
    while (!timers_.empty()) {
      timer& abandoned = timers_.first();
      timers_.erase(abandoned);
      abandoned.on_abandoned();
    }
    while (!ready_.empty()) {
      operation& op = ready_.pop_front();
      op.finish(op, false);
    }
    collect_garbage();
  }
}

void loop::detach() noexcept {
  shut_down();
  const std::scoped_lock lock(driver_mutex_);
  driver_ = nullptr;
}

}  // namespace cofab::detail
