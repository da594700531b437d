#pragma once

#include <array>

#include <cofab/detail/list.hpp>
#include <cofab/detail/timer.hpp>

#include "memory/mapping.hpp"
#include "memory/registry.hpp"

namespace cofab::detail {

/// One runtime's frames on one NIC, registered a slab at a time and never exposed. It must outlive its frames.
class frame_pool {
  struct slab;

 public:
  class frame {
   public:
    frame() = default;
    frame(frame&& other) noexcept
        : slab_(std::exchange(other.slab_, nullptr)), data_(other.data_), index_(other.index_) {}
    frame& operator=(frame other) noexcept {
      std::swap(slab_, other.slab_);
      std::swap(data_, other.data_);
      std::swap(index_, other.index_);
      return *this;
    }
    ~frame() {
      if (slab_ && --slab_->holders[index_] == 0) slab_->pool.give_back(*slab_, index_);
    }

    /// The same memory, which goes back to the pool once neither is left.
    [[nodiscard]] frame share() const noexcept { return {*slab_, index_}; }
    [[nodiscard]] bool is_shared() const noexcept { return slab_->holders[index_] > 1; }

    explicit operator bool() const noexcept { return slab_ != nullptr; }
    [[nodiscard]] std::byte* data() const noexcept { return data_; }
    [[nodiscard]] std::size_t size() const noexcept { return slab_ ? slab_->pool.frame_size_ : 0; }
    [[nodiscard]] void* local_key() const noexcept { return slab_->pin.local_key(); }

   private:
    friend class frame_pool;
    frame(slab& from, unsigned index) noexcept
        : slab_(&from), data_(from.memory.bytes().data() + (index * from.pool.frame_size_)), index_(index) {
      ++from.holders[index];
    }

    slab* slab_ = nullptr;
    std::byte* data_ = nullptr;
    unsigned index_ = 0;
  };

  /// `try_take` gives nothing beyond `most_bytes`.
  frame_pool(registry& memory, std::uint32_t nic, std::size_t size, std::size_t most_bytes) noexcept
      : registry_(memory), nic_(nic), frame_size_(size), most_slabs_(most_bytes / (frames_per_slab * size)) {}
  frame_pool(const frame_pool&) = delete;
  frame_pool& operator=(const frame_pool&) = delete;
  ~frame_pool() { free_unused(0); }

  [[nodiscard]] std::size_t frame_size() const noexcept { return frame_size_; }

  /// Throws cofab::error.
  frame take();
  /// An empty frame in place of an error.
  frame try_take() noexcept;
  /// Frees unused slabs: all but one, or all if nothing has been taken for a while.
  void trim(time_point now) noexcept;

 private:
  static constexpr unsigned frames_per_slab = 16;
  static constexpr std::uint32_t all_free = (1U << frames_per_slab) - 1;

  // Owned by whichever list it is in, or by its frames while they are all taken.
  struct slab : list_node {
    explicit slab(frame_pool& owner);

    frame_pool& pool;
    mapping memory;
    pinned pin;
    std::uint32_t free = all_free;
    std::array<std::uint8_t, frames_per_slab> holders{};
  };

  void give_back(slab& from, unsigned index) noexcept;
  void free_unused(std::size_t keep) noexcept;

  registry& registry_;
  std::uint32_t nic_;
  std::size_t frame_size_;
  std::size_t most_slabs_;
  std::size_t slab_count_ = 0;
  list<slab> partial_;
  list<slab> unused_;
  std::size_t unused_count_ = 0;
  bool taken_ = false;  // Since `trim` last looked.
  time_point last_taken_;
  bool exhausted_ = false;  // Spares `try_take` a failing registration for every frame.
};

/// An idle session posts small receives, and a busy one medium. Where each frame costs a system call, the busiest post
/// wide ones; a NIC needs none, and its locked memory is scarce.
struct frame_pools {
  frame_pools(std::shared_ptr<registry> of, std::uint32_t nic) noexcept;

  void trim(time_point now) noexcept {
    for (frame_pool* const pool : {&for_rails, &small, &medium, &wide}) pool->trim(now);
  }

  std::shared_ptr<registry> memory;
  const domain_traits& traits;
  frame_pool for_rails;
  frame_pool small;
  frame_pool medium;
  frame_pool wide;
};

}  // namespace cofab::detail
