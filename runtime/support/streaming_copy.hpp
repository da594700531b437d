#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace cofab::detail {

/// Copies to memory that another core has just read, and will read again. Ordinary stores would first take every line
/// back from that core's cache, at a third of the speed when the two share none.
inline void streaming_copy(std::byte* to, std::span<const std::byte> from) noexcept {
#ifdef __SSE2__
  constexpr std::size_t line = 64;
  const std::size_t head = std::min(-reinterpret_cast<std::uintptr_t>(to) % line, from.size());
  std::memcpy(to, from.data(), head);
  for (to += head, from = from.subspan(head); from.size() >= line; to += line, from = from.subspan(line)) {
    for (std::size_t at = 0; at < line; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.data() + at)));
    }
  }
  _mm_sfence();  // These stores are not otherwise ordered before later ones.
#endif
  std::memcpy(to, from.data(), from.size());
}

}  // namespace cofab::detail
