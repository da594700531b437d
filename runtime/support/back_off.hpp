#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "support/random.hpp"

namespace cofab::detail {

/// Pauses that double, each cut by up to half at random so that those who lost a peer together do not dial together.
class back_off {
 public:
  static constexpr std::chrono::microseconds shortest{20'000};
  static constexpr std::chrono::microseconds longest{1'000'000};

  std::chrono::microseconds next() noexcept {
    limit_ = std::clamp(limit_ * 2, shortest, longest);
    return limit_ - limit_ / 2 * random_value<std::uint16_t>() / UINT16_MAX;
  }

 private:
  std::chrono::microseconds limit_{};
};

}  // namespace cofab::detail
