// An open session: pumping its parts, heartbeats, and the end.
#include "session/session_core.hpp"

#include "support/log.hpp"

namespace cofab::detail {
namespace {

std::size_t window_of(std::uint8_t lane, std::size_t of_first, std::size_t of_others) noexcept {
  return lane == 0 ? of_first : lane == protocol::call_lane ? protocol::call_lane_window : of_others;
}

}  // namespace

class session_core::grace_timer final : public timer {
 public:
  grace_timer(session_core& session, operation& op) : timer(session.owner()), op_(op) {
    expire_after(session.context_.config.cancel_grace);
  }

 private:
  void on_expiry() override { op_.cancel(op_, cancellation::overdue); }

  operation& op_;
};

session_core::~session_core() {
  unlink();  // The list is the runtime's, which this may be the last to hold.
  runtime_->retire(context_.stats);
}

void session_core::on_last_handle() noexcept {
  if (life_.is(state::ended)) return owner().dispose(std::unique_ptr<session_core>(this));
  unattended_ = true;
  if (!opening_) return close();
  opening_->opener = nullptr;
  end(errc::closed, "the handshake was given up");
}

session_core::message_lane::message_lane(session_context& context, transfers& rma, std::uint8_t index,
                                         std::size_t& stalled_lanes) noexcept
    : out(context, rma, index, window_of(index, context.terms().peer.window, context.terms().peer.side_window)),
      in(context, rma.rails, index, window_of(index, main_window, side_window)),
      stalls(context, out, in, index, stalled_lanes) {}

session_core::message_lane& session_core::make_lane(std::uint8_t index) {
  lanes_[index] = std::make_unique<message_lane>(context_, transfers_, index, runtime_->stalled_lanes());
  message_lane& made = *lanes_[index];
  if (link_ && !link_->outlives_sender()) made.out.confirm_with_replies(made.in.window());
  if (life_.is(state::closing)) made.in.discard();
  if (life_.now() >= state::peer_closed) made.in.finish(life_.refusal());
  return made;
}

void session_core::on_broken(std::error_code code, std::string_view reason) {
  const bool connection_failed = code == errc::peer_lost || code == errc::unreachable;
  if (failover_ && connection_failed && !life_.delivered()) return guarded([&] { failover_->on_broken(code, reason); });
  // A dialler that has our hello takes the session for open, and may come back on another path.
  if (connection_failed && awaits_move() && context_.frames.all_sent())
    return guarded([&] { move_without_word(code, reason); });
  if (connection_failed && !life_.is(state::connecting)) code = errc::peer_lost;
  end(code, reason);
}

void session_core::pump() {
  if (life_.is(state::ended)) {
    if (context_.staging_) guarded([this] { pump_with_gpus(); });  // Messages that had arrived can still be received.
    return release_quota_if_read();
  }
  guarded([this] {
    bool more = false;
    access_server_.acknowledge();
    if ((context_.woken_ || life_.winding_up()) && !life_.opening()) {
      context_.staging_ ? void(more = pump_with_gpus()) : pump_parts();
      more = transfers_.end_turn() || more;
    }
    if (context_.failure_) return end(context_.failure_, context_.failure_.message());
    context_.woken_ = false;
    if (context_.frames.end_turn() || more) context_.wake();
    if (failover_) failover_->keep_watch();
    if (opening_) finish_opening();
  });
}

// Here one part's step often enables another's that has had its turn, so a wake from within the pump counts.
bool session_core::pump_with_gpus() {
  const bool is_open = !life_.is(state::ended);
  context_.woken_ = false;
  context_.staging_->own.begin_pump();
  context_.staging_->lent.begin_pump();
  each_lane([](message_lane& next) { next.in.pump(); });
  if (portion_server_) portion_server_->pump();
  if (gpu_transfers* const ours = access_.for_gpus_if_any()) ours->pump();
  if (is_open) pump_parts();
  context_.staging_->own.tidy(is_open);
  context_.staging_->lent.tidy(is_open);
  return context_.woken_;
}

portion_server& session_core::portions() {
  if (!portion_server_)
    portion_server_ = std::make_unique<portion_server>(context_, runtime_->exposed(), access_server_);
  return *portion_server_;
}

void session_core::pump_parts() {
  if (failover_) failover_->pump();
  transfers_.maintain(awaits_rail());
  while (!context_.notices_.empty()) {
    transfer_operation& op = context_.notices_.front();
    life_.peer_finished() ? context_.complete(op, end_of_session()) : lane(op.lane).out.submit_notice(op);
  }

  // Any of these could take every frame there is, so they take turns to go first.
  constexpr unsigned senders = protocol::lane_count + 2;
  first_to_pump_ = (first_to_pump_ + 1) % senders;
  for (unsigned count = 0, next = first_to_pump_; count < senders; ++count, next = (next + 1) % senders) {
    if (next == protocol::lane_count) {
      access_client_.pump();
    } else if (next > protocol::lane_count) {
      access_server_.pump();
    } else if (lanes_[next]) {
      lanes_[next]->out.pump();
      if (!lanes_[next]->out.idle()) lanes_[next]->stalls.watch();
    }
  }
  transfers_.pump();

  if (life_.winding_up()) {
    bool drained = transfers_.idle() && access_client_.idle() && context_.notices_.empty();
    if (const gpu_transfers* const ours = access_.for_gpus_if_any()) drained = drained && ours->idle();
    each_lane([&drained](const message_lane& next) { drained = drained && next.out.idle(); });
    if (drained) each_lane([](message_lane& next) { next.out.report_cut(); });
    while (const auto stage = life_.next_stage(drained)) context_.frames.write(protocol::closing{*stage});
  }
}

bool session_core::settle(const std::shared_ptr<revocation>& pending) noexcept {
  bool concerned = false;
  guarded([&] { concerned = transfers_.settle(pending); });
  return concerned;
}

bool session_core::expedite(const revocation& pending) noexcept {
  guarded([&] { transfers_.expedite(pending); });
  return true;
}

// The recall comes before any new rail can be announced, so the peer posts nothing of the loan on one.
bool session_core::recall(std::uint64_t loan) noexcept {
  if (life_.is(state::ended)) return true;
  if (access_server_.recalled() == protocol::max_recalled) return false;
  guarded([&] {
    access_server_.recall(loan);
    if (portion_server_) portion_server_->recall(loan);
    rails().close_all();
  });
  return true;
}

void session_core::forget(std::uint64_t loan) noexcept {
  guarded([&] { access_server_.forget(loan); });
}

// On multiples of the interval, so that one wake-up serves all of a runtime's sessions.
void session_core::schedule_tick() {
  tick_.expire_at(
      time_point((owner().now().time_since_epoch() / context_.terms().heartbeat + 1) * context_.terms().heartbeat));
}

void session_core::on_tick() {
  guarded([this] {
    const auto timeout = context_.config.peer_timeout.count();
    if (silence_.tick_and_expired()) raise(errc::peer_lost, "the peer was silent for {} ms", timeout);
    if (life_.winding_up() && context_.progress_.tick_and_expired())
      raise(errc::timed_out, "closing made no progress for {} ms: the peer is not receiving", timeout);
    link_->tick();
    rails().tick();
    if (failover_) failover_->tick();
    if (portion_server_) portion_server_->tick();
    if (context_.staging_) context_.staging_->lent.tick();
    each_lane([this](message_lane& next) {
      next.in.tick();
      next.out.tick();
      if (life_.is(state::open)) next.out.return_early_grant();
    });
    schedule_tick();
  });
}

void session_core::on_held(operation& op, session_part& part, cancellation type) {
  if (type == cancellation::abandon)
    return end(errc::closed, "a coroutine was destroyed while the fabric held its operation");
  if (type == cancellation::overdue)
    return end(errc::closed, "an operation was cancelled while the fabric held it, and outlasted cancel_grace");
  if (is_terminal(type) && !part.grace) part.grace = std::make_unique<grace_timer>(*this, op).release();
}

void session_core::await_end(close_operation& op) noexcept {
  life_.is(state::ended) ? context_.complete(op, life_.close_result()) : awaiting_end_.push_back(op);
}

void session_core::close() noexcept {
  if (opening_) return end(errc::closed, "the handshake was given up");
  if (life_.is(state::closing)) return;
  if (!life_.winding_up()) context_.note_progress();
  if (life_.close()) set_reason("closed on this side");
  guarded([this] { each_lane([](message_lane& next) { next.in.discard(); }); });
  life_.is(state::ended) ? release_quota_if_read() : context_.wake();
}

// The program's buffers may have gone already, so only the sends that own their bytes can go on.
void session_core::wind_down() noexcept {
  const handle keep_alive(this);
  unattended_ = true;
  if (opening_) return close();
  guarded([this] {
    if (portion_server_) portion_server_->halt();
    if (gpu_transfers* const ours = access_.for_gpus_if_any()) ours->give_up_all();
    transfers_.halt(no_rail);  // Messages fall back to frames, and so do the transfers that are given up below.
    rails().retire();
    std::size_t unsent = 0;
    each_lane([&](message_lane& next) { unsent += next.out.keep_only_owned(); });
    each_lane([](message_lane& next) { next.in.leave_region(); });
    access_client_.give_up_all();
    context_.complete_all(context_.notices_, errc::closed);
    if (unsent != 0)
      log(log_level::warning, "{} messages to {} were not sent: the program ended before their sends completed", unsent,
          peer_address_);
    close();
    goodbye_.expire_after(context_.config.cancel_grace);
  });
}

// A goodbye alone is not worth a wait for a peer that does not answer.
void session_core::on_goodbye_overdue() {
  if (unconfirmed_messages(true) == 0) end(errc::closed, "the program or its io_context ended");
}

std::uint64_t session_core::unconfirmed_messages(bool with_calls) const noexcept {
  if (life_.is(state::ended)) return 0;
  if (life_.delivered() || life_.peer_finished()) return 0;
  const bool sent_will_arrive = link_->outlives_sender() && context_.frames.all_sent();
  std::uint64_t sent = 0;
  std::uint64_t pending = 0;
  for (unsigned index = 0; index < lanes_.size(); ++index) {
    if (!lanes_[index] || (!with_calls && context_.is_for_calls(index))) continue;
    outbox& out = lanes_[index]->out;
    if (!sent_will_arrive) sent = std::max(sent, out.unconfirmed());  // Each counts from the session's total.
    if (owner().winding_down()) pending += out.pending();
  }
  return sent + pending;
}

void session_core::abort() noexcept {
  end(errc::closed, "aborted on this side");
  close();
}

void session_core::end_by_exception() noexcept {
  try {
    try {
      throw;
    } catch (const protocol::violation& cause) {
      end(errc::protocol_violation, cause.reason());
    } catch (const error& failure) {
      end(failure.code(), failure.what());
    } catch (const asio_exception& failure) {
      end(errc::out_of_resources, failure.what());  // Asio's, from waiting on an fd.
    }
  } catch (const std::bad_alloc&) {
    end(errc::out_of_resources, "out of memory");
  }
}

void session_core::set_reason(std::string_view reason) noexcept {
  try {
    reason_ = reason;
  } catch (const std::bad_alloc&) {
    reason_ = "out of memory";  // Short enough to need none.
  }
}

void session_core::end(std::error_code code, std::string_view reason) noexcept {
  if (life_.is(state::ended)) return;
  const handle keep_alive(this);
  if (const std::uint64_t count = unattended_ ? unconfirmed_messages(false) : 0)
    log(log_level::warning, "up to {} messages to {} may be lost, with nobody left to tell: {}", count, peer_address_,
        reason);
  const protocol::lifecycle::ending result = life_.end(code);
  if (!result.orderly) set_reason(reason);
  log(result.lost ? log_level::info : log_level::debug, "session with {} ended: {}", peer_address_, reason_);
  context_.frames.attach(nullptr);
  failover_.reset();
  link_.reset();
  if (opening_) opening_->other.reset();
  tick_.stop();
  goodbye_.stop();

  each_lane([&](message_lane& next) {
    next.stalls.end();
    next.out.fail(result.pending);
  });
  transfers_.halt(result.pending);
  rails().end();
  context_.reach_.unlink();
  seated_.unlink();
  leave_directory();
  access_client_.abandon(result.pending);
  if (gpu_transfers* const ours = access_.for_gpus_if_any()) ours->abandon(result.pending);
  portion_server_.reset();
  if (context_.staging_) context_.wake();  // To give its blocks back.
  context_.complete_all(context_.notices_, result.pending);
  context_.close_buffers();
  each_lane([&](message_lane& next) { next.in.cut(result.pending); });
  context_.complete_all(awaiting_end_, life_.close_result());

  quota_.session = {};
  release_quota_if_read();
  runtime_->link_closed(*this, result.lost);
  if (!opening_) return;
  session_opener* const opener = opening_->opener;
  const std::span<const std::byte> rejection = opening_->rejection;
  owner().dispose(std::move(opening_));
  if (opener) opener->on_not_opened(code, rejection);
}

void session_core::release_quota_if_read() noexcept {
  bool empty = true;
  each_lane([&empty](const message_lane& next) { empty = empty && next.in.empty(); });
  if (empty) quota_.windows = {};
}

bool session_core::failed_silently() const noexcept {
  return life_.is(state::ended) && !life_.peer_finished() && !quota_.windows;
}

session_stats session_core::snapshot() const noexcept {
  session_stats now = context_.stats;
  now.pinned_bytes = (link_ ? link_->bytes_held() : 0) + (context_.buffers_ ? context_.buffers_->pinned_bytes() : 0);
  for (const auto& next : transfers_.rails.all()) now.pinned_bytes += next->bytes_held();
  each_lane([&now](const message_lane& next) { now.pinned_bytes += next.out.pinned_bytes() + next.in.pinned_bytes(); });
  return now;
}

}  // namespace cofab::detail
