#include "memory/messages.hpp"

#include <algorithm>
#include <bit>

namespace cofab::detail {
namespace {

constexpr std::size_t spares_per_session = 64;
constinit budget spare_bytes_in_process(std::size_t{512} << 20U);

struct large_block : message_block, cached {
  mapping buffer;
  std::weak_ptr<large_buffers> source;
  budget::ticket share;
};

// Eight sizes for each doubling: similar messages share a size, and little is wasted.
std::size_t rounded(std::size_t size) noexcept {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(size) / 8, 4096);
  return std::max((size + step - 1) / step * step, size);
}

}  // namespace

void release_message(message_block* block) noexcept {
  if (!block->large) return release_block(block, sizeof(message_block) + block->size);
  const std::unique_ptr<large_block> owned(static_cast<large_block*>(block));
  release_buffer(*owned);
}

budget::ticket& share_of(message_block& large) noexcept { return static_cast<large_block&>(large).share; }

void release_buffer(message_block& large) noexcept {
  auto& block = static_cast<large_block&>(large);
  block.share = {};
  mapping buffer = std::move(block.buffer);
  if (const auto source = std::exchange(block.source, {}).lock()) source->give_back(std::move(buffer));
}

message_block* copy_message(std::span<const std::byte> bytes) {
  message_ptr copy = allocate_message(bytes.size());
  std::ranges::copy(bytes, copy->data);
  return copy.release();
}

message_ptr allocate_offer(std::size_t size) {
  message_ptr block(std::make_unique<large_block>().release());
  block->size = size;
  block->state = message_block::progress::offered;
  block->large = true;
  return block;
}

void large_buffers::fill(message_block& offer) {
  auto& block = static_cast<large_block&>(offer);
  const std::size_t size = rounded(offer.size);
  {
    const std::scoped_lock lock(mutex_);
    used_ = true;
    spares_.reserve(spares_per_session);
    const auto fits = [size](const spare& kept) { return kept.buffer.bytes().size() == size; };
    if (const auto found = std::find_if(spares_.rbegin(), spares_.rend(), fits); found != spares_.rend()) {
      block.buffer = std::move(found->buffer);
      spares_.erase(std::next(found).base());
    }
  }
  if (block.buffer.bytes().empty()) block.buffer = mapping(size);
  block.source = weak_from_this();
  block.data = block.buffer.bytes().data();
}

void large_buffers::trim() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(used_, false)) spares_.clear();
}

void large_buffers::give_back(mapping buffer) noexcept {
  const std::scoped_lock lock(mutex_);
  if (spares_.size() == spares_per_session) spares_.erase(spares_.begin());
  if (auto share = spare_bytes_in_process.take(buffer.bytes().size()))
    spares_.push_back({std::move(buffer), std::move(share)});
}

}  // namespace cofab::detail
