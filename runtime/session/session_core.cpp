// A session's life: opening, pumping, heartbeats and the end. What it does with each record is in session_records.cpp.
#include "session/session_core.hpp"

#include "support/log.hpp"

namespace cofab::detail {
namespace {

using blockage = frame_channel::blockage;

}  // namespace

class grace_timer final : public timer {
 public:
  explicit grace_timer(session_core& session) : timer(session.owner()), session_(session) {
    expire_after(session.config().cancel_grace);
  }

 private:
  void on_expiry() override {
    session_.end(errc::closed, "an operation was cancelled while the fabric held it, and outlasted cancel_grace");
  }

  session_core& session_;
};

handle session_core::open(std::shared_ptr<runtime_core> runtime, runtime_core::seat place, std::unique_ptr<link> over,
                          role side, std::span<const std::byte> connection_data, session_opener& opener) {
  return handle(new session_core(std::move(runtime), std::move(place), std::move(over), side, connection_data, opener));
}

session_core::session_core(std::shared_ptr<runtime_core> runtime, runtime_core::seat place, std::unique_ptr<link> over,
                           role side, std::span<const std::byte> connection_data, session_opener& opener)
    : counted(runtime->owner()),
      runtime_(std::move(runtime)),
      seat_(std::move(place)),
      nic_(over->nic()),
      traits_(books().traits(nic_)),
      peer_address_(over->peer()),
      channel_(std::in_place, *over, frames(), traits_.inject_size, stats_),
      transfers_(*this),
      atomics_(*this),
      settlements_(*this),
      link_(std::move(over)),
      role_(side),
      opener_(&opener),
      connection_data_(connection_data.begin(), connection_data.end()),
      max_message_size_(std::min(config().max_message_size, config().max_received_bytes - all_windows)),
      pump_(*this),
      retry_(*this),
      backstop_(owner(), *this),
      tick_(owner(), *this) {
  link_->report_to(*this);
  runtime_->link_opened(*this);
  pump_later();
}

session_core::~session_core() {
  unlink();  // The list is the runtime's, which this may be the last to hold.
  runtime_->retire(stats_);
}

void session_core::on_last_handle() noexcept {
  if (ended()) {
    return owner().release_later(std::shared_ptr<session_core>(this, [](session_core* self) { delete self; }));
  }
  if (established_) return begin_closing();
  opener_ = nullptr;
  end(errc::closed, "the handshake was given up");
}

void session_core::on_connected(std::span<const std::byte> data) {
  if (const std::error_code refusal = opener_->vet(data)) return end(refusal, refusal.message());
  connected_ = true;
  advance_handshake();
}

// The dialler speaks first, as iWARP requires.
void session_core::advance_handshake() {
  if (!connected_ || established_) return;
  if (!greeted_ && (role_ == role::dialler || heard_hello_)) {
    greeted_ = true;
    channel().greet({.incarnation = books().incarnation(),
                     .max_message_size = max_message_size_,
                     .nic = nic_,
                     .frame_size = frame_size,
                     .receives = receive_slots,
                     .window = main_window,
                     .side_window = side_window,
                     .timeout_ms = static_cast<std::uint32_t>(config().peer_timeout.count())});
    pump_later();
  }
  if (!heard_hello_) return;
  established_ = true;
  heartbeat_ = protocol::heartbeat_interval(config().peer_timeout, std::chrono::milliseconds(peer_.timeout_ms));
  silence_ = closing_stall_ = protocol::watchdog(config().peer_timeout, heartbeat_);
  schedule_tick();
  runtime_->session_established();
  log(log_level::debug, "session with {} is open, on {}", peer_address_.text(), traits_.name);
  std::exchange(opener_, nullptr)->on_opened();
}

void session_core::on_rejected(std::span<const std::byte> data) {
  connection_data_.assign(data.begin(), data.end());
  end(errc::connection_refused, "the connection was refused");
}

void session_core::on_broken(std::error_code code, std::string reason) {
  if (!transfers_.idle()) reason += "; a read or write was in flight, so its region may have been revoked or dropped";
  end(code, std::move(reason));
}

void session_core::on_received(unsigned slot, std::size_t size) {
  silence_.feed();
  pump_later();
  try {
    handle_frame(slot, size);
  } catch (const protocol::violation& cause) {
    return end(errc::protocol_violation, fmt::format("the peer broke the protocol: {}", cause.what()));
  }
  if (farewell_.may_disconnect()) return end({}, {});
  each_lane([](message_lane& next) { next.in.deliver(); });
  advance_handshake();
}

void session_core::on_sent(unsigned slot) {
  channel().on_sent(slot);
  pump_later();
}

void session_core::on_transferred(unsigned slot) {
  // A NIC answers for a frozen process, and where a write needs a fence its completion is only local.
  if (traits_.needs_target_cpu && !traits_.write_needs_fence) silence_.feed();
  transfers_.on_transferred(slot);
  pump_later();
}

session_core::message_lane::message_lane(session_core& session, std::uint8_t index) noexcept
    : out(session, index, index == 0 ? session.peer_.window : session.peer_.side_window),
      in(session, index, index == 0 ? main_window : side_window) {}

session_core::message_lane& session_core::make_lane(std::uint8_t index) {
  lanes_[index] = std::make_unique<message_lane>(*this, index);
  message_lane& made = *lanes_[index];
  if (closing_) made.in.discard();
  if (refusal_) made.in.finish(refusal_);
  return made;
}

large_buffers& session_core::buffers() {
  if (!buffers_) buffers_ = std::make_shared<large_buffers>();
  return *buffers_;
}

void session_core::pump() {
  if (ended()) return;
  if (doom_) return end(doom_, std::move(reason_));
  frame_channel& frames = channel();
  const blockage first = frames.unblock();
  if (frames.post_receives() && !std::exchange(started_, true)) link_->start(std::exchange(connection_data_, {}));
  if (first == blockage::transfer) transfers_.pump();
  if (first == blockage::frame) frames.flush();

  each_lane([](message_lane& next) { next.out.pump(); });
  atomics_.pump();
  exchange_fences();
  frames.flush();
  transfers_.pump();
  if (refusal_) advance_close();
  frames.flush();
  frames.keep_peer_informed();
  settlements_.release_settled();

  pump_.unlink();  // Whatever asked for a pump during this one has had it.
  const bool in_burst = packing_.end_turn(owner().has_ready());
  if (transfers_.end_turn() || in_burst || doom_) pump_later();

  if (!frames.needs_retry()) {
    retry_.unlink();
    return backstop_.stop();
  }
  owner().after_next_turn(retry_);
  backstop_.keep_trying();
}

std::uint64_t session_core::request_fence() noexcept {
  fence_wanted_ = true;
  pump_later();
  return fences_sent_ + 1;
}

// Only the latest of each matters, so neither ever queues up.
void session_core::exchange_fences() {
  if (fence_to_answer_ != 0 && channel().try_write(protocol::fenced{fence_to_answer_}, 0)) fence_to_answer_ = 0;
  if (fence_wanted_ && channel().try_write(protocol::fence{fences_sent_ + 1}, 0)) {
    ++fences_sent_;
    fence_wanted_ = false;
  }
}

void session_core::settle(const std::shared_ptr<revocation>& pending) {
  if (connected_) settlements_.add(pending);
}

// On multiples of the interval, so that one wake-up serves all of a runtime's sessions.
void session_core::schedule_tick() {
  tick_.expire_at(time_point((owner().now().time_since_epoch() / heartbeat_ + 1) * heartbeat_));
}

void session_core::on_tick() {
  const auto timeout = config().peer_timeout.count();
  if (silence_.tick_and_expired()) return end(errc::peer_lost, fmt::format("the peer was silent for {} ms", timeout));
  if (refusal_ && closing_stall_.tick_and_expired()) {
    return end(errc::timed_out, fmt::format("closing made no progress for {} ms: the peer is not receiving", timeout));
  }
  channel().on_tick();
  each_lane([](message_lane& next) { next.in.return_window(); });
  if (buffers_) buffers_->trim();
  frames().trim();
  pump_later();
  schedule_tick();
}

void session_core::submit(close_operation& op) {
  ++stats_.operations_in_flight;
  begin_closing();
  if (ended()) return complete(op, op, close_result_);
  op.cancel = [](operation& base, cancellation type) {
    auto& self = static_cast<close_operation&>(base);
    self.session.as<session_core>().begin_grace(self, type);
  };
  closers_.push_back(op);
}

void session_core::begin_closing() {
  if (std::exchange(closing_, true)) return;
  if (!refusal_) {
    reason_ = "closed on this side";
    note_progress();
  }
  refusal_ = errc::closed;
  each_lane([](message_lane& next) { next.in.discard(); });
  if (!ended()) pump_later();
}

void session_core::advance_close() {
  bool drained = transfers_.idle() && atomics_.idle();
  each_lane([&drained](const message_lane& next) { drained = drained && next.out.idle(); });
  while (const auto stage = farewell_.next(drained || peer_finished())) send_control(protocol::closing{*stage});
}

void session_core::abort() noexcept {
  end(errc::closed, "aborted on this side");
  begin_closing();
}

void session_core::end_soon(std::error_code code, std::string reason) {
  doom_ = code;
  reason_ = std::move(reason);
  pump_later();
}

void session_core::end(std::error_code code, std::string reason) noexcept {
  if (ended()) return;
  const handle keep_alive(this);
  link_.reset();
  channel_.reset();
  tick_.stop();
  backstop_.stop();

  const bool by_us = code == errc::closed;
  const bool violated = code == errc::protocol_violation;
  const bool orderly = farewell_.delivered() && !violated;
  if (!orderly) {
    close_result_ = code;
    reason_ = std::move(reason);
  }
  const std::error_code outcome = peer_finished() && !by_us && !violated ? end_of_session() : code;
  if (!refusal_) refusal_ = outcome;
  log(orderly || by_us || !established_ ? log_level::debug : log_level::info, "session with {} ended: {}",
      peer_address_.text(), reason_);

  each_lane([&](message_lane& next) { next.out.fail(outcome); });
  transfers_.abandon(outcome);
  atomics_.abandon(outcome);
  each_lane([&](message_lane& next) { next.in.cut(outcome); });
  while (!closers_.empty()) complete(closers_.front(), closers_.front(), close_result_);

  buffers_.reset();
  frames().trim();
  seat_.session = {};
  inbox_emptied();
  runtime_->link_closed(*this, established_ && !orderly && !by_us);
  settlements_.release_all();
  if (opener_) std::exchange(opener_, nullptr)->on_not_opened(code, connection_data_);
  pump_.unlink();
  retry_.unlink();
}

void session_core::inbox_emptied() noexcept {
  bool empty = ended();
  each_lane([&empty](const message_lane& next) { empty = empty && next.in.empty(); });
  if (empty) seat_.windows = {};
}

bool session_core::failed_silently() const noexcept { return ended() && !peer_finished() && !seat_.windows; }

void session_core::begin_grace(session_part& part, cancellation type) {
  if (is_terminal(type) && !part.grace) part.grace = std::make_unique<grace_timer>(*this).release();
}

std::error_code session_core::conclude(session_part& part, std::error_code result) noexcept {
  const std::unique_ptr<grace_timer> grace(std::exchange(part.grace, nullptr));
  if (result == errc::closed) return grace ? cancelled() : result;
  if (result && result != cancelled() && result != end_of_session()) ++stats_.errors;
  return result;
}

session_stats session_core::snapshot() const noexcept {
  session_stats now = stats_;
  if (channel_) now.pinned_bytes = channel_->bytes_held();
  each_lane([&now](const message_lane& next) { now.pinned_bytes += next.out.pinned_bytes() + next.in.pinned_bytes(); });
  return now;
}

}  // namespace cofab::detail
