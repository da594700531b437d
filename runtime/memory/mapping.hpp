#pragma once

#include <cstddef>
#include <span>
#include <utility>

namespace cofab::detail {

/// Pages straight from the kernel: zeroed ones, or a file's that are shared.
class mapping {
 public:
  mapping() = default;
  /// Both throw errc::out_of_resources.
  explicit mapping(std::size_t size);
  mapping(int file, std::size_t size);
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
