// One direction of a link in shared memory.
//
// The peer can write anything anywhere in it at any time. So each end keeps its own place to itself, reads what the
// other wrote once, and checks it before using it as an offset or a size.
#pragma once

#include <algorithm>
#include <atomic>
#include <cassert>
#include <optional>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

/// The start of a ring's memory. Entries follow it, each a word and then a frame, and each on a cache line of its own.
struct ring_control {
  static constexpr std::size_t memory_size = std::size_t{512} << 10U;
  /// The writer chooses where to wrap, and uses only this much of the memory until it needs more.
  static constexpr std::size_t least_used = std::size_t{32} << 10U;
  static constexpr std::size_t largest_frame = std::size_t{16} << 10U;
  static constexpr std::size_t line = 64;
  /// An entry's word is zero until it is ready; then it is `wrap`, or `frame` plus the frame's size.
  static constexpr std::uint64_t frame = std::uint64_t{1} << 32U;
  static constexpr std::uint64_t wrap = std::uint64_t{2} << 32U;

  /// An entry's size, for a frame's.
  static constexpr std::size_t extent(std::size_t size) noexcept { return (8 + size + line - 1) / line * line; }

  alignas(2 * line) std::atomic<std::uint64_t> consumed;  // The reader's lap in the high half, and its offset.
  // Set by a side that wants a byte on the socket when there is work for it, and cleared by the side that sends one.
  alignas(2 * line) std::atomic<std::uint32_t> reader_asleep;
  std::atomic<std::uint32_t> writer_asleep;
};

/// A place among the entries.
class ring_cursor {
 public:
  explicit ring_cursor(std::byte* memory) noexcept : memory_(memory) {}

  [[nodiscard]] ring_control& control() const noexcept { return *reinterpret_cast<ring_control*>(memory_); }

 protected:
  static constexpr std::size_t first = sizeof(ring_control);

  [[nodiscard]] std::atomic_ref<std::uint64_t> word(std::size_t at) const noexcept {
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(memory_ + at));
  }
  [[nodiscard]] std::byte* frame() const noexcept { return memory_ + offset_ + 8; }

  std::byte* memory_;
  std::size_t offset_ = first;
  std::uint32_t lap_ = 0;
};

class ring_reader : public ring_cursor {
 public:
  using ring_cursor::ring_cursor;

  [[nodiscard]] bool ready() const noexcept { return word(offset_).load(std::memory_order_acquire) != 0; }
  /// As `ready`, for a reader that waits. It watches the entry's second line too, so that both cross together.
  [[nodiscard]] bool poll() const noexcept {
    __builtin_prefetch(memory_ + offset_ + ring_control::line);
    return ready();
  }

  /// Moves past the next entry, which is `ready`. Its frame lasts until `release`; a wrap gives an empty one. Throws a
  /// violation.
  std::span<const std::byte> take() {
    const std::uint64_t found = word(offset_).load(std::memory_order_acquire);
    if (found == ring_control::wrap) {
      offset_ = first;
      ++lap_;
      return {};
    }
    const std::uint64_t size = found - ring_control::frame;
    if (size > ring_control::largest_frame || offset_ + ring_control::extent(size) >= ring_control::memory_size)
      refuse("its shared memory holds what is no frame");
    const std::span<const std::byte> taken(frame(), size);
    offset_ += ring_control::extent(size);
    return taken;
  }

  void release() const noexcept {
    control().consumed.store((std::uint64_t{lap_} << 32U) | offset_, std::memory_order_release);
  }
};

class ring_writer : public ring_cursor {
 public:
  using ring_cursor::ring_cursor;

  /// What a frame may take now, without another look at the reader.
  [[nodiscard]] std::span<std::byte> room() const noexcept {
    // The entry after it must have its word.
    const std::size_t free = limit_ - offset_;
    return {frame(),
            free > ring_control::line ? std::min(free - ring_control::line - 8, ring_control::largest_frame) : 0};
  }

  /// What is to be done when `room` is less than `wanted`.
  enum class step : std::uint8_t { write, wrap, grow, wait };

  /// Looks at the reader. A lie of its own can make us overwrite only what it has yet to read.
  step find_room(std::size_t wanted, bool may_grow) noexcept {
    const std::uint64_t consumed = control().consumed.load(std::memory_order_acquire);
    const bool same_lap = consumed >> 32U == lap_;
    const std::size_t reader =
        std::max<std::size_t>((consumed & UINT32_MAX) / ring_control::line * ring_control::line, first);
    limit_ = std::max(offset_, same_lap ? used_ : std::min(reader, used_));
    const std::size_t needed = ring_control::extent(wanted) + ring_control::line;
    if (limit_ - offset_ >= needed) return step::write;
    if (!same_lap) return step::wait;
    if (may_grow && used_ < ring_control::memory_size && offset_ > reader + (used_ / 4)) return step::grow;
    return reader >= std::min(first + needed, offset_) && offset_ > first ? step::wrap : step::wait;
  }

  void publish(std::size_t size) noexcept {
    assert(size <= room().size() && limit_ - offset_ > ring_control::line);
    const std::size_t next = offset_ + ring_control::extent(size);
    if (next != cleared_) word(next).store(0, std::memory_order_relaxed);
    word(offset_).store(ring_control::frame + size, std::memory_order_release);
    offset_ = next;
  }

  /// Clears the word behind a next frame of this size, which then need not wait for that line before it is ready.
  void expect(std::size_t size) noexcept {
    const std::size_t next = offset_ + ring_control::extent(size);
    if (next < limit_) word(cleared_ = next).store(0, std::memory_order_relaxed);
  }

  void wrap() noexcept {
    word(first).store(0, std::memory_order_relaxed);
    word(offset_).store(ring_control::wrap, std::memory_order_release);
    limit_ = offset_ = cleared_ = first;
    ++lap_;
  }

  [[nodiscard]] std::size_t used() const noexcept { return used_; }
  /// The caller has backed that much of the memory.
  void use(std::size_t bytes) noexcept {
    used_ = bytes;
    limit_ = offset_;
  }
  /// Whether neither end will look beyond `used` again.
  [[nodiscard]] bool within_used() const noexcept {
    return offset_ < used_ && control().consumed.load(std::memory_order_acquire) >> 32U == lap_;
  }

 private:
  std::size_t used_ = ring_control::least_used;
  std::size_t limit_ = used_;
  std::size_t cleared_ = first;  // If it is beyond `offset_`, its word is zero.
};

}  // namespace cofab::detail::protocol
