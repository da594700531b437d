// What a pool's operation carries. `start` is compiled in the runtime.
#pragma once

#include <cofab/detail/operation.hpp>
#include <cofab/detail/timer.hpp>
#include <cofab/region.hpp>

namespace cofab::detail {

class pool_core;

/// Its timer never expires. It keeps `io_context::run` going, as a block may come back from another thread.
struct acquire_operation : operation_with<region>, timer {
  acquire_operation(loop& on, std::shared_ptr<pool_core> from) noexcept : timer(on), pool(std::move(from)) {}
  ~acquire_operation() override { stop(); }  // Before the pool, and with it the loop, can go.
  void start() noexcept;
  void on_expiry() override;
  void on_abandoned() override { on_expiry(); }

  std::shared_ptr<pool_core> pool;
};

}  // namespace cofab::detail
