#pragma once

#include <cstddef>
#include <utility>

namespace cofab::detail::protocol {

/// When written messages leave, short of a full frame or the end of the loop's turn.
///
/// The first of a burst leaves at once, and those behind it share frames until the loop runs out of handlers. But a
/// burst that has just arrived is likely to be answered by one, and there a frame for the first alone would only hold
/// up the rest. Those answers leave in two halves, so that both ends have work.
class packing {
 public:
  static constexpr std::size_t smallest_half = 24;

  void message_arrived() noexcept { ++arrived_; }

  /// Returns whether to send now.
  [[nodiscard]] bool message_written() noexcept {
    ++written_;
    if (arrived_ <= 1) return written_ == 1 && !in_burst_;
    return written_ == arrived_ / 2 && written_ >= smallest_half;
  }

  /// Returns whether the burst goes on.
  bool end_turn(bool handlers_are_ready) noexcept {
    arrived_ = 0;
    return in_burst_ = std::exchange(written_, 0) != 0 && handlers_are_ready;
  }

 private:
  std::size_t arrived_ = 0;
  std::size_t written_ = 0;
  bool in_burst_ = false;
};

}  // namespace cofab::detail::protocol
