// What was sent on one lane in one direction, against which what arrives is checked.
#pragma once

#include <cofab/detail/operation.hpp>
#include <cofab/error.hpp>

#include <deque>

#include "simulation/world.hpp"
#include "support/pattern.hpp"

namespace simulation {

class ledger {
 public:
  struct entry {
    std::size_t size;
    std::uint64_t seed;
    bool may_be_withdrawn = false;
    std::optional<std::error_code> result{};
    bool seen = false;
    bool passed_over = false;
  };

  entry& add(std::size_t size, std::uint64_t seed) { return entries_.emplace_back(entry{size, seed}); }

  void on_received(std::span<const std::byte> bytes) {
    require(!end_, "a message arrived after the end of its session");
    for (; next_ < entries_.size(); ++next_) {
      entry& candidate = entries_[next_];
      candidate.seen = candidate.size == bytes.size() && test::holds(bytes, candidate.seed);
      if (candidate.seen) return void(++next_);
      if (!candidate.may_be_withdrawn) break;
      candidate.passed_over = true;
    }
    fail("a message arrived damaged, twice or out of order");
  }

  void on_end(std::error_code reason) {
    if (!end_) end_ = reason;
  }

  /// Bytes that the sender has been told are sent, and the receiver has not read, in messages up to `largest`.
  [[nodiscard]] std::size_t unread(std::size_t largest) const {
    std::size_t total = 0;
    for (std::size_t index = next_; index < entries_.size(); ++index) {
      if (entries_[index].result == std::error_code() && entries_[index].size <= largest) total += entries_[index].size;
    }
    return total;
  }

  [[nodiscard]] bool settled() const {
    return end_ || std::ranges::all_of(entries_, [](const entry& e) { return e.result && (*e.result || e.seen); });
  }

  void audit(bool close_succeeded) const {
    const bool all_due =
        end_ == cofab::detail::end_of_session() || (close_succeeded && end_ && end_ != cofab::errc::closed);
    for (const entry& each : entries_) {
      if (each.result != std::error_code()) continue;
      require(!each.passed_over, "a message was lost although its send succeeded");
      require(each.seen || !all_due, "a message was lost although its session closed in order");
    }
  }

 private:
  std::deque<entry> entries_;
  std::size_t next_ = 0;
  std::error_code end_;
};

}  // namespace simulation
