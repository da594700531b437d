#pragma once

#include <cofab/detail/session_operations.hpp>

#include "transfer/staging.hpp"

namespace cofab::detail {

/// What transfers need of their session, beyond what its paths do: a way to end operations.
class transfer_host : public path_host {
 public:
  template <class Operation>
  void complete(Operation& op, std::error_code result) noexcept {
    conclude(op, op, result);
  }
  /// A write that messages wait behind fails with an empty claim. The loop then runs its handler before those messages
  /// can leave, so that an `&&` can still cancel them.
  void complete(transfer_operation& op, std::error_code result) noexcept {
    if (op.is_portion) return end_portion(op, result);
    conclude(op, op, result);
    if (result && op.order.linked()) op.claim = [](operation& /*failed*/) noexcept {};
  }
  /// With success.
  template <class Operation>
  void complete(Operation& op) noexcept {
    if (op.grace) [[unlikely]] {
      return conclude(op, op, {});
    }
    --stats.operations_in_flight;
    last_completion_ = owner.complete(op);
  }
  template <class Operation>
  void complete_all(list<Operation>& pending, std::error_code result) noexcept {
    while (!pending.empty()) complete(pending.front(), result);
  }

  /// Ends a read or write with the result that it has. One that succeeded and has a notice goes on to send that.
  void complete_transfer(transfer_operation& op) noexcept {
    if (op.result || op.is_portion) [[unlikely]] {
      return complete(op, op.result);
    }
    (op.way == direction::read ? stats.bytes_read : stats.bytes_written) += op.total;
    if (!op.has_notice) return complete(op);
    op.committed = true;
    notices_.push_back(op);
    wake();
  }

  /// Has an acknowledgement sent at the end of the turn, which is less work than `wake` causes.
  void acknowledge_soon() noexcept { owner.defer(pump_); }
  /// Something has brought the end of a close nearer.
  void note_progress() noexcept { progress_.feed(); }
  /// Made on first use, so a session that meets no GPU memory pays nothing.
  staging& staged() {
    if (!staging_) staging_ = std::make_unique<staging>(*this, pools_);
    return *staging_;
  }

  /// Call before the fabric may touch a user's memory for this session, so that revocations visit it.
  virtual void may_reach_memory() noexcept = 0;

 protected:
  transfer_host(loop& on, const settings& chosen, const std::shared_ptr<registry>& domains, const staging_pools& pools,
                deferred_work& pump) noexcept
      : path_host(on, chosen, domains, pump), pools_(pools) {}
  ~transfer_host() = default;

  std::uint64_t last_completion_ = 0;
  protocol::watchdog progress_;
  list<transfer_operation> notices_;
  std::unique_ptr<staging> staging_;

 private:
  void conclude(operation& op, session_part& part, std::error_code result) noexcept;
  void end_portion(transfer_operation& op, std::error_code result) noexcept;

  const staging_pools& pools_;
};

}  // namespace cofab::detail
