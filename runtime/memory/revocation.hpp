#pragma once

#include <cofab/detail/revoke_waiter.hpp>

#include "loop/loop.hpp"
#include "memory/region_state.hpp"

namespace cofab::detail {

/// A region on its way out of peers' reach. Every session that could still be touching it holds a pointer until it has
/// settled or closed, so the revocation is complete when it is destroyed, on whichever thread that is.
class revocation {
 public:
  /// `region` must not count as a handle, whose end may have to overtake this.
  explicit revocation(std::shared_ptr<region_state> region, std::shared_ptr<remote_waiter> waiter = {}) noexcept
      : region_(std::move(region)), waiter_(std::move(waiter)) {}
  revocation(const revocation&) = delete;
  revocation& operator=(const revocation&) = delete;
  ~revocation();

  static void start(const std::shared_ptr<revocation>& self);
  /// As `start`, and from its return nothing touches the memory. It needs no answer from a peer, nor from a loop.
  static void cut_off(const std::shared_ptr<revocation>& self);

  [[nodiscard]] const region_state& region() const noexcept { return *region_; }
  [[nodiscard]] const seat_set& claimed_by() const noexcept { return claimed_by_; }

 private:
  std::shared_ptr<region_state> region_;
  std::shared_ptr<remote_waiter> waiter_;
  std::shared_ptr<revocation> of_whole_;  // It waits for those of its region's parts.
  seat_set claimed_by_;
};

/// A runtime's side of revocations, which reach it through its loop.
class revocation_subscriber {
 public:
  class member {
   public:
    virtual void settle(const std::shared_ptr<revocation>& pending) = 0;
    /// Its caller will wait no longer than the grace.
    virtual void expedite(const revocation& pending) = 0;
    /// Stops touching the region now. The rails of sessions with these seats may not outlive the turn either.
    virtual void cut_off(std::uint64_t region, const seat_set& seats) noexcept = 0;

   protected:
    ~member() = default;
  };

  revocation_subscriber(std::shared_ptr<loop> on, member& runtime) noexcept : home(std::move(on)), target(&runtime) {}

  const std::shared_ptr<loop> home;
  member* target;                      // Only for the loop's thread; null once the runtime is gone.
  std::atomic<std::size_t> links = 0;  // With none there is nothing to settle, and the loop may not be running.
};

}  // namespace cofab::detail
