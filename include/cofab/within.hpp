#pragma once

#include <cofab/detail/deadline.hpp>

namespace cofab {

/// A completion token that puts a time limit on an operation, counted from its start:
///
///     cofab::message reply = co_await peer.async_receive(cofab::within(2s));
///
/// At the limit the operation gets terminal cancellation, and if that ends it, the result is errc::timed_out. An
/// operation that finishes anyway keeps its result. Any Asio operation that can be cancelled takes it, on an io_context
/// that has a runtime.
template <class Rep, class Period, class Token = detail::default_token>
detail::within_token<std::decay_t<Token>> within(std::chrono::duration<Rep, Period> limit, Token&& token = {}) {
  return {detail::clamped(limit), std::forward<Token>(token)};
}

/// As above, with a deadline.
template <class Token = detail::default_token>
detail::within_token<std::decay_t<Token>> within(std::chrono::steady_clock::time_point deadline, Token&& token = {}) {
  return {deadline, std::forward<Token>(token)};
}

}  // namespace cofab
