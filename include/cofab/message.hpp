#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include <cofab/detail/block_cache.hpp>

namespace cofab {
namespace detail {

struct internals;

/// A message's header. A small message's bytes follow it in the same allocation.
struct message_block {
  enum class progress : std::uint8_t { whole, unfinished, dropped };
  message_block* next = nullptr;
  std::byte* data = nullptr;
  std::size_t size = 0;
  progress state = progress::whole;
  bool large = false;
};

void release_large_message(message_block* block) noexcept;
[[gnu::always_inline]] inline void release_message(message_block* block) noexcept {
  block->large ? release_large_message(block) : release_block(block, sizeof(message_block) + block->size);
}
message_block* copy_message(std::span<const std::byte> bytes);

}  // namespace detail

/// A received message. It owns its bytes, which stay where they are when it is moved, and it may outlive its session
/// and cross threads.
class message {
 public:
  message() = default;

  /// Copies the bytes.
  message(const message& other) : block_(other.block_ ? detail::copy_message(other.bytes()) : nullptr) {}
  message(message&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  message& operator=(message other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~message() {
    if (block_) detail::release_message(block_);
  }

  /// In bytes.
  [[nodiscard]] std::size_t size() const noexcept { return block_ ? block_->size : 0; }
  /// They last as long as the message.
  [[nodiscard]] std::span<const std::byte> bytes() const noexcept { return {block_ ? block_->data : nullptr, size()}; }
  /// The same bytes as characters.
  [[nodiscard]] std::string_view text() const noexcept {
    return {reinterpret_cast<const char*>(bytes().data()), size()};
  }

 private:
  friend struct detail::internals;
  explicit message(detail::message_block* block) noexcept : block_(block) {}

  detail::message_block* block_ = nullptr;
};

}  // namespace cofab
