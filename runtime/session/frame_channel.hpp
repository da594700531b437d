#pragma once

#include <vector>

#include <cofab/stats.hpp>

#include "link/link.hpp"
#include "memory/frame_pool.hpp"
#include "protocol/credits.hpp"
#include "protocol/records.hpp"

namespace cofab::detail {

/// Packs records into frames and posts them, never more than the peer has receives for; and keeps our own receives
/// posted. Records leave in the order they were written.
class frame_channel {
 public:
  /// A refused post holds up every later one of its session, so that they stay in order.
  enum class blockage : std::uint8_t { none, frame, transfer };

  /// Throws cofab::error if the frames cannot be had.
  frame_channel(link& over, frame_pools& pools, std::size_t inject_size, session_stats& stats);

  /// Grows the pool by what a channel needs, so that a shortage shows before there is a link. Throws as above.
  static void reserve(frame_pool& pool);

  /// Returns whether every receive is posted.
  bool post_receives();
  /// The frame's records, valid until the next `post_receives`. Throws a violation.
  protocol::reader on_received(unsigned slot, std::size_t size);
  void on_sent(unsigned slot) noexcept;

  /// Nothing is sent before this, and `greeting` goes first.
  void greet(const protocol::hello& greeting);
  void learn(const protocol::hello& peer) noexcept;

  /// Writes the record if there is a frame for it now.
  template <class Record>
  bool try_write(const Record& record, std::uint8_t lane) {
    const std::size_t size = protocol::encoded_size(record);
    if (size > room() && !open_next_frame(size)) return false;
    protocol::encode(record, lane, std::exchange(cursor_, cursor_ + size));
    return true;
  }

  /// Writes a record without a payload, now or as soon as there is a frame.
  template <class Record>
  void write(const Record& record, std::uint8_t lane) {
    if (try_write(record, lane)) return;
    const std::size_t at = backlog_.size();
    backlog_.resize(at + protocol::encoded_size(record));
    protocol::encode(record, lane, &backlog_[at]);
  }

  [[nodiscard]] std::size_t room() const noexcept { return static_cast<std::size_t>(limit_ - cursor_); }
  /// The largest record that every frame holds.
  [[nodiscard]] std::size_t capacity() const noexcept { return frame_limit_ - protocol::frame_header_size; }
  [[nodiscard]] std::size_t backlog() const noexcept { return backlog_.size(); }

  /// Posts whatever has been written, as far as credits allow.
  void flush();
  /// Sends a frame with no records if the peer needs credits, or a heartbeat is wanted.
  void keep_peer_informed();
  void on_tick() noexcept {
    heartbeat_wanted_ = !std::exchange(sent_since_tick_, false);
    wide_receives_wanted_ = 0;
  }

  [[nodiscard]] blockage blocked() const noexcept { return blocked_; }
  void note_refusal(blockage by) noexcept;
  /// Lets posts be tried again, and says which kind must go first.
  blockage unblock() noexcept { return std::exchange(blocked_, blockage::none); }
  [[nodiscard]] bool needs_retry() const noexcept { return blocked_ != blockage::none || unposted_ != 0; }

  [[nodiscard]] std::size_t bytes_held() const noexcept;

 private:
  void resize(frame_pool::frame& receive) noexcept;
  bool open_next_frame(std::size_t wanted);
  bool open_frame() noexcept;
  void seal() noexcept;
  bool post_sealed();
  void recycle(frame_pool::frame used) noexcept;

  link& link_;
  frame_pools& pools_;
  session_stats& stats_;
  std::size_t inject_size_;
  protocol::frame_credits credits_{receive_slots};

  std::array<frame_pool::frame, receive_slots> receives_;
  std::uint32_t unposted_ = (1U << receive_slots) - 1;
  std::uint32_t never_posted_ = unposted_;  // The hello tells of these, so posting them earns the peer no credit.
  unsigned wide_receives_wanted_ = 0;

  std::array<frame_pool::frame, send_slots> sending_;
  std::uint32_t free_sends_ = (1U << send_slots) - 1;
  frame_pool::frame spare_;  // Ours whenever nothing is being sent, so that an exhausted pool cannot stop a session.
  frame_pool::frame open_;
  std::byte* cursor_ = nullptr;  // Both null unless `open_` is still taking records.
  std::byte* limit_ = nullptr;
  std::size_t sealed_size_ = 0;
  std::size_t frame_limit_ = 256;
  std::vector<std::byte> backlog_;

  blockage blocked_ = blockage::none;
  bool greeted_ = false;
  bool sent_since_tick_ = false;
  bool heartbeat_wanted_ = false;
};

}  // namespace cofab::detail
