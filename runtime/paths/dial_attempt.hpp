#pragma once

#include "loop/background_step.hpp"
#include "paths/pairing.hpp"
#include "paths/path_host.hpp"

namespace cofab::detail {

inline rail_frames frames_for(protocol::attachment::use rail_purpose) noexcept {
  return rail_purpose == protocol::attachment::use::proving_rail ? rail_frames::large : rail_frames::small;
}

/// One try at another link to a session's peer. It wakes the session when it is over.
class dial_attempt final : link_events, timer {
 public:
  dial_attempt(path_host& host, transport& links, const protocol::attach_handshake& handshake, path& to,
               protocol::attachment as, duration limit);

  [[nodiscard]] bool over() const noexcept { return !pending(); }
  /// Once it is over: the link, connected and with its receives being posted; or null, for `failure`.
  /// `Link` is the kind that was asked for.
  template <class Link>
  [[nodiscard]] link_ptr<Link> take() noexcept {
    assert(over() && (std::same_as<Link, frame_link>) == (which.purpose == protocol::attachment::use::frames));
    return link_ptr<Link>(static_cast<Link*>(link_.release()));
  }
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

  path_host& host_;
  const protocol::attach_handshake& handshake_;
  background_step preparation_;
  link_ptr<link> link_;
  std::string failure_;
  bool refused_ = false;
};

}  // namespace cofab::detail
