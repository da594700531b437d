// Joins a completion token to a compiled operation. This is the only code that depends on the handler's type.
#pragma once

#include <cofab/detail/asio.hpp>

#include <concepts>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <variant>

#include <cofab/detail/asio_errors.hpp>
#include <cofab/detail/block_cache.hpp>
#include <cofab/detail/loop_service.hpp>
#include <cofab/detail/operation.hpp>
#include <cofab/detail/timer.hpp>

namespace cofab::detail {

using default_token = asio::use_awaitable_t<>;
using time_limit = std::variant<duration, time_point>;

/// An operation's signature and results as a handler sees them, with the error code of the Asio in use.
template <class Signature>
struct handler_signature {
  using type = Signature;
};
template <class... Values>
struct handler_signature<void(std::error_code, Values...)> {
  using type = void(asio_code, Values...);
};

template <class Results>
Results&& for_handler(Results& results) noexcept {
  return std::move(results);
}
template <class Results>
Results&& for_handler(std::optional<Results>& results) noexcept {
  return std::move(*results);
}
#if COFAB_BOOST_ASIO
template <class... Values>
std::tuple<asio_code, Values...> for_handler(std::tuple<std::error_code, Values...>& results) {
  const auto convert = [](std::error_code code, Values&... values) {
    return std::tuple<asio_code, Values...>(for_asio(code), std::move(values)...);
  };
  return std::apply(convert, results);
}
#endif

/// When `within` will cancel a handler's operation. As an Asio associator, it sees through other tokens' wrappers.
template <class Handler, class Default = time_point>
struct associated_deadline {
  using type = time_point;

  static time_point get(const Handler& handler, const Default& none = time_point::max()) noexcept {
    using wrapper = asio::associator<detail::associated_deadline, Handler, Default>;
    if constexpr (requires { handler.cofab_deadline(); }) {
      return handler.cofab_deadline();
    } else if constexpr (requires { wrapper::get(handler, none); }) {
      return wrapper::get(handler, none);
    } else {
      return none;
    }
  }
};

/// The slot of the coroutine that awaits an operation, from behind any tokens. It tells which coroutine that is.
template <class Handler, class Default = asio::cancellation_slot>
struct associated_await {
  using type = asio::cancellation_slot;

  static type get(const Handler& handler, const Default& none = {}) noexcept {
    using wrapper = asio::associator<detail::associated_await, Handler, Default>;
    if constexpr (requires { handler.cofab_awaited_in(); }) {
      return handler.cofab_awaited_in();
    } else if constexpr (requires { wrapper::get(handler, none); }) {
      return wrapper::get(handler, none);
    } else if constexpr (std::same_as<asio::associated_cancellation_slot_t<Handler>, asio::cancellation_slot>) {
      return asio::get_associated_cancellation_slot(handler);
    } else {
      return none;
    }
  }
};

template <class Handler>
asio::cancellation_slot outermost_slot(const Handler& handler) noexcept {
  return associated_await<Handler>::get(handler);
}

/// A handler with its arguments, on its way to the handler's own executor.
template <class Handler, class Arguments>
struct bound_handler {
  using allocator_type = asio::associated_allocator_t<Handler>;

  Handler handler;
  Arguments arguments;

  [[nodiscard]] allocator_type get_allocator() const noexcept { return asio::get_associated_allocator(handler); }
  void operator()() { std::apply(std::move(handler), std::move(arguments)); }
};

template <class Executor>
using tracked_executor =
    std::decay_t<decltype(asio::prefer(std::declval<Executor>(), asio::execution::outstanding_work.tracked))>;

/// `State` is an operation with a `start()`; this adds the handler to it, in one allocation.
template <class State, class Handler>
class handler_operation final : public State {
  // No user's handler has this executor, so meeting it means that the handler names none.
  using no_executor = asio::io_context::basic_executor_type<cached_allocator<void>, 0>;
  static constexpr bool names_executor = !std::same_as<asio::associated_executor_t<Handler, no_executor>, no_executor>;

