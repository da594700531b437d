// A runtime's native thread, the commands that Python gives it, and the objects that live on it.
#pragma once

#include "process.hpp"
#include "waiting.hpp"

#include <any>
#include <functional>
#include <unordered_map>
#include <unordered_set>

#include <cofab/error.hpp>
#include <cofab/runtime.hpp>

#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>

namespace cofab::python {

class engine;
class operation;
using operation_ptr = std::shared_ptr<operation>;

/// Python's reference to an object that lives on a native thread. Any thread may drop it.
class handle {
 public:
  handle(std::shared_ptr<engine> home, std::uint64_t id) noexcept : home_(std::move(home)), id_(id) {}
  handle(handle&& other) noexcept = default;
  ~handle();

  /// Throws in a forked child.
  [[nodiscard]] const std::shared_ptr<engine>& home() const;
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }
  /// Throws errc::invalid_argument if the two are of different runtimes.
  void require_same_runtime(const handle& other) const;

 private:
  std::shared_ptr<engine> home_;
  std::uint64_t id_;
  birth born_;
};

/// Runs an io_context on a thread that never takes the GIL. Unless a member says otherwise, it is for that thread, or
/// for the one that has borrowed the baton from it.
class engine : public std::enable_shared_from_this<engine> {
 public:
  /// Starts the thread. It closes by itself once this handle and all the others are gone. Needs the GIL.
  static handle launch(bool for_blocking_calls);
  explicit engine(bool for_blocking_calls) : for_blocking_calls_(for_blocking_calls) {}
  /// Closes every engine, and waits for them. Returns whether one has a loss that Python has not taken.
  static bool close_all() noexcept;

  enum class urgency : std::uint8_t {
    now,
    soon,     ///< If the baton lies ready for an event loop, it waits for that loop's next poll.
    patient,  ///< In a long run of these, the thread comes for them at short intervals and is not woken for each.
    none,     ///< It waits for the next command, or for `wake`.
  };
  enum class cause : std::uint8_t { wake, nap, other };

  /// Queues a command, in order, from any thread. Returns false once the thread has ended. A patient one needs the GIL,
  /// and may release it to run the command here.
  bool post(std::function<void()> command, urgency how = urgency::now);

  /// From any thread.
  void wake(urgency how = urgency::now);
  void run_commands(cause why = cause::other);

  /// From any thread.
  [[nodiscard]] bool is_lent() const noexcept { return baton_.is_lent(); }
  /// For an event loop, without the GIL. Runs one step of the loop if the baton is to be had. Returns whether to go on;
  /// otherwise, as after `until`, the native thread does.
  bool poll(steady_clock::time_point until) noexcept;

  /// With `only_waiters_spin`, the native thread leaves the cores to Python.
  void open(const options& settings, bool only_waiters_spin);
  /// Cancels every operation, drops every object, and delivers what was sent for as long as peers make progress.
  void close();
  /// Gives up on that.
  void hurry();
  [[nodiscard]] bool closing() const noexcept { return closing_; }

  /// Logs messages that were accepted and not delivered. While the engine is closing, it keeps the first such loss.
  void note_loss(const error& loss);
  /// Throws that loss, once. From any thread.
  void raise_loss();

  /// Throws errc::closed once the engine is closing.
  [[nodiscard]] const cofab::runtime& runtime() const;

  handle adopt(std::any object);
  void drop(std::uint64_t id);
  /// Null if it has been dropped.
  template <class T>
  [[nodiscard]] T* look_up(std::uint64_t id) noexcept {
    const auto found = objects_.find(id);
    return found == objects_.end() ? nullptr : std::any_cast<T>(&found->second);
  }
  template <class T>
  [[nodiscard]] T& find(std::uint64_t id) {
    T* const found = look_up<T>(id);
    if (!found) throw_gone();
    return *found;
  }

 private:
  friend class operation;

  [[noreturn]] void throw_gone() const;
  void run() noexcept;
  void run_and_lend();
  /// For the thread that has just got the baton.
  detail::loop& take_loop();
  /// Tells an operation's waiter of its end: now, or once the baton is down for that waiter.
  void announce(const operation_ptr& ended);
  /// For a thread that has taken the baton. Runs the loop for a turn, and then until `awaited` has ended or `limit` has
  /// come, and puts the baton down.
  void drive(const operation* awaited, steady_clock::time_point limit) noexcept;
  /// Whether a step that a borrower began then has held its event loop up. The native thread is for such work.
  bool took_long(steady_clock::time_point began, steady_clock::time_point now) noexcept;
  void put_down(bool is_urgent) noexcept;
  void wake(std::unique_lock<std::mutex> lock, urgency how);
  void listen_for_bell();

  std::mutex mutex_;  // For this group.
  std::vector<std::function<void()>> commands_;
  std::size_t patient_run_ = 0;
  std::atomic<bool> woken_ = false;  // Read without it too.
  bool hears_bell_ = false;
  bool napping_ = false;
  bool takes_posts_ = true;  // Whether `io_` may be used.
  bool ended_ = false;
  std::exception_ptr loss_;
  std::shared_ptr<std::atomic<bool>> has_loss_ = std::make_shared<std::atomic<bool>>();  // Read at exit too.

  std::optional<asio::io_context> io_{std::in_place, 1};
  detail::unique_fd bell_;
  std::optional<asio::posix::stream_descriptor> bell_reader_;
  eventfd_t rings_ = 0;
  std::optional<asio::steady_timer> nap_;
  std::optional<cofab::runtime> runtime_;
  std::weak_ptr<detail::runtime_core> delivering_;
  std::unordered_map<std::uint64_t, std::any> objects_;
  std::uint64_t last_id_ = 0;
  std::unordered_set<operation_ptr> pending_;
  std::chrono::milliseconds linger_{};
  std::atomic<bool> closing_ = false;
  bool hurried_ = false;

  const bool for_blocking_calls_;
  baton baton_;
  lending_account account_;
  steady_clock::duration polling_time_{};  // For which an event loop polls for an operation. Fixed by `open`.
  bool only_waiters_spin_ = false;
  bool may_lend_ = false;
  bool wakes_later_ = false;            // So that a waiter finds the baton down when it wakes.
  std::vector<operation_ptr> to_wake_;  // Those that have ended meanwhile.
  std::atomic<int> eager_waiters_ = 0;  // Threads that have just begun to wait without the baton.
};

std::exception_ptr runtime_closed();

void bind_engine(nb::module_& module);

}  // namespace cofab::python
