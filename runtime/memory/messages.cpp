#include "memory/messages.hpp"

#include <algorithm>

namespace cofab::detail {

void release_large_message(message_block* block) noexcept {
  std::unique_ptr<large_block>(static_cast<large_block*>(block)).reset();
}

message_block* copy_message(std::span<const std::byte> bytes) {
  message_ptr copy = allocate_message(bytes.size());
  std::ranges::copy(bytes, copy->data);
  return copy.release();
}

message_ptr allocate_offer(std::size_t size, std::uint64_t tag) {
  auto block = std::make_unique<large_block>();
  block->tag = tag;
  block->size = size;
  block->large = true;
  return message_ptr(block.release());
}

}  // namespace cofab::detail
