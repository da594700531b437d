#pragma once

#include "memory/region_state.hpp"

namespace cofab::detail {

class pool_core;

/// What the handles and slices of one pool block share. The block goes back once this has gone, and its own key too.
class block_lease {
 public:
  explicit block_lease(std::shared_ptr<pool_core> from) noexcept : pool_(std::move(from)) {}
  block_lease(const block_lease&) = delete;
  block_lease& operator=(const block_lease&) = delete;
  ~block_lease();

  /// The block as a region with a key of its own, made on first use. Throws cofab::error.
  const std::shared_ptr<region_state>& exposed();
  [[nodiscard]] bool revoking();
  /// A GPU's block waits for the default stream before it goes back, and now for these too.
  void return_after(const gpu_events& events);

  std::span<std::byte> memory;  // Empty until a block has been found for it.

 private:
  std::shared_ptr<pool_core> pool_;
  std::mutex mutex_;
  std::shared_ptr<region_state> exposed_;
};

}  // namespace cofab::detail
