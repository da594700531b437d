// One loop serves every runtime of an io_context. A turn polls the queues that are awake, fires timers, runs handlers,
// and then does what was put off until they had run, each under a budget. Turns follow each other while there is work;
// after that the io_context sleeps on the queues' fds and the earliest timer.
#pragma once

#include <ctime>
#include <mutex>
#include <vector>

#include <cofab/detail/operation.hpp>

#include "loop/access_gate.hpp"
#include "loop/driver.hpp"
#include "loop/loop_thread.hpp"
#include "loop/spin_governor.hpp"
#include "loop/timer_heap.hpp"

namespace cofab::detail {

/// Work for the end of a turn. Asking twice runs it once.
class deferred_work : public list_node {
 public:
  virtual void run() = 0;

 protected:
  ~deferred_work() = default;
};

/// A callback may close the object that called it, but never destroys it: whoever closes one gives it to
/// `loop::dispose`, so after a callback its caller has only to ask whether it is still open.
class disposable {
 public:
  disposable() = default;
  disposable(const disposable&) = delete;
  disposable& operator=(const disposable&) = delete;
  virtual ~disposable() = default;

 private:
  friend class loop;
  disposable* next_disposed_ = nullptr;
};

/// Something that must close when the io_context is destroyed.
class closable : public list_node {
 public:
  virtual void shut_down() noexcept = 0;
  /// Comes first. From its return it touches none of the program's memory, and only delivers what was sent.
  virtual void wind_down() noexcept {}

 protected:
  ~closable() = default;
};

/// A queue that is polled every turn while it is awake, and otherwise waited for.
class poller : public list_node {
 public:
  /// Whether a poll that finds nothing only reads memory, or makes a call that is worth sparing.
  enum class cost : std::uint8_t { call, load };

  poller(loop& owner, duration spin, cost of_poll = cost::call) noexcept : owner_(owner), spin_(spin), cost_(of_poll) {}
  virtual ~poller() = default;

  /// Polls at least once more.
  void wake() noexcept {
    if (!linked()) join();
  }

  /// Keeps polling for the length of the spin.
  void stay_awake() noexcept {
    busy_ = true;
    wake();
  }

  /// It has replied to something, so the next word may come sooner than a trip through Asio would end.
  void expect_answer() noexcept;

  virtual void on_readable() noexcept { wake(); }
  [[nodiscard]] loop& owner() const noexcept { return owner_; }

 protected:
  /// While any poller waits on an fd, `io_context::run` does not return.
  void watch(int fd, readiness awaited = readiness::readable);
  void unwatch() noexcept {
    watch_.reset();
    awaited_.unlink();
  }
  [[nodiscard]] bool watching() const noexcept { return watch_ != nullptr; }

 private:
  friend class loop;

  /// Returns whether it found anything. It must not destroy the poller.
  virtual bool poll() = 0;
  /// Returns whether the fd will announce whatever comes next.
  virtual bool may_sleep() = 0;

  void join() noexcept;

  loop& owner_;
  duration spin_;
  time_point spin_until_;
  cost cost_;
  bool busy_ = false;
  std::unique_ptr<fd_watch> watch_;

  /// What `watch_` waits for, so that a loop which has lost its io_context can wait for the same.
  struct awaited_fd : list_node {
    poller* target = nullptr;
    int fd = -1;
    readiness what = readiness::readable;
  } awaited_;
};

class loop : public std::enable_shared_from_this<loop> {
 public:
  /// With `virtual_clock`, time is whatever that says, and whoever moves it asks for the turns.
  explicit loop(driver& runner, const time_point* virtual_clock = nullptr) noexcept
      : driver_(&runner), virtual_clock_(virtual_clock) {}

  [[nodiscard]] time_point now() const noexcept {
    return virtual_clock_ ? *virtual_clock_ : std::chrono::steady_clock::now();
  }
  /// Counts the rounds of polling and running handlers, of which a turn has one or more.
  [[nodiscard]] std::uint64_t round() const noexcept { return rounds_; }
  /// When this turn began, or now if none is running: good enough for measuring, and cheaper.
  [[nodiscard]] time_point recently() const noexcept { return turning_ ? turn_began_ : now(); }

