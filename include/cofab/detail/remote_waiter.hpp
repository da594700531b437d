#pragma once

#include <system_error>

namespace cofab::detail {

/// Whoever waits for something that ends on another thread.
class remote_waiter {
 public:
  virtual ~remote_waiter() = default;
  /// Called once, on any thread.
  virtual void finish(std::error_code result) = 0;
};

}  // namespace cofab::detail
