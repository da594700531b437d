#pragma once

#include <cofab/detail/deadline.hpp>

namespace cofab {

/// A completion token that puts a time limit on an operation, counted from its start:
///
///     cofab::message reply = co_await peer.async_receive(cofab::within(2s));
///
/// At the limit the operation gets terminal cancellation, and if that ends it, the result is errc::timed_out. An
/// operation that finishes anyway keeps its result. Any Asio operation that can be cancelled takes it, on an io_context
/// that has a runtime. To cancel it by a slot of your own as well, bind that to `token`.
template <class Rep, class Period, class Token = detail::default_token>
detail::within_token<std::decay_t<Token>> within(std::chrono::duration<Rep, Period> limit, Token&& token = {}) {
  return {detail::clamped(limit), std::forward<Token>(token)};
}

/// As above, with a deadline. One on another clock than the steady one counts as the time that is left now.
template <class Clock, class Unit, class Token = detail::default_token>
detail::within_token<std::decay_t<Token>> within(std::chrono::time_point<Clock, Unit> deadline, Token&& token = {}) {
  if constexpr (std::same_as<Clock, std::chrono::steady_clock>) {
    return {detail::time_point(detail::clamped(deadline.time_since_epoch())), std::forward<Token>(token)};
  } else {
    using wide = std::chrono::duration<long double>;  // The difference may not fit either clock's own type.
    const wide left = wide(deadline.time_since_epoch()) - wide(Clock::now().time_since_epoch());
    return {detail::clamped(left), std::forward<Token>(token)};
  }
}

/// As above, and no limit if it is empty. It passes on an `rpc::call::deadline()`.
template <class Clock, class Unit, class Token = detail::default_token>
detail::within_token<std::decay_t<Token>> within(std::optional<std::chrono::time_point<Clock, Unit>> deadline,
                                                 Token&& token = {}) {
  return deadline ? within(*deadline, std::forward<Token>(token))
                  : within(detail::time_point::max(), std::forward<Token>(token));
}

}  // namespace cofab
