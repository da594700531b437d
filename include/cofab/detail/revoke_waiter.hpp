// The compiled side of region::async_revoke.
#pragma once

#include <memory>

#include <cofab/detail/region_view.hpp>
#include <cofab/detail/remote_waiter.hpp>

namespace cofab::detail {

class revocation;

/// Sets `started` before the waiter can finish.
void start_revocation(const region_view& region, std::shared_ptr<remote_waiter> waiter,
                      std::weak_ptr<revocation>& started);
void expedite_revocation(const std::weak_ptr<revocation>& target);

}  // namespace cofab::detail
