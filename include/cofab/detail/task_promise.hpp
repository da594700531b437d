// The promise behind `task`, and what `spawn` keeps for a chain of them.
#pragma once

#include <cofab/detail/awaiter.hpp>

namespace cofab {

template <class T>
class task;

namespace detail {

class hosted_chain;

/// Shared by a spawned task and those that it awaits.
class task_chain {
 public:
  task_chain(asio::any_io_executor on, asio::cancellation_slot slot)
      : executor(std::move(on)), cancellation(slot, &passed_on) {}
  task_chain(const task_chain&) = delete;
  task_chain& operator=(const task_chain&) = delete;
  virtual ~task_chain() = default;

  /// The first task has returned. Destroys the chain.
  virtual void finish() noexcept = 0;

  /// If set, an operation that lives in a task's frame calls this in place of resuming it.
  void (*detour)(task_chain&, std::coroutine_handle<>) = nullptr;
  asio::any_io_executor executor;
  asio::cancellation_state cancellation;

 private:
  static asio::cancellation_type passed_on(asio::cancellation_type type) noexcept {
    const bool abandons = type == static_cast<asio::cancellation_type>(detail::cancellation::abandon);
    return abandons ? type : type & asio::cancellation_type::terminal;
  }
};

class promise_base : public cached {
 public:
  struct final_awaiter : std::suspend_always {
    template <class Promise>
    void await_suspend(std::coroutine_handle<Promise> done) const noexcept {
      promise_base& self = done.promise();
      if (!self.caller) return self.chain->finish();
      if (self.second_to_arrive()) self.caller.resume();
    }
  };

  [[nodiscard]] std::suspend_always initial_suspend() const noexcept { return {}; }
  [[nodiscard]] final_awaiter final_suspend() const noexcept { return {}; }
  void unhandled_exception() noexcept { failure = std::current_exception(); }

  [[nodiscard]] const asio::any_io_executor& get_executor() const noexcept { return chain->executor; }
  [[nodiscard]] asio::cancellation_slot get_cancellation_slot() const noexcept { return chain->cancellation.slot(); }
  [[nodiscard]] bool cofab_cancelled() const noexcept {
    return chain->cancellation.cancelled() != asio::cancellation_type::none;
  }
  void cofab_abandoned() const noexcept { std::unique_ptr<task_chain>(chain).reset(); }

  void resume(std::coroutine_handle<> own) const { chain->detour ? chain->detour(*chain, own) : own.resume(); }

  /// Of the caller's suspension and this task's end, the later goes on with the caller. Handing over by symmetric
  /// transfer would grow the stack wherever the compiler makes no tail call.
  bool second_to_arrive() noexcept { return arrived_.exchange(true, std::memory_order_acq_rel); }

  task_chain* chain = nullptr;
  std::coroutine_handle<> caller;
  std::exception_ptr failure;

 private:
  std::atomic<bool> arrived_ = false;
};

template <class T>
struct task_promise : promise_base {
  using signature = void(std::exception_ptr, T);

  task<T> get_return_object() noexcept { return task<T>(*this); }
  template <class Value = T>
  void return_value(Value&& result) {
    value.emplace(std::forward<Value>(result));
  }

  T result() {
    if (failure) std::rethrow_exception(failure);
    return std::move(*value);
  }
  std::tuple<std::exception_ptr, T> arguments() { return {failure, failure ? T() : std::move(*value)}; }

  std::optional<T> value;
};

template <>
struct task_promise<void> : promise_base {
  using signature = void(std::exception_ptr);

  task<void> get_return_object() noexcept;
  void return_void() const noexcept {}

  void result() const {
    if (failure) std::rethrow_exception(failure);
  }
  std::tuple<std::exception_ptr> arguments() noexcept { return {failure}; }
};

/// Owns itself while its task runs.
template <class T, class Handler>
class spawned_task final : public task_chain {
 public:
  spawned_task(const asio::any_io_executor& on, task<T> body, Handler handler)
      : task_chain(on, asio::get_associated_cancellation_slot(handler)),
        handler_(std::move(handler)),
        work_(asio::prefer(on, asio::execution::outstanding_work.tracked)),
        home_(asio::prefer(asio::get_associated_executor(handler_, on), asio::execution::outstanding_work.tracked)),
        body_(std::move(body)) {
    body_.promise().chain = this;
  }

  void run() { body_.coroutine_.resume(); }

 private:
  // Posted, so that an exception from the handler leaves through `run` as any other handler's does.
  void finish() noexcept override {
    asio::post(executor, [self = std::unique_ptr<spawned_task>(this)]() mutable {
      auto arguments = self->body_.promise().arguments();
      bound_handler<Handler, decltype(arguments)> call{std::move(self->handler_), std::move(arguments)};
      const auto home = std::move(self->home_);
      self.reset();
      asio::dispatch(home, std::move(call));
    });
  }

  Handler handler_;
  asio::any_io_executor work_;
  tracked_executor<asio::associated_executor_t<Handler, asio::any_io_executor>> home_;
  task<T> body_;
};

struct spawn_initiation {
  using executor_type = asio::any_io_executor;
  [[nodiscard]] executor_type get_executor() const noexcept { return executor; }

  template <class Handler, class T>
  void operator()(Handler&& handler, task<T> body) const {
    auto made = std::make_unique<spawned_task<T, std::decay_t<Handler>>>(executor, std::move(body),
                                                                         std::forward<Handler>(handler));
    asio::post(executor, [made = std::move(made)]() mutable { made.release()->run(); });
  }

  executor_type executor;
};

}  // namespace detail
}  // namespace cofab
