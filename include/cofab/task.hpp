// The fast path: awaiting without Asio's coroutine machinery. <cofab/cofab.hpp> does not include this.
#pragma once

#include <cofab/detail/handle.hpp>
#include <cofab/detail/task_promise.hpp>

namespace cofab {

/// The completion token for a `cofab::task`, or your own coroutine type. It does not work in an `asio::awaitable`.
/// The operation starts when it is awaited, and a failure is thrown as Asio's `system_error`.
///
/// A session's operation, or a call, lives in the coroutine's frame and resumes it directly on the runtime's thread.
/// Destroying a coroutine that waits cancels its operation with no grace.
///
/// The coroutine's promise may have `get_cancellation_slot()`; `cofab_cancelled()`, after which an await throws
/// asio::error::operation_aborted without starting; `get_executor()`, on which other operations resume it; and
/// `cofab_abandoned()`, which is called in place of resuming it when the io_context is destroyed.
struct use_awaiter_t {};
/// The token itself. cofab::use_awaiter_t has the rules.
inline constexpr use_awaiter_t use_awaiter;

/// A coroutine that starts when another task awaits it, or when it is given to `spawn`. Like a function call, each
/// level of nesting takes some of the thread's stack as it starts.
template <class T = void>
class [[nodiscard]] task {
 public:
  /// For the compiler.
  using promise_type = detail::task_promise<T>;

  task() = default;
  task(task&& other) noexcept : coroutine_(std::exchange(other.coroutine_, nullptr)) {}
  task& operator=(task other) noexcept {
    std::swap(coroutine_, other.coroutine_);
    return *this;
  }
  ~task() {
    if (coroutine_) coroutine_.destroy();
  }

  explicit operator bool() const noexcept { return static_cast<bool>(coroutine_); }

  /// A task runs once, so awaiting takes it. Throws errc::null_handle for a null one.
  auto operator co_await() && {
    if (!coroutine_) detail::throw_null_handle("task");
    return awaiter(std::move(*this));
  }

 private:
  friend promise_type;
  template <class, class>
  friend class detail::spawned_task;
  friend class detail::hosted_chain;

  class awaiter;

  explicit task(promise_type& of) noexcept : coroutine_(std::coroutine_handle<promise_type>::from_promise(of)) {}
  [[nodiscard]] promise_type& promise() const noexcept { return coroutine_.promise(); }

  std::coroutine_handle<promise_type> coroutine_;
};

template <class T>
class task<T>::awaiter {
 public:
  explicit awaiter(task callee) noexcept : callee_(std::move(callee)) {}

  [[nodiscard]] bool await_ready() const noexcept { return false; }

  template <class Promise>
  bool await_suspend(std::coroutine_handle<Promise> caller) {
    static_assert(std::derived_from<Promise, detail::promise_base>,
                  "only a cofab::task can await another: from any other coroutine, await cofab::spawn");
    promise_type& callee = callee_.promise();
    callee.chain = caller.promise().chain;
    callee.caller = caller;
    callee_.coroutine_.resume();
    return !callee.second_to_arrive();
  }

  T await_resume() { return callee_.promise().result(); }

 private:
  task callee_;
};

inline task<void> detail::task_promise<void>::get_return_object() noexcept { return task<void>(*this); }

/// A chain that its owner starts on the spot, and may use again.
class detail::hosted_chain : public task_chain {
 public:
  using task_chain::task_chain;

  friend void start_in(hosted_chain& chain, task<> first) { chain.start(std::move(first)); }

 protected:
  /// Destroys the task that has returned, and throws what it did.
  void take_result() { std::exchange(first_, {}).promise().result(); }
  void destroy_task() noexcept { first_ = {}; }

 private:
  void start(task<> first) {
    first_ = std::move(first);
    first_.promise().chain = this;
    first_.coroutine_.resume();
  }

  task<> first_;
};

/// Runs a task on an executor, as `asio::co_spawn` runs an awaitable. Throws errc::null_handle for a null one.
///
/// Completes with `(std::exception_ptr, T)`, or without the `T` if that is void; after an exception it is `T()`.
/// Terminal cancellation, emitted on the executor's thread, goes to what the task is awaiting; its later awaits throw
/// before they start.
template <class T, class Token = detail::default_token>
auto spawn(asio::any_io_executor executor, task<T> body, Token&& token = {}) {
  if (!body) detail::throw_null_handle("task");
  return asio::async_initiate<Token, typename task<T>::promise_type::signature>(
      detail::spawn_initiation{std::move(executor)}, token, std::move(body));
}

/// As above, on the context's executor.
template <class T, class Token = detail::default_token>
auto spawn(asio::io_context& io, task<T> body, Token&& token = {}) {
  return spawn(asio::any_io_executor(io.get_executor()), std::move(body), std::forward<Token>(token));
}

template <std::derived_from<detail::fits_in_frame> State>
struct detail::in_place<use_awaiter_t, State> {
  template <class... Args>
  static auto make(loop& /*owner*/, Args&&... args) {
    return frame_awaiter<State, std::decay_t<Args>...>(std::in_place, std::forward<Args>(args)...);
  }
};

}  // namespace cofab

template <class... Results>
struct COFAB_ASIO_NAMESPACE::async_result<cofab::use_awaiter_t, void(Results...)> {
  template <class Initiation, class... Args>
  static auto initiate(Initiation initiation, cofab::use_awaiter_t /*token*/, Args... args) {
    auto start = [initiation = std::move(initiation), ... args = std::move(args)](auto handler) mutable {
      std::move(initiation)(std::move(handler), std::move(args)...);
    };
    return cofab::detail::operation_awaiter<decltype(start), std::decay_t<Results>...>(std::move(start));
  }
};
