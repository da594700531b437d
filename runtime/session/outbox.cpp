#include "session/outbox.hpp"

#include "memory/region_state.hpp"
#include "support/log.hpp"
#include "support/marks.hpp"

namespace cofab::detail {
namespace {

using sender_state = protocol::message_sender::state;

void gather(const send_operation& op, std::byte* into) noexcept {
  protocol::writer out(into);
  for (const std::span<const std::byte> part : op.parts()) out.put_bytes(part);
}

}  // namespace

void outbox::enqueue(send_operation& op) {
  const bool first = queued_.empty();
  op.follows = writes_started_;
  queued_.push_back(op);
  if (first) pump();
  if (!idle()) context_.wake();  // So that it is watched.
}

void outbox::confirm() {
  if (std::byte* const place = context_.frames.try_reserve(protocol::encoded_size(protocol::window{})))
    protocol::encode(protocol::window{confirming_->take_owed()}, lane_, place);
}

void outbox::submit_notice(transfer_operation& op) {
  auto place = queued_.begin();
  while (place != queued_.end() && (*place).follows <= op.follows) ++place;
  op.unlink();
  op.order.unlink();
  queued_.insert(place, op);
  pump();
}

bool outbox::follows_writes(const send_operation& op) noexcept {
  if (writes_.empty() || writes_.front().number > op.follows || context_.is_for_calls(lane_)) return false;
  return writes_.front().awaited = true;
}

bool outbox::awaits_reader() const noexcept {
  const auto offered = [](const auto& next) { return next->machine.now() == sender_state::offered; };
  if (std::ranges::any_of(unfinished_, offered)) return true;
  if (queued_.empty()) return false;
  const std::size_t size = queued_.front().size;
  return !window_.admits(size <= protocol::eager_limit(window_.size()) ? size : 0);
}

void outbox::pump() {
  if (idle()) return;
  if (!sources_.empty()) pump_sources();
  bool flowing = stream_all();
  while (flowing && !queued_.empty() && !follows_writes(queued_.front()) &&
         !(queued_.front().source && awaits_gpu(queued_.front())))
    flowing = begin(queued_.front()) && stream_all();
  if (!flowing && !stalled_) ++context_.stats.credit_stalls;
  stalled_ = !flowing;
  complete_finished();
}

void outbox::tick() {
  if (failure_) return;
  const auto granted = [](const auto& next) { return next->machine.now() != sender_state::offered; };
  if (const auto found = std::ranges::find_if(unfinished_, granted); found != unfinished_.end())
    context_.frames.write(protocol::piece{(*found)->machine.id(), {}}, lane_);
}

bool outbox::begin(send_operation& op) {
  if (op.size <= largest_whole_) {
    op.done = write_whole(op.size, [&op](std::byte* place) { gather(op, place); });
    if (!op.done) return false;
    started_.push_back(op);
    if (op.source) forget_source(op);
    // A notice whose write was cancelled must not wait for earlier sends while its grace runs out.
    if (op.grace) context_.complete(op);
    return true;
  }
  const auto open = [&](const auto& record, std::size_t charged) {
    if (unfinished_.size() == protocol::max_unfinished || !window_.admits(charged)) return false;
    if (!context_.frames.try_write(record, lane_)) return false;
    window_.charge(charged);
    ++next_id_;
    unfinished_.push_back(std::make_unique<outgoing>(*this, op, protocol::message_sender(record)));
    started_.push_back(op);
    // Behind other large messages, an offer can wait to share the frame that ends one of them.
    if (charged == 0 && rma_.idle()) context_.frames.note_departure();
    use_early_grant(*unfinished_.back());
    return true;
  };
  return op.size <= protocol::eager_limit(window_.size()) ? open(protocol::announce{next_id_, op.size}, op.size)
                                                          : open(protocol::offer{next_id_, op.size, op.tag}, 0);
}

// Whether it fits or not, an early grant ends with the message that takes its id.
void outbox::use_early_grant(outgoing& message) {
  const std::optional<protocol::early_grant> granted = std::exchange(early_grant_, std::nullopt);
  message.places = std::exchange(early_places_, {});
  if (granted) on_record(*granted);
}

void outbox::return_early_grant() {
  if (!std::exchange(early_grant_, std::nullopt)) return;
  mark<"an early grant is returned unused">();
  early_places_.clear();
  context_.frames.write(protocol::withdraw{next_id_++}, lane_);
}

bool outbox::stream_all() {
  bool flowing = true;
  for (std::size_t index = 0; index < unfinished_.size();) {
    outgoing& next = *unfinished_[index];
    if (next.machine.now() == sender_state::writing) next.follow_landing();
    if (next.machine.now() == sender_state::streaming && flowing) flowing = next.stream();
    if (next.machine.left() == 0) {
      count_sent(next.op.size);
      finish(next, {});
    } else {
      ++index;
    }
  }
  return flowing;
}

// An answer can cross our withdrawal, so one for a message that is gone is no fault.
outbox::outgoing* outbox::find_answered(std::uint64_t id) {
  if (id >= next_id_) throw protocol::violation("it answered an offer that was never made");
  const auto found = std::ranges::find_if(unfinished_, [id](const auto& next) { return next->machine.id() == id; });
  context_.wake();
  if (found == unfinished_.end()) return nullptr;
  context_.note_progress();
  moved_ = true;
  return found->get();
}

void outbox::on_record(const protocol::grant& record) {
  outgoing* const message = find_answered(record.id);
  if (!message) return;
  if (!message->machine.heard(record)) {
    mark<"a receiver takes back the place that it granted">();
    if (message->machine.now() == sender_state::writing) message->stop(no_rail);
    return;
  }
  message->places.push_back({context_.terms().peer.nic, record.key, record.address});
  if (message->machine.now() == sender_state::granted) message->machine.begin(message->prepare());
  if (message->machine.now() == sender_state::writing) rma_.submit(*message, transfers::queue::messages);
}

void outbox::on_record(const protocol::early_grant& record) {
  if (record.id == next_id_) return (void)(early_grant_ = record);
  outgoing* const message = find_answered(record.id);
  if (!message) return;
  if (message->machine.is_granted_by(record))
    return on_record(protocol::grant{record.id, record.key, record.address, 1});
  mark<"an early grant does not fit its message">();
  message->places.clear();
}

void outbox::on_record(const protocol::grant_key& record) {
  place_list* places = &early_places_;
  if (record.id != next_id_) {
    outgoing* const message = find_answered(record.id);
    if (!message) return;
    places = &message->places;
  }
  if (places->size() > 2 * protocol::most_rails) throw protocol::violation("it granted too many keys");
  places->push_back({record.nic, record.key, record.address});
}

void outbox::on_record(const protocol::decline& record) {
  outgoing* const message = find_answered(record.number);
  if (!message) return;
  message->machine.heard(record);
  finish(*message, end_of_session());
}

void outbox::on_record(const protocol::window& record) {
  window_.refund(record.number);
  if (record.number != 0) context_.note_progress();
  moved_ = true;
  if (window_.settled()) sent_when_settled_ = context_.stats.messages_sent;
  if (!idle()) context_.wake();
}

void outbox::finish(outgoing& message, std::error_code result) noexcept {
  send_operation& op = message.op;
  std::erase_if(unfinished_, [&message](const auto& next) { return next.get() == &message; });
  op.done = !result;
  if (op.source) forget_source(op);
  if (result) context_.complete(op, result);
}

void outbox::conclude(send_operation& op, std::error_code result) noexcept {
  if (op.source) forget_source(op);
  context_.complete(op, result);
}

outbox::outgoing* outbox::find_unfinished(const send_operation& op) const noexcept {
  const auto found = std::ranges::find_if(unfinished_, [&op](const auto& next) { return &next->op == &op; });
  return found == unfinished_.end() ? nullptr : found->get();
}

void outbox::withdraw(outgoing& message, std::error_code result) noexcept {
  const protocol::withdraw record{message.machine.id()};
  finish(message, result);
  context_.send(record, lane_);
}

void outbox::complete_finished() noexcept {
  while (!started_.empty() && started_.front().done) context_.complete(started_.front());
}

bool outbox::cancel(send_operation& op, cancellation type) {
  outgoing* const found = find_unfinished(op);
  if (op.committed && !op.done && !is_terminal(type)) return true;
  if (op.source && awaits_loads(op, type)) return true;
  if (found && found->machine.now() == sender_state::writing) return rma_.cancel(*found, type);
  context_.wake();
  found ? withdraw(*found, cancelled()) : conclude(op, op.done ? std::error_code() : cancelled());
  complete_finished();
  return true;
}

// With no `first`, all of them.
std::size_t outbox::withdraw_from(const send_operation* first, std::error_code reason) noexcept {
  std::size_t count = 0;
  for (; !queued_.empty(); ++count) {
    send_operation& last = queued_.back();
    conclude(last, reason);
    if (&last == first) return count + 1;
  }
  for (std::size_t index = unfinished_.size(); index-- > 0;) {
    const bool is_first = &unfinished_[index]->op == first;
    if (!unfinished_[index]->held()) {
      withdraw(*unfinished_[index], reason);
      ++count;
    }
    if (is_first) break;
  }
  complete_finished();
  return count;
}

std::size_t outbox::keep_only_owned() noexcept {
  const send_operation* first = nullptr;
  for (const auto& next : unfinished_) {
    if (!first && !next->op.owns_bytes) first = &next->op;
  }
  for (const send_operation& next : queued_) {
    if (!first && (!next.owns_bytes || follows_writes(next))) first = &next;
  }
  cut_ = first && !context_.is_for_calls(lane_);
  const std::size_t count = first ? withdraw_from(first, errc::closed) : 0;
  return cut_ ? count : 0;
}

void outbox::report_cut() {
  if (std::exchange(cut_, false)) context_.frames.write(protocol::cut_short{}, lane_);
}

std::size_t outbox::pending() noexcept {
  std::size_t count = unfinished_.size();
  for ([[maybe_unused]] const send_operation& next : queued_) ++count;
  return count;
}

void outbox::fail(std::error_code reason) noexcept {
  failure_ = reason;
  std::erase_if(unfinished_, [](const auto& next) { return !next->held(); });
  list<send_operation> ending;
  ending.splice(started_);
  for (const auto& held : unfinished_) started_.push_back(held->op);
  ending.splice(queued_);
  while (!ending.empty()) {
    send_operation& op = ending.front();
    // What was sent before an orderly close reaches the peer's runtime, whatever became of the sends ahead of it.
    conclude(op, op.done && reason == end_of_session() ? std::error_code() : reason);
  }
}

std::size_t outbox::pinned_bytes() const noexcept {
  std::size_t total = 0;
  for (const auto& message : unfinished_) {
    for (const pinned& part : message->in_place) total += part.share.amount();
  }
  return total;
}

bool outbox::outgoing::stream() {
  session_context& context = box_.context_;
  while (machine.left() != 0) {
    const std::size_t offset = op.size - machine.left();
    while (offset == before_ + op.parts()[part_].size()) before_ += op.parts()[part_++].size();
    const protocol::piece rest{machine.id(),
                               op.source ? loaded_from(offset) : op.parts()[part_].subspan(offset - before_)};
    if (rest.payload.empty()) return true;
    const std::size_t taken = context.frames.write_part(rest, box_.lane_);
    if (taken == 0) return false;
    machine.streamed(taken);
    context.note_progress();
  }
  return true;
}

bool outbox::outgoing::prepare() {
  session_context& context = box_.context_;
  if (!box_.rma_.rails.allowed() || box_.rma_.rails.retired()) return false;
  if (op.source) return prepare_from_gpu();
  if (!context.rail_traits().registers_local_memory || op.registered) return true;
  if (op.size > largest_copied_message) {
    // Registering many small parts takes longer than copying them into frames.
    constexpr std::size_t smallest_mean_part = std::size_t{64} << 10U;
    if (op.size / op.parts().size() >= smallest_mean_part) in_place.resize(op.parts().size());
    return !in_place.empty();
  }
  try {
    message_buffers::buffer taken = context.buffers().take(op.size, message_buffers::purpose::source);
    if (!taken.registered()) return false;
    copy_ = std::move(taken);
  } catch (const error& failure) {
    log(log_level::debug, "a message goes through frames: {}", failure.what());
    return false;
  }
  gather(op, copy_.data());
  return true;
}

transfer_job::segment outbox::outgoing::at(std::size_t index, nic_pair nics) {
  registry& memory = *box_.context_.memory;
  const auto place = std::ranges::find(places, nics.theirs, &protocol::nic_key::nic);
  if (place == places.end()) raise(no_rail, "a rail was opened after the message was granted");
  if (op.source) return from_gpu(index, nics, *place);
  if (copy_.data())
    return {{copy_.data(), op.size, memory.extend(*copy_.registered(), nics.ours).local_key}, place->base, place->key};
  // A refused or lost post is built again, from a part that we have passed.
  while (part_ < index) before_ += op.parts()[part_++].size();
  while (part_ > index) before_ -= op.parts()[--part_].size();
  const std::span<const std::byte> part = op.parts()[index];
  void* local_key = op.registered ? op.registered->state->local_key(nics.ours, false) : nullptr;
  if (!in_place.empty() && !part.empty()) {
    if (!in_place[index].registered) in_place[index] = memory.pin(box_.context_.terms().rail_nic, part, {});
    local_key = memory.extend(in_place[index], nics.ours).local_key;
  }
  return {{const_cast<std::byte*>(part.data()), part.size(), local_key}, place->base + before_, place->key};
}

// The peer is told only now, since writes on different rails land in any order.
void outbox::outgoing::on_finished(std::error_code result) noexcept {
  outbox& box = box_;
  session_context& context = box.context_;
  if (box.failure_) {
    box.finish(*this, result ? result : box.failure_);
  } else if (!result) {
    context.send(protocol::landed{machine.id()}, box.lane_);
    ++context.stats.messages_sent;
    context.stats.bytes_sent += op.size;
    if (is_direct_) context.stats.gpu_bytes_direct += op.size;
    box.finish(*this, {});
  } else if (result == cancelled()) {
    if (!awaits_loads()) box.withdraw(*this, result);
  } else {
    mark<"a large message falls back to pieces">();
    machine.fall_back();
    part_ = before_ = 0;
    if (op.source) op.source->rewind();
  }
  box.complete_finished();
  context.wake();
}

}  // namespace cofab::detail
