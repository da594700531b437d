#pragma once

#include <cstddef>
#include <span>
#include <utility>

namespace cofab::detail {

/// Zeroed pages, straight from the kernel.
class mapping {
 public:
  mapping() = default;
  /// Throws errc::out_of_resources.
  explicit mapping(std::size_t size);
  mapping(mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  mapping& operator=(mapping other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~mapping();

  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace cofab::detail
