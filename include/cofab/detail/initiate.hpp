// Starts an operation by the cheapest way that its token allows.
#pragma once

#include <cofab/detail/handle.hpp>
#include <cofab/detail/handler_operation.hpp>

namespace cofab::detail {

/// Turns a handler's arguments into what `co_await` gives or throws.
inline void value_of() noexcept {}

template <class First, class... Rest>
auto value_of(First&& first, Rest&&... rest) {
  constexpr bool is_code = std::same_as<First, std::error_code> || std::same_as<First, asio_code>;
  if constexpr (is_code) {
    if (first) throw_code(first);
  } else if constexpr (std::same_as<First, std::exception_ptr>) {
    if (first) std::rethrow_exception(first);
  }
  const auto pack = []<class... Values>(Values&&... values) {
    if constexpr (sizeof...(Values) == 1) return (std::forward<Values>(values), ...);
    if constexpr (sizeof...(Values) > 1) return std::tuple<Values...>(std::forward<Values>(values)...);
  };
  if constexpr (is_code || std::same_as<First, std::exception_ptr>) {
    return pack(std::forward<Rest>(rest)...);
  } else {
    return pack(std::forward<First>(first), std::forward<Rest>(rest)...);
  }
}

template <class... Results>
auto unpack(std::tuple<Results...>&& results) {
  return std::apply([](Results&&... each) { return value_of(std::move(each)...); }, std::move(results));
}

/// Specialised for a token that has a shorter way to a `State`, with a `make(owner, args...)`.
template <class Token, class State>
struct in_place {};

template <class Token>
struct within_token {
  within_token(time_limit when, Token inner) : limit(when), token(std::move(inner)) {}

  time_limit limit;
  Token token;
};

template <class State>
using awaitable_of =
    typename asio::async_result<default_token,
                                typename handler_signature<typename State::signature>::type>::return_type;

/// The library has its operations compiled for the default token, alone and under `within`, which spares every program
/// that work.
template <class State, class... Args>
struct compiled {
  static awaitable_of<State> start(loop& owner, Args... args);
  static awaitable_of<State> start_within(loop& owner, time_limit limit, Args... args);
};

/// A `State` whose results have a program's types cannot be compiled ahead. It names an `untyped` base that can, and
/// has a static `results_of` that base.
struct result_sink {
  void (*store)(operation& finished, void* into);
  void* into;
};

template <class Untyped>
struct with_sink : Untyped {
  using signature = void();

  template <class... Args>
  explicit with_sink(result_sink to, Args... args) noexcept : Untyped(std::move(args)...), sink(to) {}
  std::tuple<> take() {
    sink.store(*this, sink.into);
    return {};
  }

  result_sink sink;
};

template <class State, class... Args>
awaitable_of<State> typed_within(loop& owner, time_limit limit, Args... args) {
  using untyped = typename State::untyped;
  using results = std::optional<decltype(State::results_of(std::declval<untyped&>()))>;
  results taken;
  const result_sink sink{[](operation& finished, void* into) {
                           static_cast<results*>(into)->emplace(State::results_of(static_cast<untyped&>(finished)));
                         },
                         &taken};
  auto running =
      compiled<with_sink<untyped>, result_sink, Args...>::start_within(owner, limit, sink, std::move(args)...);
  co_await std::move(running);
  co_return unpack(std::move(*taken));  // NOLINT(bugprone-unchecked-optional-access): it has been stored
}

template <class State, class Token, class... Args>
auto initiate(loop& owner, Token& token, Args&&... args) {
  using given = std::decay_t<Token>;
  using ready = compiled<State, std::decay_t<Args>...>;
  constexpr bool is_typed = requires { typename State::untyped; };
  if constexpr (requires { typename given::period; }) {
    static_assert(sizeof(given) == 0, "a time is not a completion token: write cofab::within(2s)");
    return awaitable_of<State>();
  } else if constexpr (std::same_as<given, default_token> && !is_typed) {
    return ready::start(owner, std::forward<Args>(args)...);
  } else if constexpr (std::same_as<given, within_token<default_token>> && is_typed) {
    return typed_within<State, std::decay_t<Args>...>(owner, token.limit, std::forward<Args>(args)...);
  } else if constexpr (std::same_as<given, within_token<default_token>>) {
    return ready::start_within(owner, token.limit, std::forward<Args>(args)...);
  } else if constexpr (requires { in_place<given, State>::make(owner, std::forward<Args>(args)...); }) {
    return in_place<given, State>::make(owner, std::forward<Args>(args)...);
  } else {
    return initiate_with<State, Token>(owner, token, std::forward<Args>(args)...);
  }
}

}  // namespace cofab::detail
