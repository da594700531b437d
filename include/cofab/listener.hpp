#pragma once

#include <cofab/detail/connect_operations.hpp>
#include <cofab/session.hpp>

namespace cofab {
namespace detail {

session make_session(handle core) noexcept;

template <class State>
struct yielding_session : State {
  using signature = void(std::error_code, session);
  using State::State;

  std::tuple<std::error_code, session> take() noexcept { return {this->result, make_session(std::move(this->made))}; }
};

}  // namespace detail

/// How a listener takes its port.
struct listen_options {
  /// Shares the port with other listeners of this user that ask for it too, so that a new process can listen before the
  /// old one has gone. The kernel spreads clients over them. Connected endpoints on an RDMA device cannot do that, and
  /// listening there fails with errc::not_supported.
  bool reuse_port = false;
};

/// A listening address: a shared, nullable handle that stays on its runtime's thread. Dropping the last one closes it.
class listener {
 public:
  using executor_type = asio::io_context::executor_type;

  listener() = default;

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(core_, "listener"); }

  /// The next client that finished its handshake. A bad client never fails this; a provider that fails for good does,
  /// and closes the listener.
  ///
  /// Completes with `(std::error_code, session)`. Cancelling ends it at once and loses no client.
  template <class Token = detail::default_token>
  auto async_accept(Token&& token = {}) const {
    return detail::initiate<detail::yielding_session<detail::accept_operation>, Token>(owner(), token, core_);
  }

  /// "host:port" in numbers, with the port that was really bound.
  [[nodiscard]] std::string address() const;

  /// Stops listening and drops clients that were not accepted. Pending accepts end with
  /// asio::error::operation_aborted, and later ones with errc::closed. Accepted sessions go on, and take
  /// their rails on another port.
  void close() const;

 private:
  friend struct detail::internals;

  [[nodiscard]] detail::loop& owner() const { return core_.checked("listener").owner(); }

  detail::handle core_;
};

}  // namespace cofab
