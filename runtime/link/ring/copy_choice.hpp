// Between cores that share a cache, ordinary stores fill a ring fastest. Between distant ones each line must first be
// fetched back from the reader, and stores that bypass the cache can be twice as fast. Nothing tells a process where
// its peer runs, and that can change. So the writer times both ways, and keeps to the faster.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace cofab::detail {

/// As memcpy, and the bytes are visible before any later store.
inline void copy_past_cache(std::byte* into, std::span<const std::byte> bytes) noexcept {
  std::size_t done = 0;
#ifdef __x86_64__
  // NOLINTBEGIN(portability-simd-intrinsics)
  constexpr std::size_t line = 64;
  done = std::min(-reinterpret_cast<std::uintptr_t>(into) % line, bytes.size());
  std::memcpy(into, bytes.data(), done);
  for (; bytes.size() - done >= line; done += line) {
    for (std::size_t part = 0; part < line / sizeof(__m128i); ++part) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(into + done) + part,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes.data() + done) + part));
    }
  }
  _mm_sfence();
  // NOLINTEND(portability-simd-intrinsics)
#endif
  std::memcpy(into + done, bytes.data() + done, bytes.size() - done);
}

/// Chooses between the two from the pace of the copies, which includes the waits for the reader.
class copy_choice {
 public:
  using time_point = std::chrono::steady_clock::time_point;

  /// Several times the ring, so that the reader's pace counts.
  static constexpr std::size_t sample_bytes = std::size_t{4} << 20U;
  static constexpr unsigned samples_per_trial = 32;
  /// A longer gap is the program's doing.
  static constexpr std::chrono::microseconds longest_gap{100};

  [[nodiscard]] bool bypasses_cache() const noexcept { return bypasses_; }

  void note_copy(std::size_t size, time_point now) noexcept {
    const time_point::duration gap = now - std::exchange(last_, now);
    if (gap > longest_gap) return;
    spent_ += gap;
    copied_ += size;
    if (copied_ < sample_bytes) return;
    took_[bypasses_ ? 1 : 0] = std::exchange(spent_, {});
    copied_ = 0;
    // It must be clearly faster, since it takes the memory's bandwidth from other programs.
    const bool is_better = took_[1] + (took_[1] / 8) < took_[0];
    bypasses_ = is_better != (++samples_ % samples_per_trial == 0);
  }

 private:
  std::array<time_point::duration, 2> took_{};  // The last sample of each way.
  time_point::duration spent_{};
  time_point last_;
  std::size_t copied_ = 0;
  unsigned samples_ = 0;
  bool bypasses_ = false;
};

}  // namespace cofab::detail
