// What `use_awaiter` makes of an operation.
#pragma once

#include <atomic>
#include <coroutine>

#include <cofab/detail/initiate.hpp>
#include <cofab/detail/session_operations.hpp>

namespace cofab::detail {

class promise_base;

// A coroutine's promise may have any of these members, and need have none.

template <class Promise>
concept has_executor =
    requires(std::coroutine_handle<Promise> of) { asio::any_io_executor(of.promise().get_executor()); };

template <class Promise>
[[gnu::always_inline]] inline void throw_if_cancelled(std::coroutine_handle<Promise> waiting) {
  if constexpr (requires { bool(waiting.promise().cofab_cancelled()); }) {
    if (waiting.promise().cofab_cancelled()) throw_code(cancelled());
  }
}

template <class Promise>
asio::cancellation_slot slot_of(std::coroutine_handle<Promise> waiting) {
  if constexpr (requires { waiting.promise().get_cancellation_slot(); })
    return waiting.promise().get_cancellation_slot();
  return {};
}

/// The io_context is going, or what spawned the coroutine has gone, so it will never be resumed.
template <class Promise>
void abandon_coroutine(std::coroutine_handle<> waiting) {
  const auto typed = std::coroutine_handle<Promise>::from_address(waiting.address());
  if constexpr (requires { typed.promise().cofab_abandoned(); }) typed.promise().cofab_abandoned();
}

template <class Promise>
[[gnu::always_inline]] inline void resume_coroutine(std::coroutine_handle<> waiting) {
  if constexpr (std::derived_from<Promise, promise_base>) {
    std::coroutine_handle<Promise>::from_address(waiting.address()).promise().resume(waiting);
  } else {
    waiting.resume();
  }
}

/// An operation that lives in the awaiting coroutine's frame, and resumes it straight from the loop. Its first argument
/// is a handle, and a final cancellation ends it at once.
template <class State, class... Args>
class [[nodiscard]] frame_awaiter {
 public:
  template <class... Given>
  explicit frame_awaiter(std::in_place_t /*tag*/, Given&&... args) : args_(std::forward<Given>(args)...) {}
  /// Only before it is awaited.
  frame_awaiter(frame_awaiter&& other) noexcept : args_(std::move(other.args_)) {}
  frame_awaiter& operator=(frame_awaiter&&) = delete;
  [[gnu::always_inline]] ~frame_awaiter() {
    if (op_) [[unlikely]] {
      abandon();  // The coroutine is being destroyed while it waits.
    }
  }

  [[nodiscard]] bool await_ready() const noexcept { return false; }

  template <class Promise>
  [[gnu::always_inline]] bool await_suspend(std::coroutine_handle<Promise> waiting) {
    throw_if_cancelled(waiting);
    if constexpr (sends) {
      if (std::apply(send_now, args_)) return false;
    } else if constexpr (receives) {
      if (receive_now(std::get<0>(args_), std::get<1>(args_), ready_)) return false;
    }
    start(waiting);
    return true;
  }

  auto await_resume() {
    if constexpr (sends) {
      if (op_) finish();
    } else if constexpr (receives) {
      return op_ ? finish() : std::move(ready_);
    } else {
      return finish();
    }
  }

 private:
  static constexpr bool sends = std::same_as<State, send_operation>;
  static constexpr bool receives = std::same_as<State, receive_operation>;

  struct in_frame : State {
    using State::State;
    std::coroutine_handle<> waiting;
  };

  template <class Promise>
  [[gnu::noinline]] void start(std::coroutine_handle<Promise> waiting) {
    executor_of(std::get<0>(args_).template as<counted>().owner());  // Throws if the io_context is gone.
    in_frame& op = std::apply([this](Args&... each) -> auto& { return op_.emplace(std::move(each)...); }, args_);
    op.waiting = waiting;
    op.finish = [](operation& base, bool invoke) {
      const bool wanted = leave_slot(base);
      const std::coroutine_handle<> coroutine = static_cast<in_frame&>(base).waiting;
      invoke&& wanted ? resume_coroutine<Promise>(coroutine) : abandon_coroutine<Promise>(coroutine);
    };
    op.start();
    if (asio::cancellation_slot slot = slot_of(waiting); slot.is_connected() && op.cancel) slot.emplace<canceller>(op);
  }

