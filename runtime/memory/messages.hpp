// The memory behind cofab::message.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <cofab/detail/block_cache.hpp>
#include <cofab/message.hpp>

#include "memory/budget.hpp"
#include "memory/mapping.hpp"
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

/// A large message that has no memory yet.
message_ptr allocate_offer(std::size_t size);

/// What a large message counts against a limit, until it is handed to the application.
budget::ticket& share_of(message_block& large) noexcept;

/// Takes a large message's memory and its share from it.
void release_buffer(message_block& large) noexcept;

/// Keeps the buffers of a session's large messages for its next ones, sparing the page faults. A sender could claim to
/// have written what it did not, so buffers never pass from one session to another.
class large_buffers : public std::enable_shared_from_this<large_buffers> {
 public:
  /// Gives an offer its memory. Throws errc::out_of_resources.
  void fill(message_block& offer);
  /// Frees what is kept, unless something was taken since the last call.
  void trim() noexcept;
  /// May be called from any thread.
  void give_back(mapping buffer) noexcept;

 private:
  struct spare {
    mapping buffer;
    budget::ticket share;
  };

  std::mutex mutex_;
  std::vector<spare> spares_;
  bool used_ = false;
};

}  // namespace cofab::detail
