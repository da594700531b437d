#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace test {

/// Contents that differ with the seed and with the offset.
void fill(std::span<std::byte> bytes, std::uint64_t seed);
[[nodiscard]] bool holds(std::span<const std::byte> bytes, std::uint64_t seed);
std::vector<std::byte> pattern(std::size_t size, std::uint64_t seed);
[[nodiscard]] bool all_zero(std::span<const std::byte> bytes);

}  // namespace test
