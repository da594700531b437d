#pragma once

#include <cofab/detail/session_operations.hpp>

#include "transfer/staging.hpp"

namespace cofab::detail {

/// Copies a message into the GPU memory of a receive, as it arrives in a buffer of the inbox's. The message stays in
/// that buffer until it is taken, which is why cancelling loses nothing. Destroying this blocks until the stores that
/// have begun are over.
class gpu_sink final : timer {
 public:
  /// Throws cofab::error.
  gpu_sink(staging& through, receive_into_operation& of);

  /// Goes on with the bytes that have arrived, of a message of that size. Returns whether all are in the region.
  bool store(std::span<const std::byte> arrived, std::size_t size);
  /// Forgets the message, whose buffer may then go. Returns whether no store is running.
  bool halt() noexcept;
  /// Frees the spaces of the stores that are over, and returns whether any is left.
  bool sweep() noexcept { return copies_.busy(); }
  [[nodiscard]] std::error_code failure() const noexcept { return failure_ ? failure_ : copies_.failure(); }

  bool cancelling = false;  // It waits for stores that had begun.

 private:
  // The timer keeps `io_context::run` from returning, as the session may have ended.
  void on_expiry() override {}
  void on_abandoned() override { op_.cancel(op_, cancellation::abandon); }

  staging& staging_;
  receive_into_operation& op_;
  gpu_copies streams_;
  gpu_copies copies_;
  staging_area::turn turn_;
  std::size_t begun_ = 0;
  std::error_code failure_;
};

}  // namespace cofab::detail
