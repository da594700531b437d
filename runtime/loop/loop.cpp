#include "loop/loop.hpp"

#include <poll.h>

#include "loop/at_exit.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

// Each part of a turn gives way to the io_context's timers and sockets after about this long.
constexpr std::chrono::microseconds time_budget{100};
constexpr unsigned handler_count_budget = 4096;
constexpr unsigned handlers_per_clock_read = 32;
// How long a turn waits for work, and how long it goes on for while more keeps coming.
constexpr std::chrono::microseconds polling_slice{2};
constexpr std::chrono::microseconds working_slice{20};
constexpr unsigned most_rounds = 64;

/// Counts the steps of one part of a turn. A few cost no reading of the clock.
class step_budget {
 public:
  bool spent(const loop& owner) noexcept {
    constexpr unsigned steps_per_clock_read = 8;
    if (++steps_ % steps_per_clock_read != 0) return false;
    if (steps_ == steps_per_clock_read) began_ = owner.now();
    return owner.now() - began_ > time_budget;
  }

 private:
  unsigned steps_ = 0;
  time_point began_;
};

/// Takes a list's present members aside for one pass. Any that it leaves unvisited go first in the next.
template <class T>
class one_pass {
 public:
  explicit one_pass(list<T>& source) noexcept : source_(source) { left.splice(source); }
  one_pass(const one_pass&) = delete;
  one_pass& operator=(const one_pass&) = delete;
  ~one_pass() {
    if (left.empty()) return;
    left.splice(source_);
    source_.splice(left);
  }

  list<T> left;

 private:
  list<T>& source_;
};

}  // namespace

time_point now(const loop& owner) noexcept { return owner.now(); }

void complete(loop& owner, operation& op, std::error_code result) noexcept { owner.complete(op, result); }

void complete_unclaimed(loop& owner, operation& op, void (*claim)(operation&) noexcept) noexcept {
  owner.complete_unclaimed(op, claim);
}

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
  awaited_.target = this;
  awaited_.fd = fd;
  awaited_.what = awaited;
  owner_.awaited_.push_back(awaited_);
  wake();
}

void loop::dispose(std::unique_ptr<disposable> object) noexcept {
  // It is destroyed here only if no callback is on the stack, and no pass of the gate, under which the program's
  // destructors may not run.
  if (!object || (!turning_ && !gate.held())) return;
  request_turn();
  object->next_disposed_ = garbage_;
  garbage_ = object.release();
}

void loop::post(std::function<void()> job) {
  if (inherited_) return;
  with_driver([&](driver& runner) {
    if (takes_posts_) runner.post(std::move(job));
  });
}

inline bool loop::poll(poller& next) {
  const bool found = next.poll();
  if (next.busy_) {
    next.busy_ = false;
    next.spin_until_ = turn_began_ + spins_.allowed(next.spin_, turn_began_);
  }
  if (found || (turn_began_ < next.spin_until_ && may_spin) || !next.may_sleep()) return found;
  next.unlink();
  if (next.watch_ && !stopped_) next.watch_->arm();
  return false;
}

inline bool loop::poll_awake() {
  const access_gate::pass touching(gate);
  if (awake_.empty() || &awake_.front() != &awake_.back()) return poll_each();
  polls_are_loads_ = awake_.front().cost_ == poller::cost::load;
  return poll(awake_.front());
}

bool loop::poll_each() {
  bool any = false;
  bool loads = true;
  step_budget budget;
  for (one_pass<poller> pollers(awake_); !pollers.left.empty() && !budget.spent(*this);) {
    poller& next = pollers.left.front();
    awake_.push_back(next);
    loads &= next.cost_ == poller::cost::load;
    any |= poll(next);
  }
  polls_are_loads_ = loads;
  return any;
}

void loop::move_to_this_thread() {
  thread.take();
  if (std::exchange(turned_on_, thread_number) == thread_number || stopped_ || virtual_clock_) return;
  thread.note_runner();
  deliver_at_exit(*this);
}

