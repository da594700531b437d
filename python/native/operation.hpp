// The one way in which Python has work done by an engine, and gets its result.
#pragma once

#include "engine.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cofab/rpc/server.hpp>

namespace cofab::python {

using completions = mailbox<std::uint64_t>;

/// What a result becomes in Python. Other overloads are found by argument-dependent lookup.
template <class T>
  requires(!std::same_as<T, std::string> && !std::same_as<T, kept_bytes>)
nb::object to_python(T&& value) {
  return nb::cast(std::forward<T>(value));
}

template <class T>
nb::object to_python(std::vector<T>&& values) {
  nb::list all;
  for (T& next : values) all.append(to_python(std::move(next)));
  return all;
}

nb::dict statistics_by_name(const auto& stats) {
  nb::dict all;
  for (const auto& row : detail::statistics_of(stats)) all[row.name] = stats.*row.field;
  return all;
}

/// A result whose conversion is a function, which is called under the GIL.
template <class Convert>
struct converted {
  Convert convert;
  friend nb::object to_python(converted&& result) { return result.convert(); }
};
template <class Convert>
converted(Convert) -> converted<Convert>;

/// One piece of work for an engine. Python starts it and may cancel it. An event loop hears of its end through a
/// mailbox, and plain code blocks in `wait`.
class operation : public std::enable_shared_from_this<operation> {
 public:
  using starter = std::function<void(const operation_ptr&)>;

  operation(std::shared_ptr<engine> home, starter begin) noexcept : home_(std::move(home)), begin_(std::move(begin)) {}

  // For Python, under the GIL.

  /// Starts it the first time. Its end is told to the last mailbox given, at once if it has ended.
  void start(std::shared_ptr<completions> tell, std::uint64_t token);
  /// Starts it, blocks without the GIL for up to `seconds`, and returns whether it has ended. It needs no file
  /// descriptor. If a signal's handler raises, so does this, and the operation goes on.
  bool wait(std::optional<double> seconds);
  /// As `wait`, but a timeout or a signal's exception also stops it. Returns false if the timeout is what ended it.
  bool wait_or_stop(std::optional<double> seconds);
  /// Cancels it and waits until it has ended, whatever signals come.
  void stop();
  /// While the flag is set, the native thread looks for commands as soon as this one could end, and need not be woken.
  void rely_on(std::shared_ptr<const std::atomic<bool>> flag) noexcept { noticed_ = std::move(flag); }
  /// Says that starting it is little work, and that it may well end within a round trip. An event loop polls for those.
  void set_brief() noexcept { brief_ = true; }
  [[nodiscard]] bool is_brief() const noexcept { return brief_; }
  /// Notes when an event loop started it, and returns until when that should poll.
  steady_clock::time_point poll_from(steady_clock::time_point now) noexcept {
    return polled_until_ = now + home_->polling_time_;
  }
  void cancel();
  [[nodiscard]] bool done() const noexcept { return done_; }
  [[nodiscard]] bool succeeded() const noexcept { return done_ && !failure_; }
  /// Gives the result away, or throws the failure.
  nb::object take_result();
  void discard_result() noexcept;
  /// For one that nobody will ask about: its failure goes to the log, now or when it ends.
  void log_failure();

  // For the native thread.

  [[nodiscard]] engine& home() const noexcept { return *home_; }
  [[nodiscard]] asio::cancellation_slot slot() noexcept { return signal_.slot(); }
  /// Holds something until the operation has ended.
  void hold(std::shared_ptr<void> owner) { held_.push_back(std::move(owner)); }
  /// Adds its words to the message of a failure.
  std::function<std::string(std::error_code)> explain;

