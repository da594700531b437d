#pragma once

#include "session/inbox.hpp"
#include "session/outbox.hpp"

namespace cofab::detail {

/// Keeps two programs that both send before they receive from waiting for each other.
///
/// A lane whose sends wait for the peer to read says so. If the peer's own sends are waiting too, it takes messages in
/// ahead of its program. It takes the more the longer that program has read nothing, so one that is only slow still
/// slows its sender. There is one of these for each lane.
class stall_watch final : timer {
 public:
  /// `stalled_lanes` is the runtime's count, which includes this lane while it is stalled.
  stall_watch(session_context& context, outbox& out, inbox& in, std::uint8_t lane, std::size_t& stalled_lanes) noexcept
      : timer(context.owner), context_(context), out_(out), in_(in), lane_(lane), stalled_lanes_(stalled_lanes) {}
  ~stall_watch() override { end(); }

  /// The outbox has sends that it cannot finish yet.
  void watch();
  void end() noexcept;
  /// Whether its sends wait for the peer's program, and whether they have for some time.
  [[nodiscard]] bool waits_for_reader() const noexcept { return !context_.is_for_calls(lane_) && out_.awaits_reader(); }
  [[nodiscard]] bool stalled() const noexcept { return stalled_; }

  /// The peer's sends on this lane are stalled; `mutual` says that ours on this session wait for it too. Returns false
  /// once that has lasted for `peer_timeout` with the limits used up.
  [[nodiscard]] bool relieve(bool mutual);

 private:
  void on_expiry() override;
  void set_stalled(bool stalled) noexcept;

  session_context& context_;
  outbox& out_;
  inbox& in_;
  std::uint8_t lane_;
  std::size_t& stalled_lanes_;
  bool stalled_ = false;
  duration interval_{};
  std::optional<std::uint64_t> taken_at_stall_;  // The inbox's count when the peer first said that it was stalled.
  time_point unread_since_;
  time_point last_relief_;
};

}  // namespace cofab::detail
