#include "link/connected/receive_queue.hpp"

#include <bit>

namespace cofab::detail {

void receive_queue::fill(frame_pools& pools, frame_pool& base) {
  for (frame_pool::frame& next : frames_) next = base.take();
  pools_ = &pools;
  base_ = &base;
}

void receive_queue::clear() noexcept {
  frames_ = {};
  pools_ = nullptr;
}

// A size that cannot be had leaves the receive as it was.
protocol::receive_size receive_queue::resize(frame_pool::frame& receive) noexcept {
  using protocol::receive_size;
  const auto take = [&receive](frame_pool& pool) {
    if (receive.size() == pool.frame_size()) return true;
    frame_pool::frame other = pool.try_take();
    if (!other) return false;
    receive = std::move(other);
    return true;
  };
  const bool wide = wide_wanted_ != 0;
  if (wide) --wide_wanted_;
  if (!wide || !take(pools_->wide)) take(medium_wanted_ != 0 ? pools_->medium : *base_);
  if (receive.size() == base_->frame_size()) return receive_size::base;
  return receive.size() == protocol::wide_frame_size ? receive_size::wide : receive_size::medium;
}

bool receive_queue::post(queue_pair& on, protocol::frame_credits& credits) {
  while (unposted_ != 0) {
    const auto slot = static_cast<unsigned>(std::countr_zero(unposted_));
    const std::uint32_t bit = 1U << slot;
    frame_pool::frame& receive = frames_[slot];
    const protocol::receive_size size = resize(receive);
    if (!on.post_receive({receive.data(), receive.size(), receive.local_key()}, slot, unposted_ != bit)) return false;
    if ((never_posted_ & bit) == 0) credits.receive_reposted(size);
    unposted_ &= ~bit;
    never_posted_ &= ~bit;
  }
  return true;
}

protocol::reader receive_queue::take(unsigned slot, std::size_t size) {
  if (size > frames_[slot].size()) throw protocol::violation("it sent a frame larger than agreed");
  unposted_ |= 1U << slot;
  return protocol::reader({frames_[slot].data(), size});
}

void receive_queue::tick() noexcept {
  wide_wanted_ = 0;
  if (medium_wanted_ != 0) --medium_wanted_;
}

std::size_t receive_queue::bytes_held() const noexcept {
  std::size_t total = 0;
  for (const frame_pool::frame& next : frames_) total += next.size();
  return total;
}

}  // namespace cofab::detail
