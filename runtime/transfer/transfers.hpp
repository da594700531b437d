#pragma once

#include "paths/rail_set.hpp"

namespace cofab::detail {

/// The RMA of one session. Its rails take chunks from the same queues, each as fast as it goes.
class transfers final : rail_user {
 public:
  /// The two take turns, so that a long write does not hold up messages.
  enum class queue : std::uint8_t { application, messages };

  transfers(session_context& context, protocol::role side) noexcept : rails(context, *this, side), context_(context) {}

  void submit(transfer_job& job, queue into);
  /// Returns whether the job has finished, which it may do at once. If not, it may still succeed.
  bool cancel(transfer_job& job, cancellation type);

  /// Looks after the rails, and ends the jobs that have waited too long for one. `wanted` asks for rails without a job.
  void maintain(bool wanted);
  /// Returns false if a link refused a post, in which case it says when to try again.
  bool pump();
  /// Returns whether there may be more to do in the next turn.
  bool end_turn() noexcept;

  /// Posts no more, and ends each job once it is not held.
  void halt(std::error_code reason) noexcept;

  [[nodiscard]] bool idle() const noexcept { return !waiting() && rest_.empty(); }

  rail_set rails;

 private:
  [[nodiscard]] bool waiting() const noexcept { return !queues_[0].empty() || !queues_[1].empty(); }
  void on_room() noexcept override;
  [[nodiscard]] bool would_delay(rail& candidate, const transfer_job& job) const noexcept;
  /// Returns whether anything changed.
  bool offer_chunk(rail& to);
  void post_chunks();

  session_context& context_;
  std::array<list<transfer_job>, 2> queues_;
  list<transfer_job> rest_;
  unsigned turn_ = 0;
  std::size_t next_rail_ = 0;
  bool stopped_any_ = false;
  protocol::turn_share share_;
};

}  // namespace cofab::detail
