#include "session/inbox.hpp"

#include "session/session_core.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

template <class Operation>
void cancel_waiting(operation& base, cancellation /*type*/) {
  auto& op = static_cast<Operation&>(base);
  op.session.template as<session_core>().complete(op, op, cancelled());
}

}  // namespace

void inbox::append(message_ptr block) noexcept {
  *last_ = block.release();
  last_ = &(*last_)->next;
}

message_ptr inbox::pop() {
  message_ptr block(std::exchange(first_, first_->next));
  if (!first_) last_ = &first_;
  if (block->large) share_of(*block) = {};
  window_.release(block->large ? 0 : block->size);
  if (window_.return_due()) return_window();
  if (!first_ && end_) session_.inbox_emptied();
  return block;
}

message_ptr inbox::pop_whole() {
  while (first_ && first_->state == progress::dropped) pop();
  if (!first_ || first_->state != progress::whole || discarding_) return nullptr;
  session_.count_received(first_->size);
  return pop();
}

void inbox::drop_from(message_block*& link) noexcept {
  while (link) release_message(std::exchange(link, link->next));
  last_ = &link;
}

void inbox::return_window() {
  if (window_.owes()) session_.send_control(protocol::window{window_.take_owed()}, lane_);
}

message_ptr inbox::try_receive() {
  if (!receivers_.empty()) return nullptr;
  message_ptr block = pop_whole();
  refused_to_poller_ = !block && first_ && first_->state == progress::offered && grant(*first_);
  return block;
}

void inbox::submit(receive_operation& op) {
  if (receivers_.empty()) {
    if (message_ptr block = pop_whole()) {
      op.value = hand_over(std::move(block));
      return session_.complete(op, op, {});
    }
  }
  op.cancel = &cancel_waiting<receive_operation>;
  receivers_.push_back(op);
  if (first_ || end_) deliver();
}

void inbox::submit(wait_readable_operation& op) {
  op.cancel = &cancel_waiting<wait_readable_operation>;
  waiters_.push_back(op);
  deliver();
}

void inbox::deliver() {
  while (first_ && !receivers_.empty()) {
    message_ptr block = pop_whole();
    if (!block) break;
    receive_operation& op = receivers_.front();
    op.value = hand_over(std::move(block));
    session_.complete(op, op, {});
  }
  if (!first_ && !end_) return;
  while (first_ && (first_->state == progress::dropped || (discarding_ && first_->state == progress::whole))) pop();
  if (!arrivals_.empty()) grant_for_receivers();

  // Otherwise a loop of try_receive and async_wait_readable would spin on a message that cannot be granted.
  if (!waiters_.empty() && std::exchange(refused_to_poller_, false) && first_ && first_->state == progress::offered) {
    const std::error_code refusal = grant(*first_);
    while (refusal && !waiters_.empty()) session_.complete(waiters_.front(), waiters_.front(), refusal);
  }

  const bool over = end_ && (!first_ || discarding_);
  const bool readable = first_ && first_->state != progress::arriving && receivers_.empty();
  while ((over || readable) && !waiters_.empty()) {
    session_.complete(waiters_.front(), waiters_.front(), over ? end_ : std::error_code());
  }
  while (over && !receivers_.empty()) session_.complete(receivers_.front(), receivers_.front(), end_);
}

// The nth waiting receive is for the nth message.
void inbox::grant_for_receivers() {
  message_block* block = first_;
  for (auto receiver = receivers_.begin(); block && receiver != receivers_.end();) {
    receive_operation& op = *receiver;
    if (block->state == progress::offered) {
      if (const std::error_code refusal = grant(*block)) {
        if (block != first_) return;  // Those before it will free what they hold.
        ++receiver;
        session_.complete(op, op, refusal);
        continue;
      }
    }
    if (block->state != progress::dropped) ++receiver;
    block = block->next;
  }
}

std::error_code inbox::grant(message_block& offer) {
  arrival& coming = *std::ranges::find(arrivals_, &offer, &arrival::block);
  budget::ticket share = session_.runtime().received_bytes().take(offer.size);
  if (!share) return errc::limit_reached;
  try {
    session_.buffers().fill(offer);
  } catch (const error& failure) {
    return failure.code();
  }
  share_of(offer) = std::move(share);
  offer.state = progress::arriving;
  protocol::grant record{.id = coming.id, .key = 0, .address = 0, .writable = 0};
  try {
    coming.exposure = session_.books().pin(session_.nic(), {offer.data, offer.size}, {.remote_write = true});
    record = {coming.id, coming.exposure.registered->key, coming.exposure.registered->base, 1};
  } catch (const error& failure) {
    log(log_level::debug, "a message comes through frames: {}", failure.what());
  }
  session_.send_control(record, lane_);
  return {};
}

