#pragma once

#include <cofab/detail/session_operations.hpp>

#include "protocol/records.hpp"

namespace cofab::detail {

class session_core;

/// Checks a read or write and hands it to the session's transfers.
void submit_transfer(session_core& session, transfer_operation& op);

/// A session's atomics. Those that the NIC does go to its transfers; the rest are asked of the region's owner, who
/// answers in order.
class atomics {
 public:
  explicit atomics(session_core& session) noexcept : session_(session) {}

  void submit(atomic_operation& op);
  void pump();
  void on_record(const protocol::atomic_result& record);

  /// Ends those not yet asked, and then, once the link is closed, the rest.
  void halt(std::error_code reason);
  void abandon(std::error_code reason);

  [[nodiscard]] bool idle() const noexcept { return queued_.empty() && asked_.empty(); }

 private:
  session_core& session_;
  list<atomic_operation> queued_;
  list<atomic_operation> asked_;
  std::size_t asked_count_ = 0;
};

}  // namespace cofab::detail