  // The operation goes now, so that a named awaiter does not keep its session open.
  [[gnu::always_inline]] auto finish() {
    auto results = op_->take();
    op_.reset();
    return unpack(std::move(results));
  }

  [[gnu::cold]] void abandon() noexcept {
    if (op_->in_slot) op_->in_slot->detach();
    if (op_->cancel) op_->cancel(*op_, cancellation::abandon);
    if constexpr (requires { op_->conclude(); }) op_->conclude();
  }

  std::tuple<Args...> args_;
  std::optional<in_frame> op_;
  [[no_unique_address]] std::conditional_t<receives, message, std::tuple<>> ready_;
};

/// Between an awaiter and its handler, either of which may go first.
template <class... Results>
struct await_state {
  asio::cancellation_signal signal;
  asio::cancellation_slot awaited_in;  // The coroutine's own.
  std::optional<std::tuple<Results...>> results;
  std::coroutine_handle<> waiting;
  std::atomic<void (*)(std::coroutine_handle<>)> abandon = nullptr;  // Set once the operation has started.
};

template <class... Results>
class await_handler {
 public:
  using cancellation_slot_type = asio::cancellation_slot;

  explicit await_handler(std::shared_ptr<await_state<Results...>> state) noexcept : state_(std::move(state)) {}
  await_handler(await_handler&&) noexcept = default;
  await_handler& operator=(await_handler&&) = delete;
  ~await_handler() {
    if (!state_) return;
    state_->signal.slot().clear();
    if (const auto abandon = state_->abandon.load(); abandon && state_->waiting)
      abandon(std::exchange(state_->waiting, nullptr));
  }

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return state_->signal.slot(); }
  [[nodiscard]] cancellation_slot_type cofab_awaited_in() const noexcept { return state_->awaited_in; }

  void operator()(Results... results) {
    const auto state = std::move(state_);
    state->signal.slot().clear();
    state->results.emplace(std::move(results)...);
    if (state->waiting) std::exchange(state->waiting, nullptr).resume();
  }

 private:
  std::shared_ptr<await_state<Results...>> state_;
};

template <class... Results>
struct homing_await_handler : await_handler<Results...> {
  using executor_type = asio::any_io_executor;
  [[nodiscard]] executor_type get_executor() const noexcept { return executor; }

  executor_type executor;
};

/// Any other operation, and any under another token. `Start` is called with the handler.
template <class Start, class... Results>
class [[nodiscard]] operation_awaiter {
 public:
  explicit operation_awaiter(Start start) : start_(std::move(start)) {}
  operation_awaiter(operation_awaiter&&) noexcept(std::is_nothrow_move_constructible_v<Start>) = default;
  operation_awaiter& operator=(operation_awaiter&&) = delete;
  ~operation_awaiter() {
    if (state_ && std::exchange(state_->waiting, nullptr))
      state_->signal.emit(static_cast<asio::cancellation_type>(cancellation::abandon));
  }

  [[nodiscard]] bool await_ready() const noexcept { return false; }

  // Once the operation has started, it may resume the coroutine on another thread, and so destroy this.
  template <class Promise>
  void await_suspend(std::coroutine_handle<Promise> waiting) {
    throw_if_cancelled(waiting);
    asio::cancellation_slot slot = slot_of(waiting);
    const auto state = state_ = std::allocate_shared<await_state<Results...>>(cached_allocator<std::byte>());
    if (slot.is_connected()) slot.assign([state](asio::cancellation_type type) { state->signal.emit(type); });
    state->waiting = waiting;
    state->awaited_in = slot;
    Start start = std::move(start_);
    if constexpr (has_executor<Promise>) {
      start(homing_await_handler<Results...>{await_handler<Results...>(state), waiting.promise().get_executor()});
    } else {
      start(await_handler<Results...>(state));
    }
    state->abandon = &abandon_coroutine<Promise>;
  }

  auto await_resume() { return unpack(std::move(*state_->results)); }

 private:
  Start start_;
  std::shared_ptr<await_state<Results...>> state_;
};

}  // namespace cofab::detail