duration loop::turn() {
  if (inherited_) return {};
  if (turned_on_ != thread_number || !thread.is_this()) [[unlikely]] {
    move_to_this_thread();
  }
  thread.set_in_turn(true);
  scheduled_ = false;
  turning_ = true;
  turn_began_ = now();
  spins_.on_wake(turn_began_);
  time_point began;
  try {
    deferred_.splice(waiting_);
    poll_briefly();
    began = turn_began_;
    unsigned rounds = 0;
    do {
      if (!timers_.empty() && timers_.first().deadline_ <= turn_began_) fire_timers();
      if (!ready_.empty() && !winding_down_) run_handlers();
      if (inherited_) return {};  // A handler has forked.
      if (!deferred_.empty()) run_deferred();
      if (garbage_ && !winding_down_) collect_garbage();  // It may hold an owner of the program's.
      ++rounds_;
    } while (next_round(began, ++rounds));
  } catch (...) {
    // A handler's exception leaves through run(); the next run() carries on from here.
    turning_ = handling_ = after_claim_ = false;
    thread.set_in_turn(false);
    ready_.splice(losers_);
    put_back_due();
    request_turn();
    throw;
  }
  end_turn();
  return turn_began_ - began;
}

// Returning to Asio and being called again takes longer than a poll, so a turn may poll many times. It does so for
// `polling_slice` if the last turn found nothing, and otherwise for half of that if polls only read memory.
void loop::poll_briefly() {
  const unsigned loads_per_clock_read = awake_.empty() || &awake_.front() == &awake_.back() ? 32 : 8;
  const duration slice = found_nothing_ ? polling_slice : polls_are_loads_ ? polling_slice / 2 : duration::zero();
  const time_point limit = turn_began_ + (virtual_clock_ ? duration::zero() : slice);
  for (unsigned polls = 1;; ++polls) {
    if (poll_awake() || !ready_.empty() || !deferred_.empty()) {
      found_nothing_ = false;
      return;
    }
    if (awake_.empty()) break;
    spins_.on_empty_poll(turn_began_);
    if (polls_are_loads_ && (polls & (loads_per_clock_read - 1)) != 0 && !virtual_clock_) continue;
    turn_began_ = now();
    if (turn_began_ >= limit) break;
  }
  found_nothing_ = true;
}

// For the same reason, a turn goes round again if memory already holds more work, or is about to: that trip is a system
// call, which takes as long as a neighbour does to answer.
bool loop::next_round(time_point began, unsigned rounds) {
  turn_began_ = now();
  if (!virtual_clock_) spins_.on_round(turn_began_, !found_nothing_);
  const bool expected = std::exchange(answer_expected_, false);
  if (!polls_are_loads_ || rounds >= most_rounds || turn_began_ - began >= working_slice) return false;
  if (!expected) return poll_awake();
  found_nothing_ = true;
  poll_briefly();
  return !found_nothing_;
}

void loop::fire_timers() {
  for (step_budget budget; !timers_.empty() && timers_.first().deadline_ <= turn_began_ && !budget.spent(*this);) {
    timer& due = timers_.first();
    timers_.erase(due);
    due.on_expiry();
  }
}

// `a || b || c` is `(a || b) || c`, and the inner pair has a result only once its loser has ended too. If `c` could
// finish in between, what `a` took would be dropped. So those that a winner cancels go next, whatever the budget.
inline void loop::run_claiming(operation& op) {
  constexpr unsigned most_losers = 16;
  op.cancel = nullptr;
  op.claim(op);
  after_claim_ = true;
  op.finish(op, true);
  for (unsigned count = 0; count < most_losers && !losers_.empty() && !inherited_; ++count) {
    operation& loser = losers_.pop_front();
    loser.finish(loser, true);
  }
  after_claim_ = false;
  ready_.splice(losers_);
}

[[gnu::always_inline]] inline void loop::run_handlers() {
  handling_ = true;
  steps_to_look_ = handlers_per_clock_read;
  looks_ = 0;
  do {
    operation& op = ready_.pop_front();
    ++handled_;
    op.claim ? run_claiming(op) : op.finish(op, true);
  } while (!ready_.empty() && handling_ && (cheap_step() || look_at_clock()));
  handling_ = passing_on_ = false;
  if (ready_.empty()) handled_ = completed_;  // One that was destroyed in the queue was not counted.
}

