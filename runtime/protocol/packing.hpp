#pragma once

#include <cstddef>
#include <cstdint>

namespace cofab::detail::protocol {

/// When written messages leave, short of a full frame or the end of the loop's round.
///
/// The first of a burst leaves at once, and those behind it share frames until the loop runs out of handlers. But a
/// burst that has just arrived is likely to be answered by one, and there a frame for the first alone would only hold
/// up the rest. Those answers leave in two halves, so that both ends have work.
class packing {
 public:
  static constexpr std::size_t smallest_half = 24;

  /// Call before either of the next two, with the number of the loop's round.
  void enter(std::uint64_t round) noexcept {
    if (round == round_) return;
    round_ = round;
    arrived_ = written_ = 0;
  }

  void message_arrived() noexcept { ++arrived_; }

  /// Returns whether to send now.
  [[nodiscard]] bool message_written() noexcept {
    ++written_;
    if (arrived_ <= 1) return written_ == 1 && round_ != burst_goes_on_in_;
    return written_ == arrived_ / 2 && written_ >= smallest_half;
  }

  /// For a round in which something was held back.
  void end_round(bool handlers_are_ready) noexcept {
    if (written_ != 0 && handlers_are_ready) burst_goes_on_in_ = round_ + 1;
  }

 private:
  std::uint64_t round_ = 0;
  std::uint64_t burst_goes_on_in_ = UINT64_MAX;
  std::size_t arrived_ = 0;
  std::size_t written_ = 0;
};

}  // namespace cofab::detail::protocol
