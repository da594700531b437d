#include "memory/revocation.hpp"

#include <cofab/error.hpp>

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

}  // namespace

revocation::~revocation() {
  region_->finish_revocation();
  region_.reset();
  if (waiter_) waiter_->finish({});
}

void revocation::start(const std::shared_ptr<revocation>& self) {
  self->claimed_by_ = self->region_->begin_revocation();
  tell_subscribers(self, [](auto& runtime, const auto& pending) { runtime.settle(pending); });
}

void start_revocation(const region_view& region, std::shared_ptr<revoke_waiter> waiter,
                      std::weak_ptr<revocation>& started) {
  if (region.bytes.size() != region.state->memory().size() || region.is_block())
    return waiter->finish(errc::invalid_argument);
  if (!region.state->exposed()) return waiter->finish({});
  const auto pending = std::make_shared<revocation>(region.state, std::move(waiter));
  started = pending;
  revocation::start(pending);
}

void expedite_revocation(const std::weak_ptr<revocation>& target) {
  if (const auto pending = target.lock())
    tell_subscribers(pending, [](auto& runtime, const auto& same) { runtime.expedite(*same); });
}

}  // namespace cofab::detail
