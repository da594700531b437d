// The queue of messages, and the operations that take from it. Those that are still on their way are in
// inbox_arrivals.cpp.
#include "session/inbox.hpp"

#include "session/gpu_sink.hpp"

namespace cofab::detail {

void inbox::release_large(message_block& block) noexcept {
  auto& large = static_cast<large_block&>(block);
  in_large_messages_ -= std::exchange(large.share, {}).amount();
  large.spare_share = {};
}

void inbox::drop_from(message_block*& link) noexcept {
  while (link) release_message(std::exchange(link, link->next));
  last_ = &link;
}

void inbox::return_window() noexcept {
  if (window_.advanced() == 0) advances_.clear();
  if (window_.owes()) context_.send(protocol::window{window_.take_owed()}, lane_);
}

message_ptr inbox::try_receive() {
  if (!receivers_.empty() || filling_ || handing_ || discarding_) return nullptr;
  while (first_ && first_->state == progress::dropped) pop();
  refused_to_poller_ = false;
  if (first_is_held()) return nullptr;
  if (has_whole()) return take_whole();
  arrival* const offer = offer_in_front();
  refused_to_poller_ = offer && grant(*offer);
  return nullptr;
}

void inbox::submit(wait_readable_operation& op) {
  waiters_.push_back(op);
  deliver();
  if (expected_size_ != 0) grant_early();
}

// Once the lane has ended, its reader must get to the end of it.
bool inbox::first_is_held() const noexcept {
  return gate_ && first_ && first_->large && !end_ &&
         gate_->holds_back(static_cast<large_block*>(first_)->tag, first_->size, first_->state == progress::whole);
}

void inbox::conclude(receive_operation& op, std::error_code result) noexcept {
  forget_sink(op);
  remove_receiver(op);
  context_.complete(op, result);
}

bool inbox::cancel(receive_operation& op, cancellation type) {
  if (&op == handing_) {
    handing_ = nullptr;
    context_.complete(op, cancelled());
    keep_from(op);
    deliver();
    return true;
  }
  if (&op == filling_) {
    // What has come moves to a buffer of our own. Writes may have reached any of it, or all.
    const arrival& coming = arrivals_.front();
    const bool exposed = coming.machine.now() == receiver_state::exposed;
    if (exposed && !is_final(type)) return false;
    if (exposed) rails_.close_all();
    // A final cancellation may pass max_received_bytes, by no more than the size of the region.
    if (move_to_buffer(*coming.block, exposed ? coming.block->size : coming.machine.filled(), is_final(type)))
      return false;
    if (exposed) context_.frames.write(protocol::grant{coming.machine.id(), 0, 0, 0}, lane_);
    stop_filling();
  }
  if (awaits_stores(op, type)) return true;
  conclude(op, cancelled());
  deliver();
  return true;
}

std::error_code inbox::move_to_buffer(message_block& block, std::size_t arrived, bool past_limit) {
  // When the program is ending, the region's memory may have gone, and nobody will read the message.
  const std::span<const std::byte> so_far(block.data, context_.owner.winding_down() ? 0 : arrived);
  const std::error_code refusal =
      give_buffer(static_cast<large_block&>(block), message_buffers::purpose::plain, past_limit);
  if (!refusal) protocol::writer(block.data).put_bytes(so_far);
  return refusal;
}

// The first message was to be this receive's, and may lie in its region.
void inbox::keep_from(receive_operation& op) {
  if (!op.has_region || first_->data != static_cast<receive_into_operation&>(op).into.bytes.data()) return;
  if (const std::error_code refusal = move_to_buffer(*first_, first_->size, true)) {
    arrivals_.clear();
    drop_from(first_);
    throw error(refusal, "there was no memory to keep the message of a cancelled receive");
  }
}

void inbox::leave_region() {
  if (filling_ && !cancel(*filling_, cancellation::abandon)) throw std::bad_alloc();
}

// Returns whether the first receiver is done with, so that the next may be served.
bool inbox::serve(receive_operation& op) {
  auto* const into = op.has_region ? static_cast<receive_into_operation*>(&op) : nullptr;
  if (into && into->sink && into->sink->cancelling) return false;
  if (into && first_->size > into->into.bytes.size()) {
    into->size = first_->size;
    conclude(op, errc::message_too_large);
    return true;
  }
  if (into && into->sink) return serve_into_gpu(*into);
  if (first_->state == progress::unfinished) {
    arrival* const offer = offer_in_front();
    if (!offer || (into && grant_into(*offer, *into))) return false;
    const std::error_code refusal = grant(*offer);
    if (refusal) conclude(op, refusal);
    return static_cast<bool>(refusal);
  }
  remove_receiver(op);
  hand_to(op);
  return false;
}

void inbox::deliver_to_waiting() {
  do {
    while (first_ && (first_->state == progress::dropped || (discarding_ && first_->state == progress::whole))) pop();
  } while (first_ && !discarding_ && !filling_ && !receivers_.empty() && serve(receivers_.front()));

  // The nth waiting receive is for the nth message, unless one ahead of it may turn its message down.
  for (arrival& coming : arrivals_) {
    if (with_regions_ != 0 || coming.place - taken_ >= receiver_count_ + (filling_ || handing_ ? 1 : 0)) break;
    if (coming.machine.now() == receiver_state::offered && grant(coming)) break;  // Those before it will make room.
  }

  // Otherwise a loop of try_receive and async_wait_readable would spin on a message that cannot be granted.
  if (arrival* const offer = !waiters_.empty() && std::exchange(refused_to_poller_, false) && !first_is_held()
                                 ? offer_in_front()
                                 : nullptr) {
    if (const std::error_code refusal = grant(*offer)) context_.complete_all(waiters_, refusal);
  }

  if (handing_) return;
  if (end_ && (!first_ || discarding_) && !filling_) {
    context_.complete_all(waiters_, end_);
    while (!receivers_.empty()) conclude(receivers_.front(), end_);
  } else if (first_ && receivers_.empty() && (first_->state == progress::whole || offer_in_front()) &&
             !first_is_held()) {
    context_.complete_all(waiters_, {});
  }
}

void inbox::finish(std::error_code reason) {
  if (!end_) end_ = reason;
  deliver();
}

void inbox::cut(std::error_code reason) {
  if (filling_) stop_filling();
  if (first_ && first_->state == progress::unfinished) halt_sink();
  early_.reset();
  arrivals_.clear();
  message_block** link = &first_;
  while (*link && (*link)->state != progress::unfinished) link = &(*link)->next;
  drop_from(*link);
  finish(reason);
}

}  // namespace cofab::detail