  std::uint64_t complete(operation& op, std::error_code result) noexcept {
    op.result = result;
    if (op.claim) passing_on_ = true;
    const std::uint64_t number = complete(op);
    if (after_claim_ && result == cancelled()) losers_.push_back(op);
    return number;
  }
  /// With the result that it has. Returns its number among the completions, for `may_go_on`.
  [[gnu::always_inline]] std::uint64_t complete(operation& op) noexcept {
    op.cancel = nullptr;
    return complete_unclaimed(op, nullptr);
  }

  /// As the free function, and returns what `complete` does.
  [[gnu::always_inline]] std::uint64_t complete_unclaimed(operation& op, void (*claim)(operation&) noexcept) noexcept {
    op.claim = claim;
    // What a cancelled operation left unclaimed has had its wait. At the back of a busy queue it would be behind the
    // next taker's timeout too, and so could pass from one to another for ever.
    claim&& std::exchange(passing_on_, false) ? ready_.push_front(op) : ready_.push_back(op);
    request_turn();
    return ++completed_;
  }

  /// Whether a coroutine whose operation can finish at once may go on without joining the queue. It may if it overtakes
  /// no completion up to number `after`, and has not had its share of the turn.
  [[nodiscard]] bool may_go_on(std::uint64_t after) noexcept {
    return handling_ && handled_ >= after && (cheap_step() || (look_at_clock() && ready_.empty()));
  }
  /// Whether the handler that is running has a result which must reach an `||` or `&&` before any other does.
  [[nodiscard]] bool after_claim() const noexcept { return after_claim_; }

  [[nodiscard]] bool has_ready() const noexcept { return !ready_.empty(); }

  void defer(deferred_work& work) noexcept {
    if (work.linked()) return;
    deferred_.push_back(work);
    request_turn();
  }

  /// Runs the work at the end of the next turn, without causing one.
  void after_next_turn(deferred_work& work) noexcept { waiting_.push_back(work); }

  /// Destroys the object at the end of this turn, when no callback can be using it. Between turns, that is now.
  void dispose(std::unique_ptr<disposable> object) noexcept;

  /// May be called from any thread. The job is dropped if the io_context is gone.
  void post(std::function<void()> job);

  void add(closable& member) noexcept { closables_.push_back(member); }

  /// For the end of the program or of the io_context. From now on turns run none of the program's code, and sessions
  /// only deliver what was sent and close. That is over once `open_sessions` is 0.
  void wind_down() noexcept;
  [[nodiscard]] bool winding_down() const noexcept { return winding_down_; }

  /// Winds down and waits for that, without the io_context. The loop never turns again.
  void deliver_and_stop() noexcept;

  /// Whether this process is a child of the one that the loop belongs to. It then never turns, and what it holds is
  /// left as it is, since the parent's sockets, rings and queues are the same ones.
  [[nodiscard]] bool inherited() const noexcept { return inherited_; }
  void set_inherited(bool value) noexcept {
    inherited_ = value;
    handling_ = false;
  }
  /// Throws errc::process_changed if it is inherited, and cannot be taken over.
  void require_own() const {
    if (inherited_ && driver_) driver_->take_over();
  }
  /// No child may take it over.
  void bind_to_process() noexcept { driver_->bind_to_process(); }

  void request_turn() noexcept {
    if (turning_ || scheduled_ || stopped_) return;
    scheduled_ = true;
    driver_->schedule_turn();
  }

  /// Returns how long it took.
  duration turn();
  /// Closes everything, and destroys pending handlers. Destructors that the io_context runs after this may still start
  /// operations, which `detach` destroys in their turn before it lets go of the driver.
  void shut_down() noexcept;
  void detach() noexcept;

  /// Calls `use(driver&)` from any thread, unless the io_context is gone.
  template <class Use>
  void with_driver(Use use) {
    const std::scoped_lock lock(driver_mutex_);
    if (driver_) use(*driver_);
  }
  /// For the loop's own thread; null once the io_context is gone.
  [[nodiscard]] driver* runner() const noexcept { return driver_; }
  [[nodiscard]] std::optional<time_point> next_deadline() const noexcept {
    return timers_.empty() ? std::nullopt : std::optional(timers_.first().deadline_);
  }
  [[nodiscard]] bool turn_is_due() const noexcept { return scheduled_; }
  [[nodiscard]] std::uint64_t sleeps() const noexcept { return sleeps_; }

