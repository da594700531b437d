// A region without its Asio operations, which is all that the compiled runtime needs of one.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include <cofab/detail/block_cache.hpp>

namespace cofab::detail {

class region_state;
class block_lease;
struct gpu_order;

/// Another pointer to the same state, with a reference count of its own.
std::shared_ptr<region_state> counted_apart(const std::shared_ptr<region_state>& state);

/// A copy that is made on another thread gets its own count, which later copies there share. So threads that use one
/// region do not write to one cache line for every operation. A pool's block has only the one count, which
/// returns it.
struct region_view {
  region_view() = default;
  region_view(std::shared_ptr<region_state> of, std::span<std::byte> part) noexcept
      : state(std::move(of)), bytes(part) {}
  region_view(const region_view& other)
      : state(other.thread == &thread_blocks || other.is_block() || other.order ? other.state
                                                                                : counted_apart(other.state)),
        bytes(other.bytes),
        block(other.block),
        order(other.order) {}
  region_view(region_view&&) noexcept = default;
  region_view& operator=(const region_view& other) { return *this = region_view(other); }
  region_view& operator=(region_view&&) noexcept = default;
  ~region_view() = default;

  [[nodiscard]] bool is_block() const noexcept { return block != nullptr; }

  std::shared_ptr<region_state> state;
  std::span<std::byte> bytes;
  const void* thread = &thread_blocks;  // Whose count it is.
  block_lease* block = nullptr;         // For a pool's block, which `state` keeps alive.
  const gpu_order* order = nullptr;     // Likewise, for GPU memory that waits for streams of the program's choosing.
};

}  // namespace cofab::detail
