#include "support/pattern.hpp"

#include <cstring>

namespace test {
namespace {

std::uint64_t word_at(std::uint64_t seed, std::size_t offset) {
  return (offset + 1 + (seed << 40U)) * 0x9e3779b97f4a7c15U + seed + 1;
}

}  // namespace

void fill(std::span<std::byte> bytes, std::uint64_t seed) {
  std::size_t at = 0;
  for (; at + 8 <= bytes.size(); at += 8) {
    const std::uint64_t word = word_at(seed, at);
    std::memcpy(&bytes[at], &word, 8);
  }
  const std::uint64_t last = word_at(seed, at);
  if (at < bytes.size()) std::memcpy(&bytes[at], &last, bytes.size() - at);
}

bool holds(std::span<const std::byte> bytes, std::uint64_t seed) {
  std::size_t at = 0;
  for (; at + 8 <= bytes.size(); at += 8) {
    std::uint64_t found = 0;
    std::memcpy(&found, &bytes[at], 8);
    if (found != word_at(seed, at)) return false;
  }
  const std::uint64_t last = word_at(seed, at);
  return at == bytes.size() || std::memcmp(&bytes[at], &last, bytes.size() - at) == 0;
}

std::vector<std::byte> pattern(std::size_t size, std::uint64_t seed) {
  std::vector<std::byte> bytes(size);
  fill(bytes, seed);
  return bytes;
}

bool all_zero(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == std::byte{} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace test
