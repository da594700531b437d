#pragma once

#include <cassert>

#include <cofab/detail/session_operations.hpp>
#include <cofab/error.hpp>

#include "paths/rail.hpp"
#include "protocol/descriptor.hpp"
#include "support/marks.hpp"

namespace cofab::detail {

/// What a job ends with when rails cannot carry it. Its owner has the rest go in frames.
constexpr errc no_rail = errc::unreachable;

/// RMA that someone wants done: a list of segments, or one atomic. Rails take it in parts, and it finishes once they
/// hold none. Destroying a job that is not held withdraws it.
class transfer_job : public list_node {
 public:
  enum class kind : std::uint8_t { write, read, fetch_add, compare_swap };

  struct segment {
    local_span local;
    std::uint64_t address;
    std::uint64_t key;
    const protocol::descriptor* region = nullptr;  // Null for a place that was granted.
    std::size_t least = 0;                         // It is not cut into pieces that are smaller.
  };

  struct position : transfer_position {
    std::size_t passed = 0;  // Bytes, in all.
  };

  /// It has at least one byte to move.
  transfer_job(kind of, std::size_t bytes, std::uint64_t of_loan = 0) noexcept
      : what(of), total(bytes), loan(of_loan) {}
  virtual ~transfer_job() { assert(!held()); }

  /// May throw cofab::error.
  virtual segment at(std::size_t entry, nic_pair nics) = 0;

  /// Whether a rail between these NICs can take its next part.
  [[nodiscard]] virtual bool fits(nic_pair /*nics*/) const noexcept { return true; }

  [[nodiscard]] bool is_atomic() const noexcept { return what != kind::write && what != kind::read; }
  /// Whether the fabric has ever had any of it, and whether it has some now.
  [[nodiscard]] bool started() const noexcept { return started_; }
  [[nodiscard]] bool held() const noexcept { return parts_held_ != 0; }
  /// Once it is not held, everything before this has landed.
  [[nodiscard]] const position& next() const noexcept { return next_; }
  [[nodiscard]] std::size_t left() const noexcept { return total - next_.passed; }

  /// It is in `waiting` while it has parts to give, and otherwise in `rest`.
  void enqueue(list<transfer_job>& waiting, list<transfer_job>& rest) noexcept {
    waiting_ = &waiting;
    rest_ = &rest;
    (next_.passed < available_ ? waiting : rest).push_back(*this);
  }

  /// For one whose bytes come to hand a few entries at a time: how many have, in all.
  [[nodiscard]] std::size_t available() const noexcept { return available_; }
  void limit_to(std::size_t bytes) noexcept {
    const bool was_starved = next_.passed == std::exchange(available_, bytes);
    if (!waiting_ || ending_ || was_starved == (next_.passed == bytes)) return;
    (was_starved ? waiting_ : rest_)->push_back(*this);
  }

  void on_taken(const position& up_to) noexcept {
    started_ = taken_since_loss_ = true;
    ++parts_held_;
    next_ = up_to;
    if (next_.passed == available_) rest_->push_back(*this);
  }

  // Each of these three may finish the job, and so destroy it.

  /// It gives no more parts. It still succeeds if it has given them all, and they land.
  void stop(std::error_code reason) noexcept {
    if (!ending_ || ending_ == no_rail) ending_ = reason;
    rest_->push_back(*this);
    finish_unless_held();
  }

  void on_landed(std::uint64_t fetched) noexcept {
    operand = fetched;
    assert(held());
    --parts_held_;
    if (left() == 0 || ending_) finish_unless_held();
  }

  /// The rail that held the part which began at `from` has closed. A part that is lost twice may be what breaks rails,
  /// as one with a stale key does, and only a record can be refused without harm.
  void on_lost(const position& from) noexcept {
    assert(held());
    --parts_held_;
    if (from.passed < next_.passed) next_ = from;
    if (std::exchange(taken_since_loss_, false)) lost_before_ = lost_at_;
    lost_at_ = next_.passed;
    if (ending_) return finish_unless_held();
    if (is_atomic()) {
      mark<"an atomic is lost with its rail">();
      return stop(errc::outcome_unknown);
    }
    if (lost_at_ == lost_before_) {
      mark<"a chunk is lost twice, and goes in frames">();
      return stop(no_rail);
    }
    mark<"a lost chunk waits for another rail">();
    waiting_->push_front(*this);
  }

  const kind what;
  const std::size_t total;
  const std::uint64_t loan;
  std::uint64_t operand = 0;  // An atomic's, and then its result.
  std::uint64_t comparand = 0;

 private:
  /// The fabric no longer touches its memory. May destroy the job.
  virtual void on_finished(std::error_code result) noexcept = 0;

  void finish_unless_held() noexcept {
    if (held()) return;
    unlink();
    on_finished(left() == 0 ? std::error_code() : ending_);
  }

  position next_;
  std::size_t available_ = total;
  unsigned parts_held_ = 0;
  bool started_ = false;
  std::error_code ending_;
  bool taken_since_loss_ = false;
  std::size_t lost_at_ = SIZE_MAX;  // How far back the last loss set the job, and the one before it.
  std::size_t lost_before_ = SIZE_MAX;
  list<transfer_job>* waiting_ = nullptr;
  list<transfer_job>* rest_ = nullptr;
};

}  // namespace cofab::detail