  using executor = asio::associated_executor_t<Handler, asio::any_io_executor>;
  using allocator = typename std::allocator_traits<
      asio::associated_allocator_t<Handler, cached_allocator<void>>>::template rebind_alloc<handler_operation>;
  using traits = std::allocator_traits<allocator>;

 public:
  template <class Given, class... Args>
  static State& create(loop& owner, Given&& handler, Args&&... args) {
    const asio::any_io_executor& home = executor_of(owner);
    allocator source(asio::get_associated_allocator(handler, cached_allocator<void>{}));
    auto give_back = [&source](handler_operation* memory) { traits::deallocate(source, memory, 1); };
    std::unique_ptr<handler_operation, decltype(give_back)> memory(traits::allocate(source, 1), give_back);
    ::new (static_cast<void*>(memory.get()))
        handler_operation(home, std::forward<Given>(handler), std::forward<Args>(args)...);
    if constexpr (requires { memory->due; }) memory->due = associated_deadline<Handler>::get(memory->handler_);
    if constexpr (requires { memory->awaited_in; }) memory->awaited_in = outermost_slot(memory->handler_);
    return *memory.release();
  }

  static void listen_for_cancellation(State& state) {
    auto slot = asio::get_associated_cancellation_slot(static_cast<handler_operation&>(state).handler_);
    if (slot.is_connected()) slot.template emplace<canceller>(state);
  }

 private:
  template <class Given, class... Args>
  handler_operation(const asio::any_io_executor& home, Given&& handler, Args&&... args)
      : State(std::forward<Args>(args)...), handler_(std::forward<Given>(handler)) {
    this->finish = &free_and_invoke;
    if constexpr (names_executor) {
      const executor own = asio::get_associated_executor(handler_, home);
      if constexpr (std::same_as<executor, asio::any_io_executor> ||
                    std::same_as<executor, asio::io_context::executor_type>) {
        if (home == own) return;
      }
      elsewhere_.emplace(asio::prefer(own, asio::execution::outstanding_work.tracked));
    }
  }

  static void free_and_invoke(operation& base, bool invoke) {
    auto& self = static_cast<handler_operation&>(base);
    const bool wanted = leave_slot(self);
    Handler handler(std::move(self.handler_));
    auto elsewhere = std::move(self.elsewhere_);
    auto arguments = self.take();
    allocator source(asio::get_associated_allocator(handler, cached_allocator<void>{}));
    self.~handler_operation();
    traits::deallocate(source, &self, 1);
    if (!invoke || !wanted) return;
    if constexpr (names_executor) {
      if (elsewhere) {
        using bound = bound_handler<Handler, std::decay_t<decltype(for_handler(arguments))>>;
        asio::dispatch(*elsewhere, bound{std::move(handler), for_handler(arguments)});
        return;
      }
    }
    std::apply(std::move(handler), for_handler(arguments));
  }

  Handler handler_;
  // Set only for a handler that runs somewhere other than on the loop.
  std::optional<std::conditional_t<names_executor, tracked_executor<executor>, bool>> elsewhere_;
};

/// `State::start` either completes the operation or sets its `cancel`, and reports failure through the result.
template <class State>
struct initiation {
  using executor_type = asio::any_io_executor;

  loop* owner;  // The arguments keep it alive.

  [[nodiscard]] executor_type get_executor() const { return executor_of(*owner); }

  template <class Handler, class... Args>
  void operator()(Handler&& handler, Args&&... args) const {
    using wrapped = handler_operation<State, std::decay_t<Handler>>;
    State& state = wrapped::create(*owner, std::forward<Handler>(handler), std::forward<Args>(args)...);
    state.start();
    if (state.cancel) wrapped::listen_for_cancellation(state);
  }
};

template <class State, class Token, class... Args>
auto initiate_with(loop& owner, Token& token, Args&&... args) {
  // An initiation that throws under co_await terminates the process on Asio 1.22, so this throws first.
  require_usable(owner);
  return asio::async_initiate<Token, typename handler_signature<typename State::signature>::type>(
      initiation<State>{&owner}, token, std::forward<Args>(args)...);
}

}  // namespace cofab::detail
