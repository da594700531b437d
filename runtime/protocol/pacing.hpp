#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

namespace cofab::detail::protocol {

/// Sizes the chunks of RMA so that a heartbeat never waits long behind those in flight: they grow while they complete
/// quickly, and shrink on a slow link.
class pacing {
 public:
  static constexpr std::size_t smallest_chunk = std::size_t{16} << 10U;
  static constexpr std::size_t first_chunk = std::size_t{64} << 10U;
  static constexpr std::size_t largest_chunk = std::size_t{1} << 20U;
  static constexpr std::size_t chunks_in_flight = 4;

  [[nodiscard]] std::size_t chunk() const noexcept { return chunk_; }
  [[nodiscard]] bool has_room() const noexcept { return in_flight_ < chunks_in_flight * chunk_; }

  void posted(std::size_t bytes) noexcept { in_flight_ += bytes; }

  void completed(std::size_t bytes, std::chrono::nanoseconds took, std::chrono::nanoseconds heartbeat) noexcept {
    const std::size_t was_in_flight = in_flight_;
    in_flight_ -= bytes;
    if (took > heartbeat / 2) {
      chunk_ = std::max(chunk_ / 2, smallest_chunk);
    } else if (took < heartbeat / 16 && was_in_flight >= chunk_) {  // A quick small transfer proves no bandwidth.
      chunk_ = std::min(chunk_ + bytes, largest_chunk);
    }
  }

 private:
  std::size_t chunk_ = first_chunk;
  std::size_t in_flight_ = 0;
};

}  // namespace cofab::detail::protocol
