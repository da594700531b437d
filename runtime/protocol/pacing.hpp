#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <utility>

namespace cofab::detail::protocol {

/// Sizes the chunks of RMA so that those in flight queue for only a short time: they grow while they complete quickly,
/// and shrink on a slow link. It also learns the link's rate.
class pacing {
 public:
  static constexpr std::size_t smallest_chunk = std::size_t{16} << 10U;
  static constexpr std::size_t first_chunk = std::size_t{64} << 10U;
  static constexpr std::size_t largest_chunk = std::size_t{1} << 20U;
  static constexpr std::size_t chunks_in_flight = 4;

  [[nodiscard]] std::size_t chunk() const noexcept { return chunk_; }
  [[nodiscard]] bool has_room() const noexcept { return in_flight_ < chunks_in_flight * chunk_; }

  void posted(std::size_t bytes) noexcept { in_flight_ += bytes; }

  /// `took` is since the chunk was posted, and `alone` since then or since the last one completed, if that is less.
  void completed(std::size_t bytes, std::chrono::nanoseconds took, std::chrono::nanoseconds alone,
                 std::chrono::nanoseconds longest_queue) noexcept {
    const std::size_t was_in_flight = in_flight_;
    in_flight_ -= bytes;
    quickest_ = std::min(quickest_, took);
    if (took - quickest_ > longest_queue) {
      chunk_ = std::max(chunk_ / 2, smallest_chunk);
    } else if (took - quickest_ < longest_queue / 8 && was_in_flight >= chunk_) {
      chunk_ = std::min(chunk_ + bytes, largest_chunk);  // A quick small transfer proves no bandwidth.
    }
    if (bytes < smallest_chunk) return;
    constexpr double memory = 0.875;
    recent_bytes_ = (recent_bytes_ * memory) + static_cast<double>(bytes);
    recent_time_ = (recent_time_ * memory) + static_cast<double>(alone.count());
  }

  /// In bytes a nanosecond; 0 while it is unknown.
  [[nodiscard]] double rate() const noexcept { return recent_time_ == 0 ? 0 : recent_bytes_ / recent_time_; }
  /// In how many nanoseconds this many more bytes would be through; 0 while the rate is unknown.
  [[nodiscard]] double time_for(std::size_t bytes) const noexcept {
    return recent_bytes_ == 0 ? 0 : static_cast<double>(in_flight_ + bytes) * recent_time_ / recent_bytes_;
  }
  void forget_rate() noexcept { recent_bytes_ = recent_time_ = 0; }

 private:
  std::size_t chunk_ = first_chunk;
  std::size_t in_flight_ = 0;
  std::chrono::nanoseconds quickest_ = std::chrono::nanoseconds::max();
  double recent_bytes_ = 0;
  double recent_time_ = 0;
};

/// Where posting a write copies it, sizes what one turn of the loop posts. Large posts are cheaper, and make timers
/// wait.
class turn_share {
 public:
  static constexpr std::size_t smallest = std::size_t{64} << 10U;
  static constexpr std::chrono::microseconds longest_turn{400};

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  /// Half is enough: the next post may be a whole share.
  [[nodiscard]] bool used_up() const noexcept { return 2 * used_ >= size_; }
  void use(std::size_t bytes) noexcept { used_ += bytes; }

  /// `took` is called only if the share was used up, which is also the result.
  bool end_turn(auto took) noexcept {
    const std::size_t used = std::exchange(used_, 0);
    if (2 * used < size_) return false;
    const std::chrono::nanoseconds length = took();
    if (length > longest_turn)
      size_ = std::max(size_ / 2, smallest);
    else if (length < longest_turn / 2 && used >= size_)
      size_ = std::min(size_ * 2, pacing::largest_chunk);
    return true;
  }

 private:
  std::size_t size_ = 4 * smallest;
  std::size_t used_ = 0;
};

}  // namespace cofab::detail::protocol
