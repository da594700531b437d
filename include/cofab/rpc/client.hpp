#pragma once

#include <cofab/rpc/caller.hpp>
#include <cofab/runtime.hpp>

namespace cofab::rpc {

/// A client's settings.
struct client_options {
  /// Runs around each call.
  rpc::hook hook{};
};

/// Makes calls over one session. Once the last handle and call are gone it closes the session, unless a server is
/// serving that too.
class client : public caller {
 public:
  client() = default;
  /// Takes over lanes 0 and 2 of `server`, a session of `on`. Throws errc::invalid_argument if that has had a client.
  client(const runtime& on, const session& server, const client_options& settings = {});

  /// Ends pending calls with errc::closed. Completes and cancels as `session::async_close` does.
  template <class Token = detail::default_token>
  auto async_close(Token&& token = {}) const {
    return peer().async_close(std::forward<Token>(token));
  }

  /// The session, for its state, its statistics and its free lane.
  [[nodiscard]] session peer() const;
};

}  // namespace cofab::rpc
