// The memory behind cofab::message.
#pragma once

#include <memory>

#include <cofab/detail/block_cache.hpp>
#include <cofab/message.hpp>

#include "memory/message_buffers.hpp"
#include "support/internals.hpp"

namespace cofab::detail {

struct message_releaser {
  void operator()(message_block* block) const noexcept { release_message(block); }
};
using message_ptr = std::unique_ptr<message_block, message_releaser>;

/// A message with room for its bytes, not initialised.
inline message_ptr allocate_message(std::size_t size) {
  auto* const block = ::new (allocate_block(sizeof(message_block) + size)) message_block;
  block->data = reinterpret_cast<std::byte*>(block + 1);
  block->size = size;
  return message_ptr(block);
}

inline message hand_over(message_ptr block) noexcept { return internals::make<message>(block.release()); }

/// A message that was offered. It has no memory until it is granted.
struct large_block : message_block, cached {
  message_buffers::buffer buffer;
  budget::ticket share;        // Of the received bytes, until it is handed to the application.
  budget::ticket spare_share;  // For as long, if its buffer was granted early.
  std::uint64_t tag = 0;
};

message_ptr allocate_offer(std::size_t size, std::uint64_t tag);

}  // namespace cofab::detail
