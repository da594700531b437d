#include "paths/resumable_link.hpp"

#include "protocol/credits.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

constexpr std::size_t most_kept = std::size_t{1} << 20U;
constexpr std::chrono::milliseconds longest_acknowledgement_delay{10};

constexpr std::size_t cost_of_frame(std::size_t records) noexcept { return records + 64; }

}  // namespace

void resumable_link::block_releaser::operator()(std::byte* block) const noexcept {
  release_block(block, protocol::medium_frame_size);
}

resumable_link::resumable_link(loop& owner, link_ptr first, std::size_t frame_size)
    : link(owner, first->traits()),
      current_(std::move(first)),
      nic_(current_->nic()),
      peer_(current_->peer()),
      capacity_(frame_size - header_size),
      acknowledgement_(owner, *this) {}

void resumable_link::report_to(link_events& events, session_stats& counts) noexcept {
  link::report_to(events, counts);
  current_->report_to(*this, counts);
}

void resumable_link::close() noexcept {
  current_.reset();
  candidate_.accepted.reset();
  acknowledgement_.stop();
}

// Changing links

void resumable_link::resume(link_ptr next) {
  current_ = std::move(next);
  current_->report_to(*this, *counts_);
  ++counts_->failovers;
  sent_ = 0;
  must_speak_ = true;
  flush();
}

// A request can be overtaken by a later one, for which the dialler has given it up.
void resumable_link::await(link_ptr next, std::uint64_t epoch, std::span<const std::byte> reply) {
  if (epoch < candidate_.epoch) return;
  candidate_.epoch = epoch;
  candidate_.accepted = std::move(next);
  candidate_.accepted->report_to(candidate_, *counts_);
  candidate_.accepted->start(reply);
}

void resumable_link::candidate::on_frame(std::span<const std::byte> frame) {
  if (frame.empty()) return;
  try {
    home.resume(std::move(accepted));
  } catch (const std::bad_alloc&) {
    return home.events_->on_broken(errc::out_of_resources, "out of memory");
  }
  if (home.events_) home.on_frame(frame);
}

void resumable_link::on_broken(std::error_code code, std::string_view reason) {
  const link_ptr broken = std::move(current_);
  events_->on_broken(code, reason);
}

// Sending

bool resumable_link::has_room() const noexcept { return current_ && sent_ == kept_.size() && kept_bytes_ < most_kept; }

std::span<std::byte> resumable_link::begin_frame(std::size_t /*wanted*/) {
  room_wanted_ = room_wanted_ || !has_room();
  if (!has_room()) return {};
  open_.reset(static_cast<std::byte*>(allocate_block(protocol::medium_frame_size)));
  return {open_.get(), capacity_};
}

void resumable_link::send_frame(std::size_t size) {
  kept_.emplace_back(open_.get(), open_.get() + size);
  open_.reset();
  kept_bytes_ += cost_of_frame(size);
  traffic_ = true;
  flush();
}

void resumable_link::probe() {
  if (awaits_answer()) return;
  kept_.emplace_back();
  kept_bytes_ += cost_of_frame(0);
  flush();
}

// A frame that only acknowledges repeats the number of the last one that was acknowledged, so the peer drops it.
void resumable_link::flush() {
  if (!current_) return;
  while (sent_ < kept_.size() && transmit(acknowledged_ + static_cast<std::uint32_t>(sent_) + 1, kept_[sent_])) ++sent_;
  if (must_speak_ && sent_ == kept_.size()) transmit(acknowledged_, {});
}

bool resumable_link::transmit(std::uint32_t number, std::span<const std::byte> records) {
  const std::span<std::byte> room = current_->begin_frame(header_size + records.size());
  if (room.empty()) return false;
  protocol::writer(room.data()).put(number, received_).put_bytes(records);
  current_->send_frame(header_size + records.size());
  must_speak_ = false;
  owed_bytes_ = 0;
  return true;
}

void resumable_link::guarded_flush() {
  try {
    flush();
  } catch (const std::bad_alloc&) {
    return events_->on_broken(errc::out_of_resources, "out of memory");
  }
  if (has_room() && std::exchange(room_wanted_, false)) events_->on_writable();
}

void resumable_link::on_acknowledgement_due() {
  must_speak_ = must_speak_ || owed_bytes_ != 0;
  guarded_flush();
}

void resumable_link::tick() {
  if (current_) current_->tick();
}

// Receiving

void resumable_link::on_frame(std::span<const std::byte> frame) {
  heard_ = true;
  std::span<const std::byte> records;
  try {
    if (!frame.empty()) records = take_in(frame);
  } catch (const protocol::violation& cause) {
    return events_->on_broken(errc::protocol_violation, cause.reason());
  }
  traffic_ = traffic_ || !records.empty();
  events_->on_frame(records);
  if (events_) guarded_flush();
}

std::span<const std::byte> resumable_link::take_in(std::span<const std::byte> frame) {
  protocol::reader in(frame);
  std::uint32_t number = 0;
  std::uint32_t arrived = 0;
  in.get(number, arrived);
  if (arrived - acknowledged_ > kept_.size()) protocol::refuse("it acknowledged a frame that was never sent");
  for (; acknowledged_ != arrived; ++acknowledged_, kept_.pop_front()) {
    kept_bytes_ -= cost_of_frame(kept_.front().size());
    sent_ -= sent_ != 0 ? 1 : 0;
  }

  const auto ahead = static_cast<std::int32_t>(number - received_);
  if (ahead > 1) protocol::refuse("it left a frame out");
  if (ahead != 1) return {};
  ++received_;
  owed_bytes_ += cost_of_frame(in.rest().size());
  must_speak_ = must_speak_ || in.rest().empty() || owed_bytes_ >= most_kept / 4;
  if (!acknowledgement_.pending()) acknowledgement_.expire_after(longest_acknowledgement_delay);
  return in.rest();
}

}  // namespace cofab::detail
