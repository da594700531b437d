// One loop serves every runtime of an io_context. A turn polls the queues that are awake, fires timers, runs handlers
// under a budget, and then does what was put off until they had run. Turns follow each other while there is work; after
// that the io_context sleeps on the queues' descriptors and the earliest timer.
#pragma once

#include <mutex>
#include <vector>

#include <cofab/detail/operation.hpp>

#include "loop/driver.hpp"
#include "loop/timer_heap.hpp"

namespace cofab::detail {

/// Work for the end of a turn. Asking twice runs it once.
class task : public list_node {
 public:
  virtual void run() = 0;

 protected:
  ~task() = default;
};

/// Something that must close when the io_context is destroyed.
class resident : public list_node {
 public:
  virtual void shut_down() noexcept = 0;

 protected:
  ~resident() = default;
};

/// A queue that is polled every turn while it is awake, and otherwise waited for.
class poller : public list_node {
 public:
  poller(loop& owner, duration spin) noexcept : owner_(owner), spin_(spin) {}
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

  virtual void on_readable() noexcept { wake(); }
  [[nodiscard]] loop& owner() const noexcept { return owner_; }

 protected:
  /// While any poller waits on a descriptor, `io_context::run` does not return.
  void watch(int fd, readiness awaited = readiness::readable);
  void unwatch() noexcept { watch_.reset(); }
  [[nodiscard]] bool watching() const noexcept { return watch_ != nullptr; }

 private:
  friend class loop;

  /// Returns whether it found anything. It must not destroy the poller.
  virtual bool poll() = 0;
  /// Returns whether the descriptor will announce whatever comes next.
  virtual bool may_sleep() = 0;

  void join() noexcept;

  loop& owner_;
  duration spin_;
  time_point spin_until_;
  bool busy_ = false;
  std::unique_ptr<descriptor_watch> watch_;
};

class loop : public std::enable_shared_from_this<loop> {
 public:
  /// With `virtual_clock`, time is whatever that says, and whoever moves it asks for the turns.
  explicit loop(driver& runner, const time_point* virtual_clock = nullptr) noexcept
      : driver_(&runner), virtual_clock_(virtual_clock) {}

  [[nodiscard]] time_point now() const noexcept {
    return virtual_clock_ ? *virtual_clock_ : std::chrono::steady_clock::now();
  }
  /// When this turn began, or now if none is running: good enough for measuring, and cheaper.
  [[nodiscard]] time_point recently() const noexcept { return turning_ ? turn_began_ : now(); }

  void complete(operation& op, std::error_code result) noexcept {
    op.result = result;
    op.cancel = nullptr;
    ready_.push_back(op);
    request_turn();
  }
  [[nodiscard]] bool has_ready() const noexcept { return !ready_.empty(); }

  void defer(task& work) noexcept {
    if (work.linked()) return;
    deferred_.push_back(work);
    request_turn();
  }

  /// Runs the task at the end of the next turn, without causing one.
  void after_next_turn(task& work) noexcept { waiting_.push_back(work); }

  /// Lets go of the object at the end of this turn, when no report or task can be using it. Between turns, that is now.
  void release_later(std::shared_ptr<void> object);

  /// May be called from any thread. The job is dropped if the io_context is gone.
  void post(std::function<void()> job);

  void add(resident& member) noexcept { residents_.push_back(member); }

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
  [[nodiscard]] std::optional<time_point> next_deadline() const noexcept;
  [[nodiscard]] std::uint64_t sleeps() const noexcept { return sleeps_; }

 private:
  friend class poller;
  friend class timer;

  bool poll_awake();
  void poll_briefly();
  void fire_timers();
  void run_handlers();
  void collect_garbage() noexcept;
  void end_turn();

  driver* driver_;
  const time_point* virtual_clock_;
  list<operation> ready_;
  list<poller> awake_;
  list<task> deferred_;
  list<task> waiting_;
  list<resident> residents_;
  timer_heap timers_;
  std::vector<std::shared_ptr<void>> garbage_;
  time_point turn_began_;
  std::uint64_t sleeps_ = 0;
  bool found_nothing_ = false;  // In the last turn.
  bool turning_ = false;
  bool scheduled_ = false;
  bool stopped_ = false;
  std::mutex driver_mutex_;  // Only for other threads, against shutdown.
};

/// A timer or a task that calls a member of the object that holds it.
template <class Owner, void (Owner::*Member)()>
class member_timer final : public timer {
 public:
  member_timer(loop& on, Owner& holder) noexcept : timer(on), holder_(holder) {}

 private:
  void on_expiry() override { (holder_.*Member)(); }
  Owner& holder_;
};

template <class Owner, void (Owner::*Member)()>
class member_task final : public task {
 public:
  explicit member_task(Owner& holder) noexcept : holder_(holder) {}

 private:
  void run() override { (holder_.*Member)(); }
  Owner& holder_;
};

}  // namespace cofab::detail
