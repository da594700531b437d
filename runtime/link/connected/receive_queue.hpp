#pragma once

#include "link/connected/queue_pair.hpp"
#include "link/frame_pool.hpp"
#include "protocol/credits.hpp"

namespace cofab::detail {

/// Keeps a connected link's receives posted, each of a size that suits the recent traffic.
class receive_queue {
 public:
  /// Takes a frame of `base` for each slot. Throws cofab::error.
  void fill(frame_pools& pools, frame_pool& base);
  void clear() noexcept;

  /// Returns whether every receive is posted.
  bool post(queue_pair& on, protocol::frame_credits& credits);
  /// Whether the peer may be told of them.
  [[nodiscard]] bool primed() const noexcept { return pools_ && never_posted_ == 0; }

  /// What arrived, valid until the next `post`. Throws a violation.
  protocol::reader take(unsigned slot, std::size_t size);
  /// This many bytes of records have come together, which may call for larger receives.
  void note_traffic(std::size_t size) noexcept {
    if (size > protocol::small_frame_size / 2) medium_wanted_ = 2;
    if (size > protocol::medium_frame_size / 2) wide_wanted_ = 2 * receive_slots;
  }

  void tick() noexcept;
  [[nodiscard]] std::size_t bytes_held() const noexcept;

 private:
  static constexpr std::uint32_t all_slots = (1U << receive_slots) - 1;

  protocol::receive_size resize(frame_pool::frame& receive) noexcept;

  frame_pools* pools_ = nullptr;
  frame_pool* base_ = nullptr;
  std::array<frame_pool::frame, receive_slots> frames_;
  std::uint32_t unposted_ = all_slots;
  std::uint32_t never_posted_ = all_slots;  // The hello tells of these, so posting them earns the peer no credit.
  unsigned wide_wanted_ = 0;                // For this many more receives.
  unsigned medium_wanted_ = 0;              // For this many more ticks.
};

}  // namespace cofab::detail
