#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace cofab::measure {

/// Counts durations in constant time and space, each to within 0.2%.
class histogram {
 public:
  void add(std::chrono::nanoseconds length) noexcept {
    const auto value = static_cast<std::uint64_t>(std::max<std::int64_t>(length.count(), 0));
    const auto shift = static_cast<std::uint64_t>(std::bit_width(value >> (precision_bits + 1)));
    ++buckets_[(shift << precision_bits) + (value >> shift)];
    ++count_;
  }

  void merge(const histogram& other) noexcept {
    std::ranges::transform(buckets_, other.buckets_, buckets_.begin(), std::plus());
    count_ += other.count_;
  }

  [[nodiscard]] bool empty() const noexcept { return count_ == 0; }

  /// The least duration that `fraction` of the samples do not exceed. There must be a sample.
  [[nodiscard]] double quantile_us(double fraction) const noexcept {
    const auto rank = static_cast<std::uint64_t>(std::ceil(fraction * static_cast<double>(count_)));
    std::uint64_t index = 0;
    for (std::uint64_t seen = buckets_[0]; seen < rank; seen += buckets_[index]) ++index;
    const std::uint64_t shift = std::max<std::uint64_t>(index >> precision_bits, 1) - 1;
    const std::uint64_t lowest = (index - (shift << precision_bits)) << shift;
    const std::uint64_t middle = lowest + ((std::uint64_t{1} << shift) >> 1U);
    return static_cast<double>(middle) / 1e3;
  }

 private:
  static constexpr std::uint64_t precision_bits = 8;

  std::vector<std::uint64_t> buckets_ = std::vector<std::uint64_t>((64 - precision_bits) << precision_bits);
  std::uint64_t count_ = 0;
};

}  // namespace cofab::measure
