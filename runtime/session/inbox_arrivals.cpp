// An inbox's messages that are on their way: where their bytes go, and when they are whole.
#include "session/inbox.hpp"

#include "support/log.hpp"
#include "support/marks.hpp"

namespace cofab::detail {

using protocol::violation;

void inbox::begin_arrival(protocol::message_receiver machine, message_ptr block) {
  if (machine.id() != next_id_++ || block->size == 0)
    throw violation("it began a message out of turn, or an empty one in pieces");
  if (arrivals_.size() == protocol::max_unfinished) throw violation("it has too many messages unfinished");
  block->state = progress::unfinished;
  arrivals_.push_back({machine, block.get(), appended_});
  append(std::move(block));
}

void inbox::on_record(const protocol::announce& record) {
  check_size(record.size);
  window_.admit(record.size);
  early_.reset();
  expected_size_ = 0;
  begin_arrival(protocol::message_receiver(record), allocate_message(record.size));
}

void inbox::on_record(const protocol::offer& record) {
  check_size(record.size);
  window_.admit(0);
  begin_arrival(protocol::message_receiver(record), allocate_offer(record.size, record.tag));
  if (const auto early = std::move(early_); early && early->terms.fits(record.size)) {
    mark<"a message uses an early grant">();
    auto& block = static_cast<large_block&>(*arrivals_.back().block);
    in_large_messages_ += early->share.amount();
    block.share = std::move(early->share);
    block.spare_share = std::move(early->spare_share);
    block.buffer = std::move(early->buffer);
    block.data = block.buffer.data();
    (void)arrivals_.back().machine.accept({{early->terms.key, early->terms.address}});
  }
  if (discarding_) discard();
}

inbox::arrival* inbox::offer_in_front() noexcept {
  if (!first_ || first_->state != progress::unfinished) return nullptr;
  assert(arrivals_.front().block == first_);
  return arrivals_.front().machine.now() == receiver_state::offered ? &arrivals_.front() : nullptr;
}

std::error_code inbox::give_buffer(large_block& block, message_buffers::purpose use, bool past_limit) {
  budget::ticket share = context_.received_bytes.take(block.size);
  if (!share && !past_limit) return errc::limit_reached;
  try {
    block.buffer = context_.buffers().take(block.size, use);
  } catch (const error& failure) {
    return failure.code();
  } catch (const std::bad_alloc&) {
    return errc::out_of_resources;
  }
  in_large_messages_ += share.amount();
  block.share = std::move(share);
  block.data = block.buffer.data();
  return {};
}

std::error_code inbox::grant(arrival& offer, bool with_progress) {
  using enum message_buffers::purpose;
  auto& block = static_cast<large_block&>(*offer.block);
  const std::error_code refusal = give_buffer(block, rails_.allowed() ? exposed : plain);
  if (!refusal) accept(offer, block.buffer.registered(), with_progress);
  return refusal;
}

// Returns false where a copy from a buffer that is registered already costs less.
bool inbox::grant_into(arrival& offer, receive_into_operation& op) {
  const std::span<std::byte> memory = op.into.bytes.first(offer.block->size);
  if (rails_.allowed() && context_.rail_traits().registration_pins && memory.size() <= largest_copied_message)
    return false;
  try {
    if (rails_.allowed())
      filling_exposure_ = context_.memory->pin(context_.terms().nic, memory, {.remote_write = true});
  } catch (const error& failure) {
    log(log_level::debug, "a message comes through frames: {}", failure.what());
  }
  remove_receiver(op);
  filling_ = &op;
  offer.block->data = memory.data();
  accept(offer, filling_exposure_.registered ? &filling_exposure_ : nullptr);
  return true;
}

void inbox::accept(arrival& offer, pinned* exposed, bool with_progress) {
  if (!exposed) return context_.frames.write(offer.machine.accept(std::nullopt), lane_);
  grant_other_nics(offer.machine.id(), *exposed);
  const registration& first = *exposed->registered;
  context_.frames.write(offer.machine.accept({{first.key, first.base}}, with_progress), lane_);
}

void inbox::grant_other_nics(std::uint64_t id, pinned& exposed) {
  const agreed_terms& terms = context_.terms();
  const auto grant_on = [&](std::uint32_t nic) {
    if (nic == terms.nic) return;
    const registration& other = context_.memory->extend(exposed, nic);
    context_.frames.write(protocol::grant_key{id, other.key, other.base, nic}, lane_);
  };
  try {
    grant_on(terms.rail_nic);
    for (const auto& next : rails_.all()) {
      if (next->nics.ours != terms.rail_nic) grant_on(next->nics.ours);
    }
  } catch (const error& failure) {
    log(log_level::debug, "a message may come through frames: {}", failure.what());
  }
}

// A program that waits again after a large message is likely to get another of that size, whose sender then need not
// wait for a round trip. It is only a guess, so it takes no memory that something else could need.
void inbox::grant_early() {
  if (early_ || first_ || end_ || with_regions_ != 0 || rails_.retired()) return;
  const std::size_t size = std::exchange(expected_size_, 0);
  if (gate_ && !gate_->has_room_to_spare()) return;
  budget& received = context_.received_bytes;
  if (received.used() + size + context_.config.max_message_size > received.limit()) return;
  if (!context_.memory->can_spare(context_.terms().rail_nic, size)) return;
  auto made = std::make_unique<early_place>(
      early_place{{}, {}, received.take(size), context_.memory->spare_bytes().take(size)});
  if (!made->share || !made->spare_share) return;
  try {
    made->buffer = context_.buffers().take(size, message_buffers::purpose::exposed);
  } catch (const error& failure) {
    log(log_level::debug, "no early grant is made: {}", failure.what());
  }
  pinned* const exposed = made->buffer.registered();
  if (!exposed) return;
  made->terms = {next_id_, exposed->registered->key, exposed->registered->base, size};
  early_ = std::move(made);
  grant_other_nics(next_id_, *exposed);
  context_.frames.write(early_->terms, lane_);
}

bool inbox::is_fetching() const noexcept {
  const auto granted = [](const arrival& next) { return next.machine.now() != receiver_state::offered; };
  return next_size() != 0 || std::ranges::any_of(arrivals_, granted);
}

// The receive is first in line again.
void inbox::stop_filling() noexcept {
  filling_exposure_ = {};
  add_receiver(*std::exchange(filling_, nullptr), true);
}

inbox::arrival_list::iterator inbox::find_arrival(std::uint64_t id) noexcept {
  return std::ranges::find_if(arrivals_, [id](const arrival& next) { return next.machine.id() == id; });
}

inbox::arrival_list::iterator inbox::require_arrival(std::uint64_t id) {
  const auto found = find_arrival(id);
  if (found == arrivals_.end()) protocol::message_receiver::refuse_part();
  return found;
}

void inbox::on_record(const protocol::piece& record) {
  const auto coming = require_arrival(record.id);
  stalled_ = {};
  const std::size_t offset = coming->machine.heard(record);
  protocol::writer(coming->block->data + offset).put_bytes(record.payload);
  if (coming->machine.now() == receiver_state::whole) end_arrival(coming, progress::whole);
}

void inbox::on_record(const protocol::part_landed& record) { require_arrival(record.id)->machine.heard(record); }

void inbox::on_record(const protocol::landed& record) {
  const auto coming = require_arrival(record.number);
  coming->machine.heard(record);
  const message_block& block = *coming->block;
  const bool in_own_buffer = static_cast<const large_block&>(block).buffer.data() != nullptr;
  const bool may_guess = in_own_buffer && block.size <= largest_copied_message && lane_ != protocol::reply_lane;
  expected_size_ = may_guess ? block.size : 0;
  end_arrival(coming, progress::whole);
}

void inbox::on_record(const protocol::withdraw& record) {
  if (early_ && record.number == next_id_) {
    ++next_id_;
    return early_.reset();
  }
  if (record.number >= next_id_) throw violation("it withdrew a message that it never began");
  // One that is gone crossed our decline.
  if (const auto found = find_arrival(record.number); found != arrivals_.end()) end_arrival(found, progress::dropped);
}

void inbox::end_arrival(arrival_list::iterator which, progress outcome) {
  message_block& block = *which->block;
  stalled_ = {};
  receive_into_operation* const filled = &block == first_ ? filling_ : nullptr;
  if (&block == first_ && outcome == progress::dropped) halt_sink();
  if (filled) stop_filling();
  block.state = outcome;
  if (block.large) static_cast<large_block&>(block).buffer.finish();
  which = arrivals_.erase(which);
  if (outcome == progress::dropped) {
    if (block.large) {
      static_cast<large_block&>(block).buffer = {};
      release_large(block);
    }
    --appended_;
    for (; which != arrivals_.end(); ++which) --which->place;
  }
  if (filled && filled->grace) {
    conclude(*filled, cancelled());
    if (outcome == progress::whole) keep_from(*filled);
  } else if (filled && outcome == progress::whole) {
    remove_receiver(*filled);
    hand_to(*filled);
  }
}

bool inbox::take_ahead(std::size_t allowance) {
  if (!receivers_.empty() || filling_ || handing_ || discarding_) return true;
  bool within_limits = true;
  const auto may_hold = [&](std::size_t more) {
    const std::size_t held = in_large_messages_ + window_.advanced();
    within_limits = held == 0 || held + more <= context_.max_message_size();
    return within_limits && (held == 0 || held + more <= allowance);
  };
  for (arrival& coming : arrivals_) {
    if (coming.machine.now() != receiver_state::offered) continue;
    if (!may_hold(coming.block->size)) return within_limits;
    if (grant(coming)) return false;
  }
  const std::size_t more = window_.could_advance();
  if (more != 0 && may_hold(more)) {
    budget::ticket share = context_.received_bytes.take(more);
    if (!share) return false;
    advances_.push_back(std::move(share));
    window_.advance();
  }
  return_window();
  return within_limits;
}

void inbox::tick() {
  return_window();
  std::size_t granted = 0;
  for (const arrival& coming : arrivals_) {
    if (coming.block->large && coming.machine.now() != receiver_state::offered) granted += coming.block->size;
  }
  stalled_ = granted == 0 ? duration() : stalled_ + context_.terms().heartbeat;
  const auto limit = 2 * context_.config.peer_timeout;
  if (stalled_ > limit)
    raise(errc::timed_out, "the peer was granted {} bytes for its messages, and sent none for {} ms", granted,
          limit.count());
}

void inbox::discard() {
  halt_sink();
  discarding_ = true;
  end_ = errc::closed;
  for (std::size_t index = arrivals_.size(); index-- > 0;) {
    if (arrivals_[index].machine.now() != receiver_state::offered) continue;
    context_.frames.write(protocol::decline{arrivals_[index].machine.id()}, lane_);
    end_arrival(arrivals_.begin() + static_cast<std::ptrdiff_t>(index), progress::dropped);
  }
  deliver();
}

}  // namespace cofab::detail
