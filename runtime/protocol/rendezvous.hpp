// A message that does not travel as one record, as each end sees it.
//
//   sender     offered -> granted -> writing        announced messages start at `streaming`, and
//                   `--------`---------`--> streaming      either end may fall back to it
//   receiver   offered -> exposed -> whole
//                   `--------`-----> streaming -> whole
//
// An early grant takes both ends past `offered` as soon as each has seen both it and the offer.
#pragma once

#include <cassert>
#include <optional>
#include <utility>

#include "protocol/records.hpp"

namespace cofab::detail::protocol {

class message_sender {
 public:
  enum class state : std::uint8_t { offered, granted, writing, streaming };

  explicit message_sender(const announce& record) noexcept : id_(record.id), size_(record.size) {}
  explicit message_sender(const offer& record) noexcept : id_(record.id), size_(record.size), now_(state::offered) {}

  [[nodiscard]] state now() const noexcept { return now_; }
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }
  [[nodiscard]] bool is_granted_by(const early_grant& record) const noexcept {
    return now_ == state::offered && record.fits(size_);
  }
  [[nodiscard]] bool reports_progress() const noexcept { return reports_progress_; }
  /// Bytes not yet sent as pieces.
  [[nodiscard]] std::size_t left() const noexcept { return size_ - streamed_; }

  /// Returns false for a second grant, by which the receiver takes back the place that it gave.
  bool heard(const grant& record) {
    if (record.writable == 0 && std::exchange(has_place_, false)) return false;
    require_offered();
    has_place_ = record.writable != 0;
    reports_progress_ = record.writable == 2;
    now_ = has_place_ ? state::granted : state::streaming;
    return true;
  }
  /// The message ends here.
  void heard(const decline& /*record*/) const { require_offered(); }

  /// Says whether our side of a grant could be registered.
  void begin(bool can_write) noexcept {
    assert(now_ == state::granted);
    now_ = can_write ? state::writing : state::streaming;
  }

  /// The writes have stopped short, so all of it goes in pieces.
  void fall_back() noexcept {
    assert(now_ == state::writing);
    now_ = state::streaming;
  }

  void streamed(std::size_t bytes) noexcept {
    assert(now_ == state::streaming && bytes <= left());
    streamed_ += bytes;
  }

 private:
  void require_offered() const {
    if (now_ != state::offered) throw violation("it answered an offer twice");
  }

  std::uint64_t id_;
  std::size_t size_;
  std::size_t streamed_ = 0;
  bool has_place_ = false;
  bool reports_progress_ = false;
  state now_ = state::streaming;
};

class message_receiver {
 public:
  enum class state : std::uint8_t { offered, exposed, streaming, whole };

  /// Where the sender may write.
  struct place {
    std::uint64_t key, address;
  };

  explicit message_receiver(const announce& record) noexcept : id_(record.id), size_(record.size) {}
  explicit message_receiver(const offer& record) noexcept : id_(record.id), size_(record.size), now_(state::offered) {}

  [[nodiscard]] state now() const noexcept { return now_; }
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }
  /// Bytes that have come as pieces.
  [[nodiscard]] std::size_t filled() const noexcept { return filled_; }
  /// How many of its first bytes are known to be in place, as pieces or otherwise.
  [[nodiscard]] std::size_t arrived() const noexcept { return std::max(filled_, landed_); }

  /// Without a place, the sender is asked for pieces.
  [[nodiscard]] grant accept(std::optional<place> at, bool with_progress = false) noexcept {
    assert(now_ == state::offered);
    now_ = at ? state::exposed : state::streaming;
    return at ? grant{id_, at->key, at->address, with_progress ? std::uint8_t{2} : std::uint8_t{1}}
              : grant{id_, 0, 0, 0};
  }

  /// Returns the offset at which the piece belongs. An empty one says only that the sender is still at work.
  [[nodiscard]] std::size_t heard(const piece& record) {
    if (now_ == state::offered) refuse_part();
    if (record.payload.empty()) return filled_;
    if (record.payload.size() > size_ - filled_) throw violation("it overfilled a message");
    filled_ += record.payload.size();
    now_ = filled_ == size_ ? state::whole : state::streaming;
    return filled_ - record.payload.size();
  }

  void heard(const part_landed& record) {
    if (now_ != state::exposed || record.size > size_)
      throw violation("it claims to have written a part that it could not");
    landed_ = record.size;
  }

  void heard(const landed& /*record*/) {
    if (now_ == state::offered) refuse_part();
    if (now_ != state::exposed) throw violation("it claims to have written a message that it could not");
    now_ = state::whole;
  }

  [[noreturn]] static void refuse_part() { throw violation("it sent part of a message that is not on its way"); }

 private:
  std::uint64_t id_;
  std::size_t size_;
  std::size_t filled_ = 0;
  std::size_t landed_ = 0;
  state now_ = state::streaming;
};

}  // namespace cofab::detail::protocol
