#include "paths/failover.hpp"

#include "support/log.hpp"
#include "support/marks.hpp"

namespace cofab::detail {
namespace {

// In checks, which are a probe interval apart. Counting them keeps a stall of our own loop from being blamed on a path.
constexpr unsigned silence_before_dialling = 3;
constexpr unsigned unanswered_before_dialling = 8;  // An answer may queue behind the peer's own frames.
constexpr unsigned wait_for_dialler = 5;
constexpr unsigned idleness_before_resting = 10;

}  // namespace

failover::failover(path_host& host, rail_set& rails, resumable_link& frames, protocol::role side) noexcept
    : timer(host.owner), link(frames), host_(host), rails_(rails) {
  if (side == protocol::role::dialler) current_ = &rails.paths.first();
}

// An acceptor waits only a few checks after a reset, which a living dialler has seen too. After a failure of the path
// the dialler may not know yet, so then only peer_timeout applies.
void failover::on_broken(std::error_code code, std::string_view reason) {
  log(log_level::debug, "the link to {} broke, and may be replaced: {}", link.peer(), reason);
  why_broken_ = reason;
  quiet_checks_ = 0;
  if (current_) rails_.paths.forget_tries_for_frames();
  current_ || code != errc::unreachable ? expire_after(host_.probe_interval()) : stop();
  host_.wake();
}

void failover::pump() {
  if (attempt_ && attempt_->over()) finish_attempt();
  const bool peer_gone = current_ ? !attempt_ && rails_.paths.peer_refuses_frames() : quiet_checks_ >= wait_for_dialler;
  if (!link.connected() && peer_gone) {
    current_ ? mark<"every path refuses a session's frames">() : mark<"a dialler does not come back">();
    throw error(errc::peer_lost, why_broken_);
  }
  if (!current_ || attempt_) return;
  const unsigned patience = std::max(silence_before_dialling, host_.checks_for_resend());
  const bool answers = quiet_checks_ < patience && unanswered_checks_ < std::max(unanswered_before_dialling, patience);
  if (link.connected() && current_->has_carrier && answers) return rails_.paths.forget_tries_for_frames();

  keep_watch();
  path* const next = rails_.paths.next_for_frames(*current_);
  if (!next || (next->tries_for_frames != 0 && !std::exchange(may_repeat_, false))) return;
  next->had_turn = true;
  const unsigned checks = silence_before_dialling << std::min(next->tries_for_frames++, 3U);
  attempt_ = rails_.paths.dial(*next, protocol::attachment::use::frames, checks * host_.probe_interval());
  if (attempt_->over()) pump();
}

void failover::finish_attempt() {
  const std::unique_ptr<dial_attempt> done = std::move(attempt_);
  if (link_ptr<frame_link> made = done->take<frame_link>()) {
    current_ = &done->route;
    log(log_level::info, "the session with {} moved to the path from {} to {}", link.peer(), current_->local.host(),
        current_->remote);
    quiet_checks_ = unanswered_checks_ = 0;
    link.resume(std::move(made));
  } else {
    mark<"a path is tried for frames in vain">();
    done->route.refused_frames = done->was_refused();
    log(log_level::debug, "no link to {}: {}", done->route.remote, done->failure());
  }
}

void failover::tick() {
  if (!current_) return;
  link.probe();
  keep_watch();
}

void failover::on_expiry() {
  if (!current_) {
    if (link.connected()) return;
    quiet_checks_ += link.has_candidate() || rails_.any_open() ? 0 : 1;  // Either shows that the dialler lives.
  } else {
    quiet_checks_ = link.take_heard() || !link.awaits_answer() ? 0 : quiet_checks_ + 1;
    const bool answered = std::exchange(confirmed_at_check_, link.confirmed()) != link.confirmed();
    unanswered_checks_ = answered || !link.awaits_answer() ? 0 : unanswered_checks_ + 1;
    // The acceptor cannot dial, so the dialler probes for it too, as long as it may have something to send.
    idle_checks_ = link.take_traffic() || rails_.in_use() ? 0 : idle_checks_ + 1;
    if (idle_checks_ < idleness_before_resting) link.probe();
    if (link.connected() && current_->has_carrier && !link.awaits_answer()) return;
    may_repeat_ = true;
  }
  expire_after(host_.probe_interval());
  host_.wake();
}

}  // namespace cofab::detail