  access_gate gate;
  loop_thread thread;
  std::atomic<std::size_t> open_sessions = 0;
  /// Cleared while it is run by a thread that should leave its CPU to others.
  bool may_spin = true;

 private:
  friend class poller;
  friend class timer;

  /// Changes every few milliseconds, and is cheap enough to read after each handler, so that one slow handler ends the
  /// turn. Once a turn's handlers have proved quick, it is read after every fourth.
  static long kernel_tick() noexcept {
    timespec coarse;  // NOLINT(*-member-init): filled next
    ::clock_gettime(CLOCK_MONOTONIC_COARSE, &coarse);
    return coarse.tv_nsec;
  }
  /// Each returns whether another handler may run. If the first cannot tell, the second does.
  bool cheap_step() noexcept {
    return --steps_to_look_ != 0 && ((looks_ != 0 && steps_to_look_ % 4 != 0) || kernel_tick() == tick_);
  }
  bool look_at_clock() noexcept;

  void move_to_this_thread();
  bool poll(poller& next);
  bool poll_awake();
  bool poll_each();
  void poll_briefly();
  void fire_timers();
  void run_handlers();
  void run_claiming(operation& op);
  void run_deferred();
  void put_back_due() noexcept;
  bool next_round(time_point began, unsigned rounds);
  void collect_garbage() noexcept;
  void end_turn();
  void await_fds();

  driver* driver_;
  const time_point* virtual_clock_;
  list<operation> ready_;
  list<operation> losers_;  // Cancelled by the handler of a claim, which is running.
  list<poller> awake_;
  list<deferred_work> deferred_;
  list<deferred_work> due_;  // Taken from `deferred_` for this round. A member, since one of them may call `exit`.
  list<deferred_work> waiting_;
  list<closable> closables_;
  list<poller::awaited_fd> awaited_;
  std::uint64_t turned_on_ = UINT64_MAX;  // The `thread_number` of the last turn.
  timer_heap timers_;
  spin_governor spins_;
  disposable* garbage_ = nullptr;  // Owned.
  time_point turn_began_;
  std::uint64_t completed_ = 0;
  std::uint64_t handled_ = 0;  // No more than have been.
  long tick_ = 0;
  unsigned steps_to_look_ = 0;
  unsigned looks_ = 0;
  bool handling_ = false;
  bool after_claim_ = false;
  bool passing_on_ = false;  // An operation has just given up a result that it had not claimed.
  std::uint64_t rounds_ = 0;
  std::uint64_t sleeps_ = 0;
  bool found_nothing_ = false;    // In the last turn.
  bool answer_expected_ = false;  // In this round.
  bool polls_are_loads_ = false;  // In the last pass.
  bool turning_ = false;
  bool scheduled_ = false;
  bool stopped_ = false;
  bool winding_down_ = false;
  bool inherited_ = false;
  bool takes_posts_ = true;
  std::mutex driver_mutex_;  // Only for other threads, against shutdown.
};

inline void poller::expect_answer() noexcept { owner_.answer_expected_ = true; }

/// A timer or deferred work that calls a member of the object that holds it. They go on while the loop winds down.
template <class Owner, void (Owner::*Member)(), bool RunsAtTheEnd = true>
class member_timer final : public timer {
 public:
  member_timer(loop& on, Owner& holder) noexcept : timer(on), holder_(holder) {}

 private:
  void on_expiry() override {
    if (RunsAtTheEnd || !owner().winding_down()) (holder_.*Member)();
  }
  Owner& holder_;
};

/// One whose member may lead to the program's own code, and so is not called once the loop winds down.
template <class Owner, void (Owner::*Member)()>
using program_timer = member_timer<Owner, Member, false>;

template <class Owner, void (Owner::*Member)()>
class member_work final : public deferred_work {
 public:
  explicit member_work(Owner& holder) noexcept : holder_(holder) {}

 private:
  void run() override { (holder_.*Member)(); }
  Owner& holder_;
};

}  // namespace cofab::detail
