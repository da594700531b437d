#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace cofab {

/// What peers may do to a region.
enum class access : std::uint8_t {
  local,              ///< Nothing. The region serves only its owner's operations.
  remote_read,        ///< Read it.
  remote_write,       ///< Write it.
  remote_read_write,  ///< Read it, write it, and use atomics on it.
};

namespace detail {
struct internals;
namespace protocol {
struct descriptor;
}
}  // namespace detail

/// Names memory of another runtime. It is a bearer token: any admitted peer that holds it reaches the whole
/// registration, however the descriptor was sliced.
class remote_region {
 public:
  remote_region() = default;

  explicit operator bool() const noexcept { return descriptor_ != nullptr; }
  /// In bytes.
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Names a part of the same memory. Throws errc::out_of_range.
  [[nodiscard]] remote_region slice(std::size_t offset, std::size_t size) const;

  /// Bytes to send or store. Every later version of cofab decodes them.
  [[nodiscard]] std::vector<std::byte> encode() const;
  /// The reverse of `encode`. Throws errc::invalid_descriptor.
  static remote_region decode(std::span<const std::byte> bytes);

 private:
  friend struct detail::internals;

  std::shared_ptr<const detail::protocol::descriptor> descriptor_;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
};

}  // namespace cofab
