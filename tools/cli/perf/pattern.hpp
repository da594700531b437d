// Contents that differ with the operation and with the place in it, so that stale, shifted or swapped bytes show.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace cofab::cli::perf {

constexpr std::uint64_t pattern_word(std::uint64_t seed, std::uint64_t offset) noexcept {
  const std::uint64_t product = (((seed + 1) * 0x9e3779b97f4a7c15) + offset) * 0xbf58476d1ce4e5b9;
  return product ^ (product >> 32U);
}

inline void fill_pattern(std::span<std::byte> bytes, std::uint64_t seed) noexcept {
  std::size_t at = 0;
  for (; at + sizeof seed <= bytes.size(); at += sizeof seed) {
    const std::uint64_t word = pattern_word(seed, at);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  const std::uint64_t last = pattern_word(seed, at);
  if (at < bytes.size()) std::memcpy(&bytes[at], &last, bytes.size() - at);
}

[[nodiscard]] inline bool has_pattern(std::span<const std::byte> bytes, std::uint64_t seed) noexcept {
  std::size_t at = 0;
  for (; at + sizeof seed <= bytes.size(); at += sizeof seed) {
    const std::uint64_t word = pattern_word(seed, at);
    if (std::memcmp(&bytes[at], &word, sizeof word) != 0) return false;
  }
  const std::uint64_t last = pattern_word(seed, at);
  return at == bytes.size() || std::memcmp(&bytes[at], &last, bytes.size() - at) == 0;
}

}  // namespace cofab::cli::perf
