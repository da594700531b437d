#pragma once

#include <cofab/detail/offload_operation.hpp>

namespace cofab {

/// Runs a function that blocks on `pool`, such as an asio::thread_pool's executor, and resumes on the caller's loop:
///
///     std::string text = co_await cofab::offload(pool, [&] { return read_file(path); });
///
/// Completes with `(std::exception_ptr, Result)`, or without the result if that is void: what the function threw or
/// returned, or errc::closed if the pool dropped it. After an exception the result is `Result()`.
///
/// Until the function starts, cancelling ends the operation at once, and it never starts past the limit of `within`.
/// Once it has started it is waited for, so it may use the caller's variables. If it takes a `std::stop_token`,
/// terminal cancellation asks it to stop. The function is destroyed on the loop. If the io_context goes while it runs,
/// neither it nor its caller is ever resumed or destroyed.
template <class Function, class Token = detail::default_token>
auto offload(asio::any_io_executor pool, Function&& function, Token&& token = {}) {
  using kept = std::decay_t<Function>;
  const auto begin = [&] {
    return asio::async_initiate<Token, typename detail::offloaded<kept>::signature>(
        detail::offload_initiation(), token, std::move(pool), kept(std::forward<Function>(function)));
  };
  detail::refuse_temporary_lambda<Function, decltype(begin())>();
  return begin();
}

/// As above, on the pool's executor.
template <std::derived_from<asio::execution_context> Pool, class Function, class Token = detail::default_token>
auto offload(Pool& pool, Function&& function, Token&& token = {}) {
  return offload(asio::any_io_executor(pool.get_executor()), std::forward<Function>(function),
                 std::forward<Token>(token));
}

}  // namespace cofab
