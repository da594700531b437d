#include "memory/revocation.hpp"

#include <cofab/error.hpp>

#include "memory/block_lease.hpp"
#include "protocol/descriptor.hpp"
#include "support/special_codes.hpp"

namespace cofab::detail {
namespace {

template <class Tell>
void tell_subscribers(const std::shared_ptr<revocation>& pending, Tell tell) {
  for (const auto& subscriber : pending->region().memory_registry().subscribers()) {
    if (subscriber->links == 0) continue;
    subscriber->home->post([subscriber, pending, tell] {
      if (subscriber->target) tell(*subscriber->target, pending);
    });
  }
}

/// Those that have begun. No other will.
std::vector<std::shared_ptr<gpu_task>> copies_for_peers(region_state& region) {
  return region.gpu_part() ? region.gpu_part()->close_to_peers() : std::vector<std::shared_ptr<gpu_task>>();
}

}  // namespace

revocation::~revocation() {
  region_->finish_revocation();
  region_.reset();
  if (waiter_) waiter_->finish({});
}

void revocation::start(const std::shared_ptr<revocation>& self) {
  self->claimed_by_ = self->region_->begin_revocation();
  for (const auto& copy : copies_for_peers(*self->region_)) {
    // The owner is released on the loop, where it cannot hold up the GPU's other copies.
    copy->when_over([kept = self]() mutable {
      loop& home = kept->region_->home();
      home.post([last = std::move(kept)] {});
    });
  }
  tell_subscribers(self, [](auto& runtime, const auto& pending) { runtime.settle(pending); });
  for (std::shared_ptr<region_state>& part : self->region_->parts()) {
    if (!part->exposed()) continue;
    const auto of_part = std::make_shared<revocation>(std::move(part));
    of_part->of_whole_ = self;
    start(of_part);
  }
}

void revocation::cut_off(const std::shared_ptr<revocation>& self) {
  start(self);
  region_state& going = *self->region_;
  for (const auto& copy : copies_for_peers(going)) copy->on.await(*copy);
  if (going.descriptor()->has_only_portions()) return;
  const seat_set seats = going.close_keys_now() ? seat_set() : self->claimed_by_;
  for (const auto& subscriber : going.memory_registry().subscribers()) {
    if (subscriber->links == 0 || subscriber->home->inherited()) continue;
    // The order does not keep the subscriber, which keeps the loop that it waits in.
    subscriber->home->gate.interject([weak = std::weak_ptr(subscriber), id = going.descriptor()->region, seats] {
      if (const auto still = weak.lock(); still && still->target) still->target->cut_off(id, seats);
    });
  }
}

void start_revocation(const region_view& region, std::shared_ptr<remote_waiter> waiter,
                      std::weak_ptr<revocation>& started) {
  const std::size_t whole_size = region.is_block() ? region.block->memory.size() : region.state->memory().size();
  if (region.bytes.size() != whole_size) return waiter->finish(slice_not_revocable());
  region_state* state = region.state.get();
  try {
    if (region.is_block() && state->exposed()) state = region.block->exposed().get();
  } catch (const error& failure) {
    return waiter->finish(failure.code());
  }
  if (!state->exposed()) return waiter->finish({});
  const auto pending = std::make_shared<revocation>(state->shared_from_this(), std::move(waiter));
  started = pending;
  revocation::start(pending);
}

void expedite_revocation(const std::weak_ptr<revocation>& target) {
  if (const auto pending = target.lock())
    tell_subscribers(pending, [](auto& runtime, const auto& same) { runtime.expedite(*same); });
}

}  // namespace cofab::detail
