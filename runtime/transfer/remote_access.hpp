#pragma once

#include "transfer/access_client.hpp"
#include "transfer/gpu_transfers.hpp"

namespace cofab::detail {

/// The application's reads, writes and atomics. It checks each, and has it go as RMA, as records, or in portions.
class remote_access {
 public:
  remote_access(transfer_host& host, transfers& rma, access_client& records) noexcept
      : host_(host), rma_(rma), records_(records) {}

  void submit(transfer_operation& op);
  void submit(atomic_operation& op);
  /// For a read or write that has been checked, and that a NIC or the CPU can reach at both ends.
  void carry(transfer_operation& op);
  /// These return false if the operation has yet to end.
  bool cancel(transfer_operation& op, cancellation type);
  bool cancel(atomic_operation& op, cancellation type);

  /// Made on first use.
  gpu_transfers& for_gpus();
  [[nodiscard]] gpu_transfers* for_gpus_if_any() const noexcept { return for_gpus_.get(); }

 private:
  [[nodiscard]] std::error_code check(const remote_region& remote, std::size_t size, bool reading,
                                      bool writing) const noexcept;
  [[nodiscard]] bool goes_in_frames(const transfer_operation& op) const noexcept;

  transfer_host& host_;
  transfers& rma_;
  access_client& records_;
  std::unique_ptr<gpu_transfers> for_gpus_;
};

}  // namespace cofab::detail
