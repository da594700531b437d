#pragma once

#include <cofab/detail/rpc_server.hpp>
#include <cofab/rpc/method.hpp>
#include <cofab/rpc/observe.hpp>
#include <cofab/runtime.hpp>

namespace cofab::rpc {

/// A server's limits. A call that does not fit them yet waits.
struct server_options {
  /// Handlers running at once, over all sessions. Further calls wait in their sessions, and hold up their senders.
  std::size_t max_handlers = 1024;
  /// Those of one session. Default: a share that shrinks as the server fills, and is smaller for calls that lend memory
  /// or stream.
  std::optional<std::size_t> max_handlers_per_session{};
  /// Bytes in the requests of calls that have been taken, and in replies and items that are expected or not yet sent.
  /// Default: 2 GiB, or what the runtime's `max_received_bytes` and `max_message_size` call for.
  std::optional<std::size_t> max_memory{};
  /// Runs around each handler.
  rpc::hook hook{};
};

// As the lists of <cofab/stats.hpp>.
#define COFAB_SERVER_STATISTICS(X)                                                                           \
  X(handlers, gauge, "rpc_server_handlers", "Handlers running, or kept for a large call that is on its way") \
  X(waiting, gauge, "rpc_server_waiting", "Calls that have arrived and not started")                         \
  X(memory, gauge, "rpc_server_memory_bytes", "Memory counted against max_memory")                           \
  X(expired, counter, "rpc_server_expired", "Calls that were not started, since their time was up")

/// What a server holds now, and what it has done.
struct server_stats {
  COFAB_SERVER_STATISTICS(COFAB_STATISTIC_FIELD)
  /// One for each handler, by name, and then "(unknown)".
  std::vector<method_stats> methods;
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
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(core_, "rpc::server"); }

  /// Registers a handler, which takes an argument, an `rpc::call`, both or neither. It returns its result; or, if it
  /// has to wait, an `asio::awaitable<Result>` or a `cofab::task<Result>`. A plain function is the fastest. Its
  /// parameters cannot be `auto`.
  ///
  /// An argument that is a `std::string_view` or a `std::span<const std::byte>` is not copied, and lasts until
  /// the result has been encoded. The server keeps the handler, so a lambda's captures outlive its calls.
  ///
  /// Throws errc::invalid_argument if the name is taken, or is not 1 to 255 bytes long.
  template <class Handler>
  void add(std::string_view name, Handler handler) const {
    add_procedure(name, std::make_unique<typed<Handler>>(std::move(handler)));
  }

  /// As above. A handler that does not fit the declaration fails to compile.
  template <class Argument, class Result, class Item, class Handler>
  void add(const method<Argument, Result, Item>& which, Handler handler) const {
    auto made = std::make_unique<typed<Handler>>(std::move(handler));
    made->template declare<Argument, Result, Item>();
    add_procedure(which.name, std::move(made));
  }

  /// Serves every client that the listener accepts. Throws errc::closed once the server is draining or closed.
  void serve(const listener& from) const;
  /// Takes over lanes 0 and 2 of a session, which it can share with one client. Throws as above, and
  /// errc::invalid_argument if the session has had a server.
  void serve(const session& client) const;

  /// Closes the listeners, answers calls that have not begun with errc::server_draining, waits for the handlers that
  /// are running, delivers their replies, and closes the sessions. A handler that awaits this goes on once the others
  /// have returned, and its session closes after its reply.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends the wait at once, and the draining goes on.
  template <class Token = detail::default_token>
  auto async_drain(Token&& token = {}) const {
    return detail::initiate<detail::drain_operation, Token>(owner(), token, core_);
  }

  /// Waits until the server has begun to drain, or has closed. It does not keep the server open.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once.
  template <class Token = detail::default_token>
  auto async_wait_draining(Token&& token = {}) const {
    return detail::initiate<detail::draining_operation, Token>(owner(), token, std::ref(owner()), shared());
  }

  /// Closes the listeners, cancels the handlers, and gives the sessions `cancel_grace` to close.
  void close() const;

  /// Any thread may call it.
  [[nodiscard]] server_stats stats() const;

 private:
  friend struct cofab::detail::internals;
  explicit server(detail::handle core) noexcept : core_(std::move(core)) {}

  template <class Handler>
  using typed = detail::typed_procedure<Handler, decltype(std::function(std::declval<Handler>()))>;

  [[nodiscard]] detail::loop& owner() const { return core_.checked("rpc::server").owner(); }
  [[nodiscard]] std::shared_ptr<detail::server_core> shared() const;
  void add_procedure(std::string_view name, std::unique_ptr<detail::procedure> handler) const;

  detail::handle core_;
};

}  // namespace cofab::rpc

namespace cofab::detail {

template <std::same_as<rpc::server_stats> Stats>
constexpr auto statistics_of(const Stats& /*any*/) {
  return std::array{COFAB_SERVER_STATISTICS(COFAB_STATISTIC_ROW)};
}

}  // namespace cofab::detail
