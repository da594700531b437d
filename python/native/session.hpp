#pragma once

#include "link/address.hpp"
#include "operation.hpp"

namespace cofab::python {

/// What both threads know of a session.
struct session_state {
  std::atomic<bool> open = true;
  std::array<std::atomic<bool>, session::lane_count> watched{};
};

/// The sends of a session that nobody awaits. If some are lost, and no operation has told Python that the session
/// ended, the last owner reports them to the engine. Only for the native thread.
struct unawaited_sends {
  unawaited_sends(engine& on, session of) noexcept : home(on), peer(std::move(of)) {}
  unawaited_sends(const unawaited_sends&) = delete;
  unawaited_sends& operator=(const unawaited_sends&) = delete;
  ~unawaited_sends();

  engine& home;
  session peer;
  std::size_t unsent = 0;
  std::size_t unconfirmed = 0;  // They have left. Counted only while the engine closes.
  std::error_code failure;
  bool told = false;
};

/// A session in its engine's table.
class session_entry {
 public:
  session_entry(engine& home, session adopted);
  session_entry(const session_entry&) = delete;
  session_entry& operator=(const session_entry&) = delete;
  ~session_entry();

  /// Has the engine look for commands at the lane's next message, so that a receive need not wake it before then.
  void watch(engine& home, unsigned lane);

  const session peer;
  const std::shared_ptr<session_state> state = std::make_shared<session_state>();
  const std::shared_ptr<unawaited_sends> queued;

 private:
  asio::cancellation_signal stop_watching_end_;
  std::array<asio::cancellation_signal, session::lane_count> stop_watching_lane_;
};
using session_ptr = std::shared_ptr<session_entry>;

/// Python's reference to a session, with what never changes.
struct session_handle {
  handle object;
  std::shared_ptr<session_state> state;
  std::size_t message_limit;
  std::string provider;
  std::string peer_address;
};

session_handle adopt_session(engine& home, session peer);

struct listener_handle {
  handle object;
  std::string address;
};

/// Listens on the first of the addresses that this host has.
listener listen_on(const runtime& owner, std::vector<detail::socket_address> choices, listen_options how);

/// An operation that listens on `address`, and whose result is `then(listener, engine)`. The name service may take
/// seconds, so it is asked on another thread.
template <class Then>
python_operation listening(const handle& on, std::string_view address, listen_options how, Then then) {
  const auto resolve = [split = detail::split_address(address)](const runtime& /*owner*/) {
    return detail::resolve_address(split);
  };
  return on_engine(on, [resolve, how, then](const operation_ptr& op) {
    op->succeed_after(resolve, [how, then](std::vector<detail::socket_address> choices, engine& home) {
      return then(listen_on(home.runtime(), std::move(choices), how), home);
    });
  });
}

void bind_sessions(nb::module_& module);

}  // namespace cofab::python
