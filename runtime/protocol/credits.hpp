// Flow control has two levels. Frame credits stand for posted receives and come back as soon as a frame is parsed,
// whatever the application does, so control records always get through. A lane's window stands for unread messages
// and comes back as the application reads.
#pragma once

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

/// The last credit is kept for a frame that returns credits, so two sides that have run out can always revive each
/// other; and credits go back unprompted only in bulk, so those frames do not answer each other for ever.
class frame_credits {
 public:
  static constexpr std::uint32_t fewest_receives = 4;

  explicit frame_credits(std::uint32_t own_receives) noexcept : own_(own_receives), lent_(own_receives) {}

  /// Until its hello says more, a peer is taken to have the fewest receives allowed.
  void learn_peer_receives(std::uint32_t count) noexcept {
    available_ += count - capacity_;
    capacity_ = count;
  }

  [[nodiscard]] bool may_send_records() const noexcept { return available_ >= 2; }
  [[nodiscard]] bool may_send_empty() const noexcept { return available_ >= 2 || (available_ == 1 && owed_ > 0); }
  [[nodiscard]] bool return_due() const noexcept { return owed_ >= own_ / 2; }

  /// Pays for one frame, and gives the credits that its header returns.
  std::uint32_t spend() noexcept {
    const std::uint32_t returned = owed_;
    --available_;
    lent_ += returned;
    owed_ = 0;
    return returned;
  }

  void frame_arrived(std::uint32_t returned) {
    if (lent_ == 0) throw violation("it sent a frame without a credit");
    if (returned > capacity_ - available_) throw violation("it returned credits that it never had");
    --lent_;
    available_ += returned;
  }

  void receive_reposted() noexcept { ++owed_; }

 private:
  std::uint32_t own_;
  std::uint32_t lent_;
  std::uint32_t owed_ = 0;
  std::uint32_t capacity_ = fewest_receives;
  std::uint32_t available_ = fewest_receives;
};

/// What a message costs beyond its bytes, so that a window bounds empty messages and offers too.
constexpr std::size_t message_overhead = 32;

/// The largest message that is sent without an offer.
constexpr std::size_t eager_limit(std::size_t window_size) noexcept { return window_size / 4; }

class send_window {
 public:
  explicit send_window(std::size_t size) noexcept : size_(size), free_(size) {}

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool admits(std::size_t bytes) const noexcept { return bytes + message_overhead <= free_; }
  void charge(std::size_t bytes) noexcept { free_ -= bytes + message_overhead; }

  void refund(std::uint64_t amount) {
    if (amount > size_ - free_) throw violation("it returned more of a window than was used");
    free_ += amount;
  }

 private:
  std::size_t size_;
  std::size_t free_;
};

class receive_window {
 public:
  explicit receive_window(std::size_t size) noexcept : size_(size) {}

  void admit(std::uint64_t bytes) {
    if (bytes > eager_limit(size_)) throw violation("it sent a large message without an offer");
    if (bytes + message_overhead > size_ - used_) throw violation("it overran a window");
    used_ += bytes + message_overhead;
  }

  void release(std::size_t bytes) noexcept { owed_ += bytes + message_overhead; }
  [[nodiscard]] bool owes() const noexcept { return owed_ > 0; }
  [[nodiscard]] bool return_due() const noexcept { return owed_ >= size_ / 4; }

  std::size_t take_owed() noexcept {
    const std::size_t amount = owed_;
    used_ -= amount;
    owed_ = 0;
    return amount;
  }

 private:
  std::size_t size_;
  std::size_t used_ = 0;
  std::size_t owed_ = 0;
};

}  // namespace cofab::detail::protocol
