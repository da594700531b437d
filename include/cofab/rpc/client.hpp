#pragma once

#include <cofab/detail/rpc_client.hpp>
#include <cofab/runtime.hpp>

namespace cofab::rpc {

/// Makes calls over one session: a shared, nullable handle that stays on its runtime's thread. Once the last handle and
/// call are gone, it closes the session.
class client {
 public:
  using executor_type = asio::io_context::executor_type;

  client() = default;
  /// Takes over lanes 0 and 2 of `server`, a session of `on`.
  client(const runtime& on, const session& server);

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(owner()); }

  /// Calls the server's handler for `method`. The name and the argument are copied before this returns. `Result` may be
  /// void, which ignores what the handler returned.
  ///
  /// Completes with `(std::exception_ptr, Result)`; a failure is a cofab::error with the server's text. Terminal and
  /// partial cancellation end it at once and cancel the handler, which may have run already.
  template <class Result = payload, class Argument, class Token = detail::default_token>
    requires(!std::same_as<std::remove_cvref_t<Token>, loan>)
  auto async_call(std::string_view method, const Argument& argument, Token&& token = {}) const {
    return async_call<Result>(method, argument, loan(), std::forward<Token>(token));
  }

  /// As above, and lends memory to the handler. Once the call has completed, for any reason, the server no longer
  /// touches that memory.
  ///
  /// Cancellation therefore waits for the server's word. Terminal cancellation waits for `cancel_grace`, and then
  /// takes the memory back by itself.
  template <class Result = payload, class Argument, class Token = detail::default_token>
  auto async_call(std::string_view method, const Argument& argument, loan lent, Token&& token = {}) const {
    output request = detail::begin_call(method, lent);
    codec<Argument>::encode(argument, request);
    return detail::initiate<detail::typed_call<Result>, Token>(owner(), token, core_, std::move(request),
                                                               std::move(lent));
  }

  /// Ends pending calls with errc::closed. Completes and cancels as `session::async_close` does.
  template <class Token = detail::default_token>
  auto async_close(Token&& token = {}) const {
    return peer().async_close(std::forward<Token>(token));
  }

  /// The session, for its state, its statistics and its free lane.
  [[nodiscard]] session peer() const;

 private:
  [[nodiscard]] detail::loop& owner() const { return core_.checked("rpc::client").owner(); }

  detail::handle core_;
};

}  // namespace cofab::rpc
