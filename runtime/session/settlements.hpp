#pragma once

#include <list>
#include <unordered_map>

#include "memory/revocation.hpp"
#include "session/transfers.hpp"

namespace cofab::detail {

/// The revocations that one session holds up, each until nothing of the session can be touching its region.
///
/// Where closing a registration does not stop a transfer that has begun, that takes a fence: the peer's answer follows
/// every write that it had begun, and our request follows every reply to its reads. Where our own posts use the
/// registration, it takes their completion.
class settlements {
 public:
  /// `overdue` is kept set to the time by which the oldest must have settled.
  settlements(session_context& context, const transfers& rma, timer& overdue) noexcept
      : context_(context), rma_(rma), overdue_(overdue) {}

  void add(std::shared_ptr<revocation> pending);
  void expedite(const revocation& pending);
  void release_settled();
  /// Only once the link is closed.
  void release_all() noexcept;

 private:
  struct entry final : disposable {
    std::shared_ptr<revocation> pending;
    std::uint64_t fence = 0;
    std::uint64_t mark = 0;
    time_point deadline;  // Never before that of the entry in front.
  };
  using entry_list = std::list<std::unique_ptr<entry>>;

  void release_first() noexcept;

  session_context& context_;
  const transfers& rma_;
  timer& overdue_;
  entry_list waiting_;
  std::unordered_map<const revocation*, entry_list::iterator> places_;
};

}  // namespace cofab::detail
