#pragma once

#include <unordered_set>

#include "memory/claim_table.hpp"
#include "transfer/transfer_job.hpp"

namespace cofab::detail {

/// The peer's regions that one rail may post to. Where keys are recycled, a stale descriptor could reach a later
/// region, so each is claimed first, one at a time; the owner then says on this rail when it revokes it.
class claims {
 public:
  /// Whether a post may name the region now. Throws errc::access_denied for one that a claim has found gone.
  [[nodiscard]] bool admit(const protocol::descriptor* whole, nic_pair nics) const;

  [[nodiscard]] bool pending() const noexcept { return pending_.has_value(); }
  /// The write to our seat, and the read of the word. Throws cofab::error.
  std::array<rma_post, 2> posts_for(const protocol::descriptor& whole, nic_pair nics, registry& memory);
  /// A read of the peer's word. Its completion proves that our earlier writes are in memory. Throws cofab::error.
  rma_post flush_from(const remote_span& word, nic_pair nics, registry& memory);
  /// A word of ours for the peer to do the same with. Throws cofab::error.
  remote_span word_to_flush_from(nic_pair nics, registry& memory);

  void on_posted(std::uint64_t region) noexcept { pending_ = region; }
  void on_completed();
  void on_revoked(std::uint64_t region) noexcept;

  std::uint8_t seat = 0;  // As the peer has told us.

 private:
  claim_table::slot& scratch(registry& memory);
  std::unordered_set<std::uint64_t> held_;
  std::optional<std::uint64_t> pending_;
  std::optional<std::uint64_t> gone_;
  std::optional<claim_table::slot> scratch_;
};

}  // namespace cofab::detail
