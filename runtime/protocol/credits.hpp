// Flow control has two levels. Frame credits stand for posted receives and come back as soon as a frame is parsed,
// whatever the application does, so control records always get through. A lane's window stands for unread messages
// and comes back as the application reads.
//
// A frame is a `frame_header` and any number of records. One with none is a heartbeat, or returns credits. It may be as
// large as the receive that it will meet, and the first receives are all small. A connectionless link names no sizes,
// and takes wide frames. A frame that continues is joined to the next before it is parsed, up to a wide frame in all.
#pragma once

#include <algorithm>
#include <bit>
#include <cassert>
#include <utility>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

/// What a posted receive holds. `base` is the small size on a frame link, and the only one on a rail.
enum class receive_size : std::uint8_t { base, wide, medium };

constexpr std::size_t rail_frame_size = 256;
constexpr std::size_t small_frame_size = 2048;
constexpr std::size_t medium_frame_size = 16'384;
constexpr std::size_t wide_frame_size = 65'024;

/// How many receives were posted again, and two bits for the size of each, oldest first.
struct returned_credits {
  std::uint16_t count = 0;
  std::uint32_t sizes = 0;
};

struct frame_header {
  static constexpr std::size_t size = 4;

  returned_credits returned;
  bool continues = false;  // The frame was cut to fit its receive, and more of it follows.
  bool probes = false;     // Its credit is to be returned at once.

  void encode(std::byte* into) const noexcept {
    writer(into).put(returned.count | (probes ? 0x40U : 0U) | (continues ? 0x80U : 0U) | (returned.sizes << 8U));
  }

  static frame_header decode(reader& in) {
    std::uint32_t word = 0;
    in.get(word);
    return {{static_cast<std::uint16_t>(word & 0x3fU), word >> 8U}, (word & 0x80U) != 0, (word & 0x40U) != 0};
  }
};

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
  [[nodiscard]] bool may_send_empty() const noexcept { return available_ >= 2 || (available_ == 1 && owed_.count > 0); }
  [[nodiscard]] bool return_due() const noexcept { return owed_.count >= (probed_ != 0 ? 1 : own_ / 2); }
  /// How many credits have ever been spent, and how many of those have come back.
  [[nodiscard]] std::uint64_t spent() const noexcept { return spent_; }
  [[nodiscard]] std::uint64_t confirmed() const noexcept { return spent_ - (capacity_ - available_); }

  /// Receives are used in the order they were posted, so the sender knows which its next frame will meet.
  [[nodiscard]] receive_size next_size() const noexcept { return static_cast<receive_size>(available_sizes_ & 3U); }
  [[nodiscard]] bool holds_large_receives() const noexcept { return available_sizes_ != 0; }

  /// Pays for one frame, and gives the credits that its header returns.
  returned_credits spend() noexcept {
    assert(available_ != 0);
    --available_;
    ++spent_;
    probed_ -= std::min<std::uint32_t>(probed_, owed_.count);
    available_sizes_ >>= 2U;
    lent_ += owed_.count;
    return std::exchange(owed_, {});
  }

  void frame_arrived(returned_credits returned, bool probes = false) {
    if (lent_ == 0) refuse("it sent a frame without a credit");
    if (returned.count > capacity_ - available_ || std::cmp_greater(std::bit_width(returned.sizes), 2 * returned.count))
      refuse("it returned credits that it never had");
    if ((returned.sizes & (returned.sizes >> 1U) & 0x5555'5555U) != 0) refuse("it named no size of receive");
    --lent_;
    if (probes) probed_ = own_ - lent_;
    if (available_ < 32) available_sizes_ |= std::uint64_t{returned.sizes} << (2 * available_);
    available_ += returned.count;
  }

  void receive_reposted(receive_size size = receive_size::base) noexcept {
    if (size != receive_size::base) owed_.sizes |= static_cast<std::uint32_t>(size) << (2U * owed_.count);
    ++owed_.count;
  }

 private:
  std::uint32_t own_;
  std::uint32_t lent_;
  returned_credits owed_;
  std::uint32_t probed_ = 0;  // The next this many are returned without waiting for more.
  std::uint64_t spent_ = 0;
  std::uint32_t capacity_ = fewest_receives;
  std::uint32_t available_ = fewest_receives;
  std::uint64_t available_sizes_ = 0;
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
  /// Whether all that was charged has been given back, and so has arrived.
  [[nodiscard]] bool settled() const noexcept { return free_ == size_; }
  void charge(std::size_t bytes) noexcept { free_ -= bytes + message_overhead; }

  void refund(std::uint64_t amount) {
    if (amount > size_ - free_) refuse("it returned more of a window than was used");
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
    if (bytes > eager_limit(size_)) refuse("it sent a large message without an offer");
    if (bytes + message_overhead > size_ - used_) refuse("it overran a window");
    used_ += bytes + message_overhead;
  }

  void release(std::size_t bytes) noexcept {
    owed_ += bytes + message_overhead;
    if (advanced_ == 0) [[likely]]
      return;
    const std::size_t repaid = std::min(bytes + message_overhead, advanced_);
    advanced_ -= repaid;
    owed_ -= repaid;
  }

  /// What `advance` would give: nothing while the sender has room for any message.
  [[nodiscard]] std::size_t could_advance() const noexcept { return used_ - owed_ > size_ / 2 ? used_ - owed_ : 0; }
  /// Gives the room of the unread messages back ahead of time. Reading them repays that.
  void advance() noexcept {
    advanced_ += used_ - owed_;
    owed_ = used_;
  }
  [[nodiscard]] std::size_t advanced() const noexcept { return advanced_; }
  [[nodiscard]] bool owes() const noexcept { return owed_ > 0; }
  /// Whether what it owes would tell the sender that every message has arrived.
  [[nodiscard]] bool owes_all() const noexcept { return owed_ > 0 && owed_ == used_; }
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
  std::size_t advanced_ = 0;
};

}  // namespace cofab::detail::protocol
