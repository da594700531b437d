#pragma once

#include <deque>

#include "memory/revocation.hpp"

namespace cofab::detail {

class session_core;

/// The revocations that one session holds up, each until nothing of the session can be touching its region.
///
/// Where closing a registration does not stop a transfer that has begun, that takes a fence: the peer's answer follows
/// every write that it had begun, and our request follows every reply to its reads. Where our own posts use the
/// registration, it takes their completion.
class settlements {
 public:
  explicit settlements(session_core& session) noexcept;

  void add(std::shared_ptr<revocation> pending);
  void hurry(const revocation& pending);
  void release_settled() {
    if (!waiting_.empty()) release(false);
  }
  /// Only once the link is closed.
  void release_all() { release(true); }

 private:
  struct entry {
    std::shared_ptr<revocation> pending;
    std::uint64_t fence;
    std::uint64_t mark;
    time_point deadline;  // Never before that of the entry in front.
  };

  void release(bool all);
  void give_up();

  session_core& session_;
  std::deque<entry> waiting_;
  member_timer<settlements, &settlements::give_up> timer_;
};

}  // namespace cofab::detail