  template <class Make>
  void succeed_with(Make&& make) noexcept {
    try {
      if constexpr (std::is_void_v<decltype(make())>) {
        make();
        result_ = [] { return nb::none(); };
      } else {
        result_ = [value = std::make_shared<decltype(make())>(make())] { return to_python(std::move(*value)); };
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
    finish();
  }
  /// For work that takes long, such as registering much memory, and would stop the sessions' heartbeats. It runs
  /// `work(runtime)` on a thread of its own, and then ends with `then(its result, engine)`. `work` may use only what is
  /// safe on any thread. It cannot be cancelled.
  template <class Work, class Then>
  void succeed_after(Work work, Then then) {
    run_aside([work = std::move(work), then = std::move(then)](const runtime& owner) mutable -> starter {
      return [value = work(owner), then = std::move(then)](const operation_ptr& op) mutable {
        op->succeed_with([&] { return then(std::move(value), op->home()); });
      };
    });
  }
  void fail(std::exception_ptr failure) noexcept;
  void fail(std::error_code code) noexcept;

 private:
  friend class engine;

  void begin();
  void send_to_engine(bool wakes);
  void fail_unstarted(std::exception_ptr failure);
  void wait_eagerly(steady_clock::time_point limit);
  void end_eagerness() noexcept;
  void write_failure() const noexcept;
  /// Runs `work` on a new thread, and what that returns on the native thread.
  void run_aside(std::function<starter(const runtime&)> work);
  void finish() noexcept;
  void tell_waiters() noexcept;

  std::shared_ptr<engine> home_;
  starter begin_;
  bool started_ = false;
  bool brief_ = false;
  std::atomic<steady_clock::time_point> polled_until_{};
  std::shared_ptr<const std::atomic<bool>> noticed_;
  asio::cancellation_signal signal_;
  std::vector<std::shared_ptr<void>> held_;
  std::function<nb::object()> result_;
  std::exception_ptr failure_;

  std::mutex mutex_;  // For the next three, and for setting `done_`.
  std::shared_ptr<completions> tell_;
  std::uint64_t token_ = 0;
  bool logs_failure_ = false;
  std::atomic<bool> done_ = false;
  std::atomic<bool> blocks_ = false;  // Some thread has waited for it.
  std::atomic<bool> eager_ = false;
  one_time_event ended_;
};

using python_operation = per_process<operation_ptr>;

/// The completion handler that ends an operation. `Convert` makes its result from the handler's values.
template <class Convert>
struct ending {
  using cancellation_slot_type = asio::cancellation_slot;

  operation_ptr target;
  Convert convert;

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return target->slot(); }

  template <class Failure, class... Values>
  void operator()(Failure failure, Values... values) {
    if (failure) return target->fail(failure);
    target->succeed_with([&] { return convert(std::move(values)...); });
  }
};

struct unchanged {
  void operator()() const noexcept {}
  template <class T>
  T operator()(T value) const noexcept {
    return value;
  }
};

template <class Convert = unchanged>
ending<Convert> end(operation_ptr target, Convert convert = {}) {
  return {std::move(target), std::move(convert)};
}

/// The most bytes that a brief operation sets moving.
constexpr std::size_t largest_brief = std::size_t{64} << 10U;

inline python_operation brief(python_operation made, std::size_t bytes = 0) {
  if (bytes <= largest_brief) made.get()->set_brief();
  return made;
}

inline python_operation on_engine(const handle& of, operation::starter begin) {
  return python_operation(std::make_shared<operation>(of.home(), std::move(begin)));
}

/// An operation that `begin(object, operation)` starts, and that an `ending` ends.
template <class T, class Begin>
python_operation begin_on(const handle& object, Begin begin) {
  return on_engine(object, [id = object.id(), begin = std::move(begin)](const operation_ptr& op) mutable {
    begin(op->home().find<T>(id), op);
  });
}

/// An operation whose result is `ask(object, engine)`.
template <class T, class Ask>
python_operation ask_of(const handle& object, Ask ask) {
  return begin_on<T>(object, [ask = std::move(ask)](T& found, const operation_ptr& op) mutable {
    op->succeed_with([&] { return ask(found, op->home()); });
  });
}

/// An operation whose result is `ask(runtime, engine)`.
template <class Ask>
python_operation ask_runtime(const handle& any, Ask ask) {
  return on_engine(any, [ask = std::move(ask)](const operation_ptr& op) mutable {
    op->succeed_with([&] { return ask(op->home().runtime(), op->home()); });
  });
}

void bind_operations(nb::module_& module);

}  // namespace cofab::python
