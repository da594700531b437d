#pragma once

#include "loop/background_step.hpp"
#include "paths/pairing.hpp"
#include "session/session_context.hpp"

namespace cofab::detail {

/// One try at another link to a session's peer. It wakes the session when it is over.
class dial_attempt final : link_events, timer {
 public:
  dial_attempt(session_context& context, transport& links, const protocol::attach_handshake& handshake, path& to,
               protocol::attachment as, duration limit);

  [[nodiscard]] bool over() const noexcept { return !pending(); }
  /// Once it is over: the link, connected and with its receives being posted; or null, for `failure`.
  [[nodiscard]] link_ptr take() noexcept { return std::move(link_); }
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }
  /// Whether the peer's host answered, and has no such session.
  [[nodiscard]] bool was_refused() const noexcept { return refused_; }

  path& route;
  const protocol::attachment which;

 private:
  void guarded(auto step);
  void fail(std::string_view reason);

  void on_connected(std::span<const std::byte> data) override;
  void on_rejected(std::span<const std::byte> data) override;
  void on_broken(std::error_code /*code*/, std::string_view reason) override { fail(reason); }
  void on_expiry() override { fail("connecting timed out"); }

  session_context& context_;
  const protocol::attach_handshake& handshake_;
  background_step preparation_;
  link_ptr link_;
  std::string failure_;
  bool refused_ = false;
};

}  // namespace cofab::detail
