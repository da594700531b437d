// How `within` wraps a handler.
#pragma once

#include <exception>

#include <cofab/detail/initiate.hpp>
#include <cofab/detail/timer.hpp>

namespace cofab::detail {

/// Cancels the operation beneath it when its time comes, and passes on the handler's own cancellation.
class deadline : public operation, public timer {
 public:
  deadline(loop& on, const time_limit& limit);

  void on_expiry() override;
  /// Turns a cancellation that this deadline caused into errc::timed_out.
  void translate(asio_code& outcome) const noexcept;
  void translate(std::exception_ptr& outcome) const;
  template <class First, class... Rest>
  void translate(std::tuple<First, Rest...>& outcome) const {
    translate(std::get<0>(outcome));
  }
  template <class Other>
  void translate(Other& /*outcome*/) const noexcept {}

  asio::cancellation_signal signal;
  time_point due;  // Of a `within` further out.
  asio::cancellation_slot awaited_in;

 private:
  bool expired_ = false;
  bool cancelled_first_ = false;
};

template <class... Results>
struct deadline_with : deadline {
  using deadline::deadline;
  std::optional<std::tuple<Results...>> results;

  /// Empty only if the handler is being dropped.
  std::optional<std::tuple<Results...>> take() { return std::move(results); }
};

/// The handler that the operation sees. It runs on the loop, where the timer lives, and then calls the user's.
template <class... Results>
class deadline_handler {
 public:
  using cancellation_slot_type = asio::cancellation_slot;

  explicit deadline_handler(deadline_with<Results...>& state) noexcept : state_(&state) {}

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return state_->signal.slot(); }
  [[nodiscard]] loop& owner() const noexcept { return state_->owner(); }
  [[nodiscard]] time_point cofab_deadline() const noexcept { return std::min(state_->expiry(), state_->due); }
  [[nodiscard]] asio::cancellation_slot cofab_awaited_in() const noexcept { return state_->awaited_in; }

  void operator()(Results... results) {
    auto& stored = state_->results.emplace(std::move(results)...);
    if constexpr (sizeof...(Results) > 0) state_->translate(std::get<0>(stored));
    operation& finished = *state_.release();
    finished.finish(finished, true);
  }

 private:
  struct abandon {
    void operator()(operation* state) const noexcept { state->finish(*state, false); }
  };
  std::unique_ptr<deadline_with<Results...>, abandon> state_;
};

/// For operations other than a runtime's own, which may complete anywhere unless told where.
template <class... Results>
class homing_deadline_handler : public deadline_handler<Results...> {
 public:
  using executor_type = asio::any_io_executor;

  explicit homing_deadline_handler(deadline_with<Results...>& state)
      : deadline_handler<Results...>(state), executor_(executor_of(state.owner())) {}
  [[nodiscard]] executor_type get_executor() const noexcept { return executor_; }

 private:
  executor_type executor_;
};

template <class Initiation, class... Results>
struct deadline_initiation {
  static constexpr bool is_ours = requires(Initiation candidate) {
    { *candidate.owner } -> std::same_as<loop&>;
  };

  Initiation inner;
  time_limit limit;

  [[nodiscard]] auto get_executor() const
    requires requires(const Initiation& candidate) { candidate.get_executor(); }
  {
    return inner.get_executor();
  }

  template <class Handler, class... Args>
  void operator()(Handler&& handler, Args&&... args) {
    using wrapped = handler_operation<deadline_with<Results...>, std::decay_t<Handler>>;
    loop& owner = find_loop(handler);
    auto& state = wrapped::create(owner, std::forward<Handler>(handler), owner, limit);
    std::conditional_t<is_ours, deadline_handler<Results...>, homing_deadline_handler<Results...>> timed(state);
    wrapped::listen_for_cancellation(state);
    std::move(inner)(std::move(timed), std::forward<Args>(args)...);
  }

  template <class Handler>
  loop& find_loop(const Handler& handler) const {
    if constexpr (is_ours) {
      return *inner.owner;
    } else if constexpr (requires { inner.executor_for(handler); }) {
      return loop_of(asio::query(inner.executor_for(handler), asio::execution::context));
    } else if constexpr (requires { inner.get_executor(); }) {
      // An operation on a thread pool is timed by its caller's loop.
      asio::execution_context& own = asio::query(inner.get_executor(), asio::execution::context);
      if constexpr (requires { asio::query(asio::get_associated_executor(handler), asio::execution::context); }) {
        if (!has_loop(own))
          return loop_of(asio::query(asio::get_associated_executor(handler), asio::execution::context));
      }
      return loop_of(own);
    } else {
      return loop_of(asio::query(asio::get_associated_executor(handler), asio::execution::context));
    }
  }
};

}  // namespace cofab::detail

template <class Token, class... Results>
struct COFAB_ASIO_NAMESPACE::async_result<cofab::detail::within_token<Token>, void(Results...)> {
  template <class Initiation, class Within, class... Args>
  static auto initiate(Initiation&& initiation, Within&& within, Args&&... args) {
    using timed = cofab::detail::deadline_initiation<std::decay_t<Initiation>, std::decay_t<Results>...>;
    const cofab::detail::time_limit limit = within.limit;
    Token token(std::forward<Within>(within).token);
    return COFAB_ASIO_NAMESPACE::async_initiate<Token, void(Results...)>(
        timed{std::forward<Initiation>(initiation), limit}, token, std::forward<Args>(args)...);
  }
};