void inbox::check_size(std::uint64_t size) const {
  if (size > session_.max_message_size()) throw protocol::violation("it sent a message larger than agreed");
}

void inbox::on_record(const protocol::whole& record) {
  check_size(record.payload.size());
  window_.admit(record.payload.size());
  message_ptr block = allocate_message(record.payload.size());
  protocol::writer(block->data).put_bytes(record.payload);
  append(std::move(block));
}

void inbox::begin_arrival(std::uint64_t id, message_ptr block) {
  if (id != next_id_++ || block->size == 0)
    throw protocol::violation("it began a message out of turn, or an empty one in pieces");
  if (arrivals_.size() == protocol::max_unfinished) throw protocol::violation("it has too many messages unfinished");
  arrivals_.push_back({.id = id, .block = block.get(), .exposure = {}});
  append(std::move(block));
}

void inbox::on_record(const protocol::announce& record) {
  check_size(record.size);
  window_.admit(record.size);
  message_ptr block = allocate_message(record.size);
  block->state = progress::arriving;
  begin_arrival(record.id, std::move(block));
}

void inbox::on_record(const protocol::offer& record) {
  check_size(record.size);
  window_.admit(0);
  begin_arrival(record.id, allocate_offer(record.size));
  if (discarding_) discard();
}

inbox::arrival_list::iterator inbox::find_arriving(std::uint64_t id) {
  const auto found = std::ranges::find(arrivals_, id, &arrival::id);
  if (found == arrivals_.end() || found->block->state != progress::arriving) {
    throw protocol::violation("it sent part of a message that is not on its way");
  }
  return found;
}

void inbox::end_arrival(arrival_list::iterator which, progress outcome) {
  which->block->state = outcome;
  arrivals_.erase(which);
}

void inbox::on_record(const protocol::piece& record) {
  const auto coming = find_arriving(record.id);
  if (record.payload.size() > coming->block->size - coming->filled)
    throw protocol::violation("it overfilled a message");
  coming->exposure = {};  // The sender could not register its side.
  protocol::writer(coming->block->data + coming->filled).put_bytes(record.payload);
  coming->filled += record.payload.size();
  if (coming->filled == coming->block->size) end_arrival(coming, progress::whole);
}

void inbox::on_record(const protocol::landed& record) {
  const auto coming = find_arriving(record.number);
  if (!coming->exposure.registered) throw protocol::violation("it claims to have written a message that it could not");
  end_arrival(coming, progress::whole);
}

void inbox::on_record(const protocol::withdraw& record) {
  if (record.number >= next_id_) throw protocol::violation("it withdrew a message that it never began");
  const auto found = std::ranges::find(arrivals_, record.number, &arrival::id);
  if (found == arrivals_.end()) return;  // It crossed our decline.
  message_block& block = *found->block;
  end_arrival(found, progress::dropped);
  if (block.large) release_buffer(block);
}

void inbox::discard() {
  discarding_ = true;
  end_ = errc::closed;
  for (std::size_t index = arrivals_.size(); index-- > 0;) {
    if (arrivals_[index].block->state != progress::offered) continue;
    session_.send_control(protocol::decline{arrivals_[index].id}, lane_);
    end_arrival(arrivals_.begin() + static_cast<std::ptrdiff_t>(index), progress::dropped);
  }
  deliver();
}

void inbox::finish(std::error_code reason) {
  if (!end_) end_ = reason;
  deliver();
}

void inbox::cut(std::error_code reason) {
  arrivals_.clear();
  message_block** link = &first_;
  while (*link && ((*link)->state == progress::whole || (*link)->state == progress::dropped)) link = &(*link)->next;
  drop_from(*link);
  finish(reason);
}

std::size_t inbox::pinned_bytes() const noexcept {
  std::size_t total = 0;
  for (const arrival& coming : arrivals_) total += coming.exposure.share.amount();
  return total;
}

}  // namespace cofab::detail
