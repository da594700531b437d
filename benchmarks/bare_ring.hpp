// The least that passes a message through memory: no checks, no flow control, and no sleeping.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>

namespace cofab::bench::bare {

constexpr std::size_t largest_size = 120;

struct alignas(128) slot {
  std::atomic<std::uint64_t> number;
  std::array<std::byte, largest_size> bytes;
};
using ring = std::array<slot, 256>;
using payload = std::array<std::byte, largest_size>;

inline void send(ring& to, std::uint64_t number, const payload& from, std::size_t size) {
  slot& next = to[number % to.size()];
  std::memcpy(next.bytes.data(), from.data(), size);
  next.number.store(number, std::memory_order_release);
}

inline void receive(const ring& from, std::uint64_t number, payload& into, std::size_t size) {
  const slot& next = from[number % from.size()];
  while (next.number.load(std::memory_order_acquire) != number) __builtin_prefetch(&next.bytes.back());
  std::memcpy(into.data(), next.bytes.data(), size);
}

}  // namespace cofab::bench::bare
