// The Asio side of region::async_revoke, which may start and finish on any thread.
#pragma once

#include <cofab/detail/initiate.hpp>
#include <cofab/detail/posted_handler.hpp>
#include <cofab/detail/region_view.hpp>
#include <cofab/detail/revoke_waiter.hpp>

namespace cofab::detail {

/// The executor of the runtime that made the region, or the system's once that is gone.
asio::any_io_executor home_executor(const region_view& region);

struct revoke_initiation {
  region_view region;

  template <class Handler>
  [[nodiscard]] auto executor_for(const Handler& handler) const {
    return asio::get_associated_executor(handler, home_executor(region));
  }

  template <class Handler>
  void operator()(Handler&& handler) const {
    auto slot = asio::get_associated_cancellation_slot(handler);
    const auto allocator = asio::get_associated_allocator(handler);
    auto waiter = std::allocate_shared<posted_handler<std::decay_t<Handler>>>(allocator, std::forward<Handler>(handler),
                                                                              home_executor(region));
    // The slot is filled first: once the revocation starts, the handler may run on another thread.
    auto target = std::make_shared<std::weak_ptr<revocation>>();
    if (slot.is_connected()) {
      slot.assign([target](asio::cancellation_type type) {
        if ((type & asio::cancellation_type::terminal) != asio::cancellation_type::none) expedite_revocation(*target);
      });
    }
    start_revocation(region, std::move(waiter), *target);
  }
};

}  // namespace cofab::detail
