#pragma once

#include <deque>

#include "protocol/fences.hpp"
#include "protocol/pacing.hpp"
#include "transfer/chunk_plan.hpp"
#include "transfer/transfer_host.hpp"

namespace cofab::detail {

/// The RMA of one link. It takes chunks from a queue of jobs, and keeps a few in flight. Of the writes that make up a
/// chunk only the last reports, which speaks for the others. Chunks are numbered from 1, and retired in that order.
class chunk_pipeline {
 public:
  chunk_pipeline(transfer_host& host, rail_link& over, protocol::fences& fences) noexcept
      : host_(host), link_(over), traits_(over.traits()), fences_(fences), plan_(traits_, claimed) {}

  [[nodiscard]] bool has_room(const transfer_job& job) const noexcept;
  /// Returns false, and takes nothing, if the link refuses; it then says when to try again. Throws what the first job's
  /// `at` throws.
  bool take(list<transfer_job>& queue, std::size_t most_bytes, nic_pair nics, protocol::turn_share& share);
  /// Goes on with a chunk that has been taken. Returns false if the link refused.
  bool post_rest(protocol::turn_share& share);

  /// Where writes need flushing, posts the read that does it for all those taken so far. Returns false if the link
  /// refused.
  bool flush(nic_pair nics, protocol::turn_share& share);

  void on_transferred(unsigned slot, std::uint64_t fetched) noexcept;
  /// Call when a fence has been answered, too.
  void retire() noexcept;
  /// Gives every part back to its job; only once the link is closed.
  void lose() noexcept;

  [[nodiscard]] bool holds(const transfer_job& job) const noexcept;
  /// Where its first part that is held here begins; SIZE_MAX if none is.
  [[nodiscard]] std::size_t first_held(const transfer_job& job) const noexcept;
  [[nodiscard]] bool holds_any() const noexcept { return !parts_.empty(); }
  [[nodiscard]] bool busy() const noexcept { return retired_ != taken_; }
  /// The number of the newest chunk, and whether all up to such a number are complete.
  [[nodiscard]] std::uint64_t last_taken() const noexcept { return taken_; }
  [[nodiscard]] bool passed(std::uint64_t chunk_number) const noexcept { return chunk_number <= retired_; }
  [[nodiscard]] std::uint64_t last_retired() const noexcept { return retired_; }
  [[nodiscard]] std::uint64_t bytes_moved() const noexcept { return bytes_moved_; }
  /// Whether the link has reported all of those chunks, though they may await a fence.
  [[nodiscard]] bool reported(std::uint64_t chunk_number) const noexcept;
  protocol::pacing& pace() noexcept { return pacing_; }

  claims claimed;
  remote_span flush_word{};  // The peer's.

 private:
  struct chunk {
    std::uint64_t number = 0;
    std::size_t bytes = 0;
    std::size_t posts = 0;
    std::size_t parts = 0;
    time_point began;
    bool writes = false;
    bool is_claim = false;
    bool reported = false;
    std::uint64_t fence = 0;  // It has landed once this fence is answered.
    std::uint64_t fetched = 0;
  };

  [[nodiscard]] const rma_post& next_post() const noexcept { return plan_.posts[plan_.posts.size() - unposted_]; }
  void note_posted(protocol::turn_share& share) noexcept;
  bool claim(const protocol::descriptor& region, nic_pair nics, protocol::turn_share& share);
  bool post_plan(protocol::turn_share& share);
  void commit(std::size_t posts);
  [[nodiscard]] unsigned next_slot() const noexcept { return (taken_ + 1) % transfer_slots; }

  transfer_host& host_;
  rail_link& link_;
  const domain_traits& traits_;
  protocol::fences& fences_;
  chunk_plan plan_;
  std::size_t unposted_ = 0;  // Of the plan, from its end.
  std::vector<chunk> slots_;  // Empty until there is a job.
  std::deque<chunk_plan::part, cached_allocator<chunk_plan::part>> parts_;
  std::size_t posts_in_flight_ = 0;
  std::uint64_t taken_ = 0;
  std::uint64_t retired_ = 0;
  std::uint64_t last_write_ = 0;  // Of the chunks that need flushing.
  std::uint64_t last_read_ = 0;
  std::uint64_t flushed_ = 0;  // The newest read or atomic to be reported. The writes before it have landed.
  std::uint64_t bytes_moved_ = 0;
  time_point last_retired_;
  std::size_t read_without_pause_ = 0;
  time_point last_pause_;
  protocol::pacing pacing_;
};

}  // namespace cofab::detail
