#include "session/frame_channel.hpp"

#include <algorithm>
#include <bit>

namespace cofab::detail {

frame_channel::frame_channel(link& over, frame_pools& pools, std::size_t inject_size, session_stats& stats)
    : link_(over), pools_(pools), stats_(stats), inject_size_(inject_size), spare_(pools.usual.take()) {
  for (frame_pool::frame& next : receives_) next = pools.usual.take();
}

void frame_channel::reserve(frame_pool& pool) {
  std::array<frame_pool::frame, receive_slots + 1> trial;
  for (frame_pool::frame& next : trial) next = pool.take();
}

// Receives are wide for as long as full frames keep coming. Heartbeats use up those of a session that has gone quiet.
void frame_channel::resize(frame_pool::frame& receive) noexcept {
  const bool wide = wide_receives_wanted_ != 0;
  if (wide) --wide_receives_wanted_;
  if (wide == (receive.size() != frame_size)) return;
  if (frame_pool::frame other = (wide ? pools_.wide : pools_.usual).try_take()) receive = std::move(other);
}

bool frame_channel::post_receives() {
  while (unposted_ != 0) {
    const auto slot = static_cast<unsigned>(std::countr_zero(unposted_));
    const std::uint32_t bit = 1U << slot;
    frame_pool::frame& receive = receives_[slot];
    resize(receive);
    if (!link_.post_receive({receive.data(), receive.size(), receive.descriptor()}, slot, unposted_ != bit)) {
      ++stats_.refused_posts;
      return false;
    }
    if ((never_posted_ & bit) == 0) credits_.receive_reposted(receive.size() != frame_size);
    unposted_ &= ~bit;
    never_posted_ &= ~bit;
  }
  return true;
}

protocol::reader frame_channel::on_received(unsigned slot, std::size_t size) {
  if (size > receives_[slot].size()) throw protocol::violation("it sent a frame larger than agreed");
  if (size > frame_size / 2) wide_receives_wanted_ = 2 * receive_slots;
  unposted_ |= 1U << slot;
  protocol::reader in({receives_[slot].data(), size});
  protocol::returned_credits returned;
  in.get(returned.count, returned.wide);
  credits_.frame_arrived(returned);
  if (!in.rest().empty()) link_.stay_awake();
  return in;
}

void frame_channel::on_sent(unsigned slot) noexcept {
  recycle(std::move(sending_[slot]));
  free_sends_ |= 1U << slot;
}

void frame_channel::recycle(frame_pool::frame used) noexcept {
  if (!spare_ && used.size() == frame_size) spare_ = std::move(used);
}

void frame_channel::greet(const protocol::hello& greeting) {
  backlog_.insert(backlog_.begin(), protocol::encoded_size(greeting), std::byte{});
  protocol::encode(greeting, 0, backlog_.data());
  greeted_ = true;
}

void frame_channel::learn(const protocol::hello& peer) noexcept {
  credits_.learn_peer_receives(peer.receives);
  frame_limit_ = std::min<std::size_t>(peer.frame_size, frame_size);
}

bool frame_channel::open_frame() noexcept {
  if (!greeted_ || free_sends_ == 0) return false;
  if (credits_.next_may_be_wide()) open_ = pools_.wide.try_take();
  const std::size_t size = open_ ? protocol::wide_frame_size : frame_limit_;
  if (!open_) open_ = spare_ ? std::move(spare_) : pools_.usual.try_take();
  if (!open_) return false;
  cursor_ = open_.data() + protocol::frame_header_size;
  limit_ = open_.data() + size;
  return true;
}

// Leaves a frame open with `wanted` bytes of room and the backlog written, or none open at all.
bool frame_channel::open_next_frame(std::size_t wanted) {
  do {
    seal();
    if (!post_sealed() || !credits_.may_send_records() || !open_frame()) return false;
    const std::size_t taken = protocol::whole_records(backlog_, room());
    cursor_ = std::copy_n(backlog_.begin(), taken, cursor_);
    backlog_.erase(backlog_.begin(), backlog_.begin() + static_cast<std::ptrdiff_t>(taken));
  } while (!backlog_.empty() || room() < wanted);
  return true;
}

void frame_channel::seal() noexcept {
  if (!cursor_) return;
  sealed_size_ = static_cast<std::size_t>(cursor_ - open_.data());
  cursor_ = limit_ = nullptr;
  const protocol::returned_credits returned = credits_.spend();
  protocol::writer(open_.data()).put(returned.count, returned.wide);
}

bool frame_channel::post_sealed() {
  if (sealed_size_ == 0) return true;
  if (blocked_ != blockage::none) return false;
  const auto slot = static_cast<unsigned>(std::countr_zero(free_sends_));
  const bool injected = sealed_size_ <= inject_size_;
  if (injected ? !link_.inject({open_.data(), sealed_size_})
               : !link_.post_send({open_.data(), sealed_size_, open_.descriptor()}, slot)) {
    note_refusal(blockage::frame);
    return false;
  }
  if (injected) {
    recycle(std::move(open_));
  } else {
    sending_[slot] = std::move(open_);
    free_sends_ &= ~(1U << slot);
  }
  if (sealed_size_ > protocol::frame_header_size) link_.stay_awake();
  sealed_size_ = 0;
  ++stats_.frames_sent;
  sent_since_tick_ = true;
  heartbeat_wanted_ = false;
  return true;
}

void frame_channel::flush() {
  if (!backlog_.empty()) open_next_frame(0);
  seal();
  post_sealed();
}

void frame_channel::keep_peer_informed() {
  if (!heartbeat_wanted_ && !credits_.return_due()) return;
  if (open_ || blocked_ != blockage::none || !credits_.may_send_empty() || !open_frame()) return;
  seal();
  post_sealed();
}

void frame_channel::note_refusal(blockage by) noexcept {
  blocked_ = by;
  ++stats_.refused_posts;
}

std::size_t frame_channel::bytes_held() const noexcept {
  std::size_t total = spare_.size() + open_.size();
  for (const frame_pool::frame& next : receives_) total += next.size();
  for (const frame_pool::frame& next : sending_) total += next.size();
  return total;
}

}  // namespace cofab::detail
