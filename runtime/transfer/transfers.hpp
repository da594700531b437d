#pragma once

#include <unordered_set>

#include "paths/rail_set.hpp"
#include "transfer/transfer_rail.hpp"

namespace cofab::detail {

/// The RMA of one session. Its rails take chunks from the same queues, each as fast as it goes.
class transfers final : rail_maker, rail_user {
 public:
  /// The two take turns, so that a long write does not hold up messages.
  enum class queue : std::uint8_t { application, messages };

  transfers(transfer_host& host, protocol::role side) noexcept : rails(host, *this, side), host_(host) {}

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

  /// While records that were given up may yet be applied, no rail may overtake them.
  void begin_doubt() noexcept { ++doubts_; }
  void end_doubt() noexcept { --doubts_; }
  /// How many of the job's first bytes have landed, and so will not be posted again.
  [[nodiscard]] std::size_t landed(const transfer_job& job) const noexcept;
  /// For GPU memory that a NIC could have reached. It does so once.
  void warn_of_staging() noexcept;
  /// The peer has taken a loan back, or forgets that it has. Throws a violation.
  void on_record(const protocol::recall& record);

  /// Has the revocation wait for each rail that could be touching its region. Returns whether a later one could concern
  /// these rails without another call of `may_reach_memory`.
  bool settle(const std::shared_ptr<revocation>& pending);
  void expedite(const revocation& pending);

  rail_set rails;
  std::uint8_t seat = 0;  // In which the peer claims our regions.

 private:
  [[nodiscard]] bool waiting() const noexcept { return !queues_[0].empty() || !queues_[1].empty(); }
  [[nodiscard]] static transfer_rail& ours(rail& made_here) noexcept { return static_cast<transfer_rail&>(made_here); }
  std::unique_ptr<rail> make_rail(rail::origin from) override;
  void on_room() noexcept override;
  /// The most bytes that the rail should take now; 0 if it should leave the job to others.
  [[nodiscard]] std::size_t stripe_for(transfer_rail& candidate, const transfer_job& job) const noexcept;
  /// Returns whether anything changed.
  bool offer_chunk(transfer_rail& to);
  void post_chunks();

  transfer_host& host_;
  std::array<list<transfer_job>, 2> queues_;
  list<transfer_job> rest_;
  unsigned turn_ = 0;
  std::size_t next_rail_ = 0;
  bool stopped_any_ = false;
  bool has_warned_ = false;
  std::size_t doubts_ = 0;
  std::unordered_set<std::uint64_t> recalled_loans_;
  protocol::turn_share share_;
};

}  // namespace cofab::detail
