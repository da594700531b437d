#pragma once

#include "session/acceptor.hpp"
#include "session/session_context.hpp"
#include "support/random.hpp"

namespace cofab::detail {

/// How the dialler's later links find an accepted session. As a node, it is in the list of the listener that they come
/// through.
class attach_point final : public list_node, public disposable {
 public:
  attach_point(runtime_core& runtime, session_context& context, session_directory::target& session,
               const std::optional<protocol::secret_key>& key)
      : token(random_value<protocol::session_token>()),
        handshake(token, key),
        directory_(runtime.directory()),
        context_(context) {
    directory_->add(token.id, context.owner, session);
  }
  ~attach_point() override { close(); }

  /// Only the successor is left, which must not go inside its own callback.
  void close() noexcept {
    unlink();
    directory_->remove(token.id);
  }

  /// The listener has closed, and this takes its place.
  void move_to(std::shared_ptr<acceptor> successor) noexcept {
    successor_ = std::move(successor);
    context_.send(protocol::rail_port{successor_->address().port()});
  }

  const protocol::session_token token;
  protocol::attach_handshake handshake;

 private:
  std::shared_ptr<session_directory> directory_;
  session_context& context_;
  std::shared_ptr<acceptor> successor_;
};

}  // namespace cofab::detail
