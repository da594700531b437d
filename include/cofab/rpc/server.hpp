#pragma once

#include <cofab/detail/rpc_server.hpp>
#include <cofab/runtime.hpp>

namespace cofab::rpc {

struct server_options {
  /// Handlers running at once, over all sessions. Further calls wait in their sessions, and hold up their senders.
  std::size_t max_handlers = 1024;
};

/// Runs handlers for the calls of any number of sessions: a shared, nullable handle that stays on its runtime's thread.
/// Dropping the last one closes it.
class server {
 public:
  using executor_type = asio::io_context::executor_type;

  server() = default;
  /// Throws errc::invalid_option.
  explicit server(const runtime& on, const server_options& settings = {});

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(owner()); }

  /// Registers a coroutine that returns `asio::awaitable<Result>` and takes an argument, an `rpc::call`, both or
  /// neither. An argument that is a `std::string_view` or a `std::span<const std::byte>` is not copied, and lasts until
  /// the result has been encoded. The server keeps the handler, so a lambda's captures outlive its calls.
  ///
  /// Throws errc::invalid_argument if the name is taken, or is not 1 to 255 bytes long.
  template <class Handler>
  void add(std::string_view name, Handler handler) const {
    using typed = detail::typed_method<Handler, decltype(std::function(std::declval<Handler>()))>;
    add_method(name, std::make_unique<typed>(std::move(handler)));
  }

  /// Serves every client that the listener accepts. Throws errc::closed once the server is draining or closed.
  void serve(const listener& from) const;
  /// Takes over lanes 0 and 2 of a session. Throws as above.
  void serve(const session& client) const;

  /// Closes the listeners, answers calls that have not begun with errc::server_draining, waits for the handlers that
  /// are running, delivers their replies, and closes the sessions.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends the wait at once, and the draining goes on.
  template <class Token = detail::default_token>
  auto async_drain(Token&& token = {}) const {
    return detail::initiate<detail::drain_operation, Token>(owner(), token, core_);
  }

  /// Closes the listeners, cancels the handlers, and gives the sessions `cancel_grace` to close.
  void close() const noexcept;

 private:
  [[nodiscard]] detail::loop& owner() const { return core_.checked("rpc::server").owner(); }
  void add_method(std::string_view name, std::unique_ptr<detail::method> handler) const;

  detail::handle core_;
};

}  // namespace cofab::rpc
