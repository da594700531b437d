#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace cofab {

/// What peers may do to a region.
enum class access : std::uint8_t { local, remote_read, remote_write, remote_read_write };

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
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Throws errc::out_of_range.
  [[nodiscard]] remote_region slice(std::size_t offset, std::size_t size) const;

  /// Bytes to send or store. Every later version of cofab decodes them.
  [[nodiscard]] std::vector<std::byte> encode() const;
  /// Throws errc::invalid_descriptor.
  static remote_region decode(std::span<const std::byte> bytes);

 private:
  friend struct detail::internals;

  std::shared_ptr<const detail::protocol::descriptor> descriptor_;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
};

}  // namespace cofab
