#pragma once

#include <cofab/detail/list.hpp>
#include <cofab/detail/timer.hpp>

#include "link/link.hpp"
#include "memory/frame_pool.hpp"
#include "protocol/pacing.hpp"

namespace cofab::detail {

class session_core;

/// RMA that someone wants done: a list of segments, or one atomic.
class transfer_job : public list_node {
 public:
  enum class kind : std::uint8_t { write, read, fetch_add, compare_swap };

  struct segment {
    local_span local;
    std::uint64_t address;
    std::uint64_t key;
  };

  transfer_job(kind what, std::size_t segments) noexcept : kind_(what), count_(segments) {}
  virtual ~transfer_job() = default;

  /// Whether the fabric has had any of it. Until then, destroying the job withdraws it.
  [[nodiscard]] bool started() const noexcept { return started_; }

 protected:
  std::array<std::uint64_t, 3> words_{};  // An atomic's operand, comparand and result.

 private:
  friend class transfers;

  /// May throw cofab::error.
  virtual segment at(std::size_t index) = 0;
  virtual void on_posted() {}
  /// The fabric no longer touches its memory. May destroy the job.
  virtual void on_finished(std::error_code result) = 0;

  kind kind_;
  bool started_ = false;
  unsigned open_slots_ = 0;
  std::size_t count_;
  std::size_t index_ = 0;
  std::size_t offset_ = 0;
};

/// Cuts jobs into chunks and keeps a few in flight. Of the writes that make up a chunk only the last reports, which
/// speaks for the others.
class transfers {
 public:
  /// The two take turns, so that a long write does not hold up messages.
  enum class queue : std::uint8_t { application, messages };

  explicit transfers(session_core& session) noexcept : session_(session) {}

  /// The job has at least one byte to move.
  void submit(transfer_job& job, queue into);
  void pump();
  /// Returns whether the turn's share of posting ran out, so that there may be more to do in the next.
  bool end_turn() noexcept;
  void on_transferred(unsigned slot);
  void on_fenced(std::uint64_t fence);

  /// Posts no more, and ends the jobs that have not started.
  void halt(std::error_code reason);
  /// Ends every job; only once the link is closed.
  void abandon(std::error_code reason);

  [[nodiscard]] bool idle() const noexcept { return queues_[0].empty() && queues_[1].empty() && posted_.empty(); }

  /// Names the posts made so far, for `passed` to say when they are all complete.
  [[nodiscard]] std::uint64_t mark() const noexcept { return chunks_ + (unreported_.posts != 0 ? 1 : 0); }
  [[nodiscard]] bool passed(std::uint64_t mark) const noexcept;

 private:
  struct chunk {
    transfer_job* job = nullptr;
    std::size_t bytes = 0;
    unsigned posts = 0;
    std::uint64_t number = 0;
    std::uint64_t fence = 0;  // Non-zero while it waits for this fence to prove that it landed.
    time_point began;
  };

  [[nodiscard]] bool has_room(const transfer_job& job) const noexcept;
  bool post_part(transfer_job& job);
  bool post_atomic(transfer_job& job);
  void note_posted(transfer_job& job, std::size_t bytes, unsigned slot);
  void retire(unsigned slot);
  [[nodiscard]] unsigned free_slot() const noexcept;

  session_core& session_;
  std::array<list<transfer_job>, 2> queues_;
  unsigned turn_ = 0;
  list<transfer_job> posted_;
  std::array<chunk, transfer_slots> slots_{};
  std::uint64_t busy_slots_ = 0;
  chunk unreported_;  // Silent writes that the next reporting one will speak for.
  unsigned posts_in_flight_ = 0;
  std::uint64_t chunks_ = 0;
  std::size_t read_without_pause_ = 0;
  time_point last_pause_;
  protocol::turn_share share_;
  protocol::pacing pacing_;
  frame_pool::frame atomic_words_;
  bool halted_ = false;
};

}  // namespace cofab::detail