bool loop::look_at_clock() noexcept {
  tick_ = kernel_tick();
  steps_to_look_ = handlers_per_clock_read;
  return handling_ = ++looks_ < handler_count_budget / handlers_per_clock_read && now() - turn_began_ <= time_budget;
}

void loop::run_deferred() {
  step_budget budget;
  for (due_.splice(deferred_); !due_.empty() && !budget.spent(*this);) due_.pop_front().run();
  put_back_due();
}

// Ahead of what has been deferred since.
void loop::put_back_due() noexcept {
  if (due_.empty()) return;
  due_.splice(deferred_);
  deferred_.splice(due_);
}

void loop::collect_garbage() noexcept {
  while (garbage_) std::unique_ptr<disposable>(std::exchange(garbage_, garbage_->next_disposed_)).reset();
}

void loop::end_turn() {
  turning_ = false;
  thread.set_in_turn(false);
  const std::optional<time_point> next = next_deadline();
  const bool handlers_wait = !ready_.empty() && !winding_down_;
  if (handlers_wait || !awake_.empty() || !deferred_.empty() || (next && *next <= turn_began_)) return request_turn();
  if (stopped_) return;
  ++sleeps_;
  if (!virtual_clock_) spins_.on_sleep(turn_began_);
  driver_->wake_at(next);
}

void loop::wind_down() noexcept {
  if (std::exchange(winding_down_, true)) return;
  const bool was_turning = std::exchange(turning_, true);  // So that what is disposed of waits.
  handling_ = after_claim_ = false;
  ready_.splice(losers_);
  put_back_due();
  for (one_pass<closable> members(closables_); !members.left.empty();) {
    closable& next = members.left.front();
    closables_.push_back(next);
    next.wind_down();
  }
  turning_ = was_turning;
  request_turn();
}

void loop::deliver_and_stop() noexcept {
  thread.take();
  // The gate is held here only if a signal handler or the log sink has called `exit`. The loop was then interrupted at
  // an unknown point, and cannot safely turn.
  if (std::exchange(stopped_, true) || inherited_ || virtual_clock_ || gate.held()) return;
  wind_down();
  try {
    while (open_sessions != 0) {
      turn();
      if (open_sessions != 0) await_fds();
    }
  } catch (const std::exception& failure) {
    log(log_level::warning, "messages that were sent may be lost, as the loop failed: {}", failure.what());
  }
}

void loop::await_fds() {
  std::vector<pollfd> watched;
  for (const poller::awaited_fd& next : awaited_)
    watched.push_back({next.fd, static_cast<short>(next.what == readiness::readable ? POLLIN : POLLOUT), 0});
  const bool has_work = !awake_.empty() || !deferred_.empty();
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(next_deadline().value_or(now()) - now());
  ::poll(watched.data(), watched.size(), has_work ? 0 : static_cast<int>(std::clamp<long>(left.count(), 0, 1000)));
  const pollfd* result = watched.data();
  for (const poller::awaited_fd& next : awaited_) {
    if (result++->revents != 0) next.target->on_readable();
  }
}

void loop::shut_down() noexcept {
  deliver_and_stop();
  if (inherited_) return;
  while (!closables_.empty()) closables_.pop_front().shut_down();
  // Destroying a handler can let go of objects that end more operations.
  while (!timers_.empty() || !ready_.empty() || garbage_) {
    while (!timers_.empty()) {
      timer& abandoned = timers_.first();
      timers_.erase(abandoned);
      abandoned.on_abandoned();
    }
    while (!ready_.empty()) {
      operation& op = ready_.pop_front();
      op.cancel ? op.cancel(op, cancellation::abandon)
                : op.finish(op, false);  // It was unclaimed, and is queued again.
    }
    collect_garbage();
  }
  // Asio empties its queue next, and takes no lock for that.
  with_driver([this](driver& /*runner*/) { takes_posts_ = false; });
}

void loop::detach() noexcept {
  shut_down();
  std::unique_lock lock(driver_mutex_, std::defer_lock);
  if (!inherited_) lock.lock();  // Its holder may not be in this process.
  driver_ = nullptr;
}

}  // namespace cofab::detail
