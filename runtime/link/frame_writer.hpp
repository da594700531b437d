#pragma once

#include <cassert>
#include <vector>

#include "link/frame_link.hpp"
#include "protocol/credits.hpp"
#include "protocol/packing.hpp"
#include "protocol/records.hpp"
#include "support/cache_line.hpp"

namespace cofab::detail {

/// Packs a session's records into its link's frames. They leave in the order they were written, at the latest when
/// `end_turn` is called, for which it asks by deferring the given work.
class frame_writer {
 public:
  frame_writer(loop& owner, deferred_work& at_end_of_turn) noexcept : owner_(owner), at_end_of_turn_(at_end_of_turn) {}

  /// Frames go to this link from now on; with none, nothing more is written. One that is open is dropped.
  void attach(frame_link* over) noexcept;
  void learn_frame_size(std::size_t size) noexcept {
    capacity_ = std::min(size, protocol::medium_frame_size) - protocol::frame_header::size;
  }
  /// The largest record that every frame holds.
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  /// Takes `size` bytes of a frame for one record, or returns null if there is no frame for it now. `note_departure` or
  /// `flush` must follow.
  [[gnu::always_inline]] std::byte* try_reserve(std::size_t size) {
    if (size <= room()) return advance(size);
    return open_next_frame(size) ? std::exchange(cursor_, cursor_ + size) : nullptr;
  }

  template <class Record>
  bool try_write(const Record& record, std::uint8_t lane = 0) {
    std::byte* const place = try_reserve(protocol::encoded_size(record));
    if (!place) return false;
    protocol::encode(record, lane, place);
    owner_.defer(at_end_of_turn_);
    return true;
  }

  /// Writes a short record, now or as soon as there is a frame.
  template <class Record>
  void write(const Record& record, std::uint8_t lane = 0) {
    if (!link_ || try_write(record, lane)) return;
    const std::size_t at = backlog_.size();
    backlog_.resize(at + protocol::encoded_size(record));
    protocol::encode(record, lane, &backlog_[at]);
  }

  /// Writes the record with as much of its payload as fits now, and returns how much that was.
  template <class Record>
  [[gnu::always_inline]] std::size_t write_part(Record record, std::uint8_t lane = 0) {
    constexpr std::size_t smallest_part = 128;
    assert(!record.payload.empty());
    const std::size_t header = protocol::encoded_size(Record{});
    const std::size_t least = header + std::min(record.payload.size(), smallest_part);
    if (share_used_up() || (least > room() && !open_next_frame(least))) return 0;
    record.payload = record.payload.first(std::min(record.payload.size(), room() - header));
    std::byte* const place = protocol::encode_fields(record, lane, advance(header + record.payload.size()));
    if (record.payload.size() < long_run) {
      protocol::writer(place).put_bytes(record.payload);
    } else {
      link_->fill(place, record.payload);
    }
    copied_ += record.payload.size();
    owner_.defer(at_end_of_turn_);
    return record.payload.size();
  }

  /// These count messages, requests and their answers, from which it tells when waiting for more would not pay.
  void note_arrival() noexcept {
    packing_.enter(owner_.round());
    packing_.message_arrived();
  }
  [[gnu::always_inline]] void note_departure() {
    packing_.enter(owner_.round());
    packing_.message_written() ? end_frame() : owner_.defer(at_end_of_turn_);
  }

  void flush() {
    if (!backlog_.empty()) write_backlog(0);
    end_frame();
  }

  /// Sends the open frame, if any, and begins no other.
  void end_frame() {
    if (!cursor_) return;
    const auto size = static_cast<std::size_t>(cursor_ - start_);
    cursor_ = limit_ = nullptr;
    link_->send_frame(size);
  }

  /// Call before posting RMA, which messages should not wait behind. A few control records can.
  void flush_unless_short() {
    constexpr std::ptrdiff_t short_frame = 128;
    if (cursor_ && cursor_ - start_ > short_frame) flush();
  }

  /// Returns whether a part was held back for the next turn.
  bool end_turn() {
    flush();
    at_end_of_turn_.unlink();  // Whatever asked for it meanwhile has had it.
    const bool held_back = share_used_up();
    copied_ = 0;
    packing_.end_round(owner_.has_ready());
    return held_back;
  }

  [[nodiscard]] bool all_sent() const noexcept { return !cursor_ && backlog_.empty(); }
  [[nodiscard]] std::size_t backlog() const noexcept { return backlog_.size(); }

 private:
  static constexpr std::size_t long_run = std::size_t{8} << 10U;
  // More in one turn would make timers late.
  static constexpr std::size_t share_of_a_turn = std::size_t{512} << 10U;

  [[nodiscard]] std::size_t room() const noexcept { return static_cast<std::size_t>(limit_ - cursor_); }
  // Another core, or a NIC, read these lines last. In a burst, a store that has to wait for one stalls all behind it.
  std::byte* advance(std::size_t size) noexcept {
    constexpr std::size_t lead = 1024;
    claim_cache_line(cursor_, lead);
    claim_cache_line(cursor_, lead + 64);
    return std::exchange(cursor_, cursor_ + size);
  }
  [[nodiscard]] bool share_used_up() const noexcept { return copied_ >= share_of_a_turn; }
  /// Leaves a frame open with `wanted` bytes of room and the backlog written, or none open at all.
  [[gnu::always_inline]] bool open_next_frame(std::size_t wanted) {
    if (!link_ || !backlog_.empty()) [[unlikely]] {
      return link_ && write_backlog(wanted);
    }
    return reopen(wanted);
  }
  bool write_backlog(std::size_t wanted);

  [[gnu::always_inline]] bool reopen(std::size_t wanted) {
    end_frame();
    const std::span<std::byte> frame = link_->begin_frame(wanted);
    start_ = cursor_ = frame.data();
    assert(frame.empty() || frame.size() >= wanted);
    limit_ = frame.data() + frame.size();
    return cursor_ != nullptr;
  }

  std::byte* cursor_ = nullptr;  // Both null unless a frame is open, and then the backlog is empty.
  std::byte* limit_ = nullptr;
  std::byte* start_ = nullptr;
  frame_link* link_ = nullptr;
  std::size_t capacity_ = 256 - protocol::frame_header::size;
  std::size_t copied_ = 0;
  protocol::packing packing_;
  loop& owner_;
  deferred_work& at_end_of_turn_;
  std::vector<std::byte> backlog_;
};

}  // namespace cofab::detail
