#pragma once

#include <memory>

#include <cofab/detail/block_cache.hpp>
#include <cofab/detail/list.hpp>

#include "protocol/credits.hpp"

namespace cofab::detail {

/// Frames that could not be built where they leave from. They wait in ordinary memory, and leave in parts.
class frame_backlog {
 public:
  frame_backlog() = default;
  frame_backlog(const frame_backlog&) = delete;
  frame_backlog& operator=(const frame_backlog&) = delete;
  ~frame_backlog() {
    while (!waiting_.empty()) std::unique_ptr<frame>(&waiting_.front()).reset();
  }

  [[nodiscard]] bool empty() const noexcept { return waiting_.empty(); }
  [[nodiscard]] bool full() const noexcept { return count_ == most_frames; }

  std::span<std::byte> begin_frame() {
    open_ = std::make_unique_for_overwrite<frame>();
    return open_->bytes;
  }
  [[nodiscard]] bool frame_is_open() const noexcept { return open_ != nullptr; }
  /// Returns the frame's bytes.
  std::span<std::byte> end_frame(std::size_t size) noexcept {
    frame& ended = *open_.release();
    waiting_.push_back(ended);
    ++count_;
    return ended.left = std::span(ended.bytes).first(size);
  }

  /// What is left of the oldest frame.
  [[nodiscard]] std::span<const std::byte> front() const noexcept { return waiting_.front().left; }
  void consume(std::size_t size) noexcept {
    frame& oldest = waiting_.front();
    oldest.left = oldest.left.subspan(size);
    if (!oldest.left.empty()) return;
    std::unique_ptr<frame>(&oldest).reset();
    --count_;
  }

 private:
  static constexpr std::size_t most_frames = 11;  // As many as a connected link has credits for.

  struct frame : list_node, cached {
    std::span<std::byte> left;
    std::array<std::byte, protocol::medium_frame_size> bytes;
  };

  std::unique_ptr<frame> open_;
  list<frame> waiting_;  // Owned.
  std::size_t count_ = 0;
};

}  // namespace cofab::detail
