#pragma once

#include <cstdint>
#include <span>

namespace cofab::detail {

enum class protection : std::uint8_t { none, read_only, read_write };

/// The least that any of its pages allows now. Where /proc cannot be read, nothing is known against it.
[[nodiscard]] protection protection_of(std::span<const std::byte> memory);

}  // namespace cofab::detail
