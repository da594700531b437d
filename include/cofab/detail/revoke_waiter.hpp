// The compiled side of region::async_revoke.
#pragma once

#include <memory>
#include <system_error>

#include <cofab/detail/region_view.hpp>

namespace cofab::detail {

class revocation;

class revoke_waiter {
 public:
  virtual ~revoke_waiter() = default;
  /// Called once, on any thread.
  virtual void finish(std::error_code result) = 0;
};

/// Sets `started` before the waiter can finish.
void start_revocation(const region_view& region, std::shared_ptr<revoke_waiter> waiter,
                      std::weak_ptr<revocation>& started);
void expedite_revocation(const std::weak_ptr<revocation>& target);

}  // namespace cofab::detail
