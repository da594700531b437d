#include "session/outbox.hpp"

#include "session/session_core.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

constexpr std::size_t piece_header_size = protocol::record_header_size + sizeof(std::uint64_t);

}  // namespace

bool outbox::fits_one_frame(std::size_t size) const noexcept {
  return size <= session_.channel().capacity() - protocol::record_header_size &&
         size <= protocol::eager_limit(window_.size());
}

bool outbox::copy_whole(std::span<const std::byte> bytes) {
  if (!fits_one_frame(bytes.size()) || !window_.admits(bytes.size())) return false;
  if (!session_.channel().try_write(protocol::whole{bytes}, lane_)) return false;
  window_.charge(bytes.size());
  session_.count_sent(bytes.size());
  session_.message_written();
  return true;
}

void outbox::submit(send_operation& op) {
  if (idle() && copy_whole(op.bytes)) return session_.complete(op, op, {});
  op.cancel = &cancel;
  const bool first = queued_.empty();
  queued_.push_back(op);
  if (first) pump();
}

void outbox::pump() {
  if (idle()) return;
  bool flowing = stream_all();
  while (flowing && !queued_.empty()) flowing = begin(queued_.front()) && stream_all();
  if (!flowing && !stalled_) ++session_.stats().credit_stalls;
  stalled_ = !flowing;
  complete_finished();
}

bool outbox::begin(send_operation& op) {
  const std::size_t size = op.bytes.size();
  if (fits_one_frame(size)) {
    op.done = copy_whole(op.bytes);
    if (!op.done) return false;
    started_.push_back(op);
    // A notice whose write was cancelled must not wait for earlier sends while its grace runs out.
    if (op.grace) session_.complete(op, op, {});
    return true;
  }
  const bool eager = size <= protocol::eager_limit(window_.size());
  const std::size_t charged = eager ? size : 0;
  if (unfinished_.size() == protocol::max_unfinished || !window_.admits(charged)) return false;
  frame_channel& channel = session_.channel();
  if (eager ? !channel.try_write(protocol::announce{next_id_, size}, lane_)
            : !channel.try_write(protocol::offer{next_id_, size}, lane_)) {
    return false;
  }
  window_.charge(charged);
  started_.push_back(op);
  unfinished_.push_back(
      std::make_unique<outgoing>(*this, op, next_id_++, eager ? outgoing::stage::streaming : outgoing::stage::offered));
  if (!eager) session_.message_written();
  session_.pump_later();
  return true;
}

bool outbox::stream_all() {
  for (std::size_t index = 0; index < unfinished_.size();) {
    outgoing& next = *unfinished_[index];
    if (next.state != outgoing::stage::streaming) {
      ++index;
    } else if (stream(next)) {
      finish(next, {});
      session_.message_written();
    } else {
      return false;
    }
  }
  return true;
}

bool outbox::stream(outgoing& message) {
  frame_channel& channel = session_.channel();
  while (message.streamed < message.op.bytes.size()) {
    const std::size_t room = channel.room() > piece_header_size ? channel.room() : channel.capacity();
    const auto rest = message.op.bytes.subspan(message.streamed);
    const auto part = rest.first(std::min(rest.size(), room - piece_header_size));
    if (!channel.try_write(protocol::piece{message.id, part}, lane_)) return false;
    message.streamed += part.size();
    session_.note_progress();
    session_.pump_later();
  }
  return true;
}

// An answer can cross our withdrawal, so one for a message that is gone is no fault.
outbox::outgoing* outbox::find_offered(std::uint64_t id) {
  if (id >= next_id_) throw protocol::violation("it answered an offer that was never made");
  const auto found = std::ranges::find(unfinished_, id, &outgoing::id);
  if (found == unfinished_.end()) return nullptr;
  if ((*found)->state != outgoing::stage::offered) throw protocol::violation("it answered an offer twice");
  session_.note_progress();
  return found->get();
}

void outbox::on_record(const protocol::grant& record) {
  outgoing* const message = find_offered(record.id);
  if (!message) return;
  message->state = outgoing::stage::streaming;
  if (record.writable == 0) return;
  try {
    message->source = session_.books().pin(session_.nic(), message->op.bytes, {});
  } catch (const error& failure) {
    return log(log_level::debug, "a message goes through frames: {}", failure.what());
  }
  message->state = outgoing::stage::writing;
  message->target = record;
  session_.rma().submit(*message, transfers::queue::messages);
}

void outbox::on_record(const protocol::decline& record) {
  if (outgoing* const message = find_offered(record.number)) finish(*message, end_of_session());
  complete_finished();
}

void outbox::on_record(const protocol::window& record) {
  window_.refund(record.number);
  if (record.number != 0) session_.note_progress();
}

void outbox::finish(outgoing& message, std::error_code result) {
  send_operation& op = message.op;
  std::erase_if(unfinished_, [&message](const auto& next) { return next.get() == &message; });
  if (result) return session_.complete(op, op, result);
  op.done = true;
  session_.count_sent(op.bytes.size());
}

void outbox::complete_finished() {
  while (!started_.empty() && started_.front().done) session_.complete(started_.front(), started_.front(), {});
}

void outbox::cancel(operation& base, cancellation type) {
  auto& op = static_cast<send_operation&>(base);
  auto& session = op.session.as<session_core>();
  outbox& self = session.lane(op.lane).out;
  const auto found = std::ranges::find_if(self.unfinished_, [&op](const auto& next) { return &next->op == &op; });
  if (found != self.unfinished_.end() && (*found)->started()) return session.begin_grace(op, type);
  if (op.committed && !op.done && !is_terminal(type)) return;
  if (found == self.unfinished_.end()) {
    session.complete(op, op, op.done ? std::error_code() : cancelled());
  } else {
    session.send_control(protocol::withdraw{(*found)->id}, op.lane);
    self.finish(**found, cancelled());
  }
  self.complete_finished();
  session.pump_later();
}

void outbox::fail(std::error_code reason) {
  std::erase_if(unfinished_, [](const auto& next) { return !next->started(); });
  list<send_operation> ending;
  ending.splice(started_);
  for (const auto& held : unfinished_) started_.push_back(held->op);
  ending.splice(queued_);
  while (!ending.empty()) {
    send_operation& op = ending.front();
    // What was sent before an orderly close reaches the peer's runtime, whatever became of the sends ahead of it.
    session_.complete(op, op, op.done && reason == end_of_session() ? std::error_code() : reason);
  }
}

std::size_t outbox::pinned_bytes() const noexcept {
  std::size_t total = 0;
  for (const auto& message : unfinished_) total += message->source.share.amount();
  return total;
}

transfer_job::segment outbox::outgoing::at(std::size_t /*index*/) {
  return {{const_cast<std::byte*>(op.bytes.data()), op.bytes.size(), source.descriptor()}, target.address, target.key};
}

void outbox::outgoing::on_posted() { box_.session_.send_control(protocol::landed{id}, box_.lane_); }

void outbox::outgoing::on_finished(std::error_code result) {
  outbox& box = box_;

  box.finish(*this, result);
  box.complete_finished();
}

}  // namespace cofab::detail
