#pragma once

#include "protocol/pacing.hpp"
#include "session/session_context.hpp"

namespace cofab::detail {

/// RMA that someone wants done: a list of segments, or one atomic.
class transfer_job : public list_node {
 public:
  enum class kind : std::uint8_t { write, read, fetch_add, compare_swap };

  struct segment {
    local_span local;
    std::uint64_t address;
    std::uint64_t key;
  };

  explicit transfer_job(kind what) noexcept : kind_(what) {}
  virtual ~transfer_job() = default;

  /// Whether the fabric has had any of it, or a post depends on its doing so. Until then, destroying the job withdraws
  /// it.
  [[nodiscard]] bool started() const noexcept { return started_; }

 protected:
  std::uint64_t operand_ = 0;  // An atomic's, and then its result.
  std::uint64_t comparand_ = 0;

 private:
  friend class transfers;

  [[nodiscard]] virtual std::size_t segments() const noexcept = 0;
  /// May throw cofab::error.
  virtual segment at(std::size_t index) = 0;
  virtual void on_posted() noexcept {}
  /// The fabric no longer touches its memory. May destroy the job.
  virtual void on_finished(std::error_code result) noexcept = 0;

  kind kind_;
  bool started_ = false;
  std::size_t index_ = 0;
  std::size_t offset_ = 0;
  std::uint64_t last_chunk_ = UINT64_MAX;  // Known once all of it is posted.
};

/// The RMA of one link. It cuts jobs into chunks and keeps a few in flight. Of the writes that make up a chunk only the
/// last reports, which speaks for the others. Chunks are numbered from 1, and retired in that order.
class transfers {
 public:
  /// The two take turns, so that a long write does not hold up messages.
  enum class queue : std::uint8_t { application, messages };

  explicit transfers(session_context& context) noexcept : context_(context) {}

  void attach(link& over) noexcept { link_ = &over; }

  /// The job has at least one byte to move.
  void submit(transfer_job& job, queue into);
  /// Returns false if the link refused a post, in which case it says when to try again.
  bool pump();
  /// Returns whether the turn's share of posting ran out, so that there may be more to do in the next.
  bool end_turn() noexcept;
  void on_transferred(unsigned slot, std::uint64_t fetched);
  /// Call when a fence has been answered, too.
  void retire();

  /// Posts no more, and ends the jobs that have not started.
  void halt(std::error_code reason) noexcept;
  /// Ends every job; only once the link is closed.
  void abandon(std::error_code reason) noexcept;

  [[nodiscard]] bool idle() const noexcept { return queues_[0].empty() && queues_[1].empty() && posted_.empty(); }

  /// Names the posts made so far, for `passed` to say when they are all complete.
  [[nodiscard]] std::uint64_t mark() const noexcept { return chunks_ + (unreported_.posts != 0 ? 1 : 0); }
  [[nodiscard]] bool passed(std::uint64_t mark) const noexcept { return mark <= retired_; }

 private:
  struct chunk {
    std::size_t bytes = 0;
    unsigned posts = 0;
    bool writes = false;
    bool reported = false;
    std::uint64_t fence = 0;  // It has landed once this fence is answered.
    std::uint64_t fetched = 0;
    time_point began;
  };

  [[nodiscard]] bool has_room(const transfer_job& job) const noexcept;
  [[nodiscard]] transfer_job* write_behind(transfer_job& job) noexcept;
  bool post_part(transfer_job& job);
  bool post_atomic(transfer_job& job);
  /// The post took the last of `whole_jobs`, counted from `job` at the front of its queue.
  void note_posted(transfer_job& job, std::size_t whole_jobs, std::size_t bytes, unsigned slot);
  [[nodiscard]] unsigned next_slot() const noexcept { return (chunks_ + 1) % transfer_slots; }

  session_context& context_;
  link* link_ = nullptr;  // Null once halted.
  std::array<list<transfer_job>, 2> queues_;
  unsigned turn_ = 0;
  list<transfer_job> posted_;
  std::vector<chunk> slots_;  // Empty until there is a job.
  chunk unreported_;          // Silent writes that the next reporting one will speak for.
  unsigned posts_in_flight_ = 0;
  std::uint64_t chunks_ = 0;
  std::uint64_t retired_ = 0;
  std::size_t read_without_pause_ = 0;
  time_point last_pause_;
  protocol::turn_share share_;
  protocol::pacing pacing_;
};

}  // namespace cofab::detail
