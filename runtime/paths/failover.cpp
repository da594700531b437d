#include "paths/failover.hpp"

#include "support/log.hpp"

namespace cofab::detail {
namespace {

// In checks, which are a probe interval apart. Counting them keeps a stall of our own loop from being blamed on a path.
constexpr unsigned silence_before_dialling = 3;
constexpr unsigned wait_for_dialler = 5;
constexpr unsigned idleness_before_resting = 10;

}  // namespace

failover::failover(session_context& context, rail_set& rails, resumable_link& frames, protocol::role side) noexcept
    : timer(context.owner), link(frames), context_(context), rails_(rails) {
  if (side == protocol::role::dialler) current_ = &rails.paths.first();
}

// A dialler that is still there has seen the connection end too. If only the path failed, it may not know yet.
void failover::on_broken(std::error_code code, std::string_view reason) {
  log(log_level::debug, "the link to {} broke, and may be replaced: {}", link.peer(), reason);
  why_broken_ = reason;
  quiet_checks_ = 0;
  if (current_) rails_.paths.forget_tries_for_frames();
  current_ || code != errc::unreachable ? expire_after(context_.probe_interval) : stop();
  context_.wake();
}

void failover::pump() {
  if (attempt_ && attempt_->over()) finish_attempt();
  const bool peer_gone = current_ ? !attempt_ && rails_.paths.peer_refuses_frames() : quiet_checks_ >= wait_for_dialler;
  if (!link.connected() && peer_gone) throw error(errc::peer_lost, why_broken_);
  if (!current_ || attempt_) return;
  const unsigned patience = std::max(silence_before_dialling, context_.checks_for_resend);
  if (link.connected() && current_->has_carrier && quiet_checks_ < patience)
    return rails_.paths.forget_tries_for_frames();

  keep_watch();
  path* const next = rails_.paths.next_for_frames(*current_);
  if (!next || (next->tries_for_frames != 0 && !std::exchange(may_repeat_, false))) return;
  const unsigned checks = silence_before_dialling << std::min(next->tries_for_frames++, 3U);
  attempt_ = rails_.paths.dial(*next, protocol::attachment::use::frames, checks * context_.probe_interval);
  if (attempt_->over()) pump();
}

void failover::finish_attempt() {
  const std::unique_ptr<dial_attempt> done = std::move(attempt_);
  if (link_ptr made = done->take()) {
    current_ = &done->route;
    log(log_level::info, "the session with {} moved to the path from {} to {}", link.peer(), current_->local.host(),
        current_->remote);
    quiet_checks_ = 0;
    link.resume(std::move(made));
  } else {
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
    // The acceptor cannot dial, so while it may have something to send, its path is tried for it.
    idle_checks_ = link.take_traffic() || rails_.in_use() ? 0 : idle_checks_ + 1;
    if (idle_checks_ < idleness_before_resting) context_.attempt([this] { link.probe(); });
    if (link.connected() && current_->has_carrier && !link.awaits_answer()) return;
    may_repeat_ = true;
  }
  expire_after(context_.probe_interval);
  context_.wake();
}

}  // namespace cofab::detail
