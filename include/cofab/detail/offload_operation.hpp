// What `offload` carries. `start` is compiled in the runtime.
#pragma once

#include <functional>
#include <stop_token>

#include <cofab/detail/initiate.hpp>

namespace cofab::detail {

struct offload_operation : operation {
  offload_operation(loop& on, asio::any_io_executor elsewhere) noexcept : owner(on), pool(std::move(elsewhere)) {}
  void start() noexcept;
  /// What the function threw, or why it did not run.
  [[nodiscard]] std::exception_ptr exception() const;

  loop& owner;
  asio::any_io_executor pool;
  void (*run)(offload_operation&) = nullptr;
  time_point due = time_point::max();
  std::stop_source stop{std::nostopstate};
  std::exception_ptr thrown;
  class job;
  std::shared_ptr<job> shared;
};

template <class Function>
concept stoppable = std::invocable<Function&, std::stop_token>;

template <class Function>
auto call_offloaded(Function& function, const std::stop_source& stop) {
  if constexpr (stoppable<Function>) {
    return std::invoke(function, stop.get_token());
  } else {
    return std::invoke(function);
  }
}

template <class Result>
struct offload_result {
  using signature = void(std::exception_ptr, Result);
  using stored = Result;
};
template <>
struct offload_result<void> {
  using signature = void(std::exception_ptr);
  using stored = std::monostate;
};

template <class Function>
struct offloaded : offload_operation {
  using result_type = decltype(call_offloaded(std::declval<Function&>(), std::declval<std::stop_source>()));
  using signature = typename offload_result<result_type>::signature;

  offloaded(loop& on, asio::any_io_executor elsewhere, Function work)
      : offload_operation(on, std::move(elsewhere)), function(std::move(work)) {
    if constexpr (stoppable<Function>) stop = std::stop_source();
    run = [](offload_operation& base) {
      auto& self = static_cast<offloaded&>(base);
      if constexpr (std::is_void_v<result_type>) {
        call_offloaded(self.function, self.stop);
      } else {
        self.value = call_offloaded(self.function, self.stop);
      }
    };
  }

  auto take() {
    if constexpr (std::is_void_v<result_type>) {
      return std::tuple(exception());
    } else {
      return std::tuple<std::exception_ptr, result_type>(exception(), std::move(value));
    }
  }

  Function function;
  typename offload_result<result_type>::stored value{};
};

struct offload_initiation {
  template <class Handler, class Function>
  void operator()(Handler&& handler, asio::any_io_executor pool, Function function) const {
    using given = std::decay_t<Handler>;
    static_assert(!std::same_as<asio::associated_executor_t<given>, asio::associated_executor_t<void (*)()>>,
                  "offload resumes on its handler's executor: give a callback one with asio::bind_executor");
    loop& owner = loop_of(asio::query(asio::get_associated_executor(handler), asio::execution::context));
    require_thread(owner);
    initiation<offloaded<Function>>{&owner}(std::forward<Handler>(handler), owner, std::move(pool),
                                            std::move(function));
  }
};

/// Inside a co_await expression, g++ 12 destroys a lambda's captures twice. Only a lambda cannot be assigned.
template <class Given, class Returned>
constexpr void refuse_temporary_lambda() noexcept {
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 13
  static_assert(std::is_void_v<Returned> || std::is_move_assignable_v<Given> || std::is_trivially_destructible_v<Given>,
                "g++ 12 destroys a temporary lambda's captures twice inside co_await: capture by reference, or put the "
                "lambda in a variable and pass that, by std::ref if it cannot be copied");
#endif
}

}  // namespace cofab::detail
