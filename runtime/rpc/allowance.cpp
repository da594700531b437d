#include "rpc/allowance.hpp"

#include <algorithm>
#include <utility>

namespace cofab::rpc::detail {

// Large amounts are rare enough to be counted exactly.
allowance::allowance(std::shared_ptr<ledger> group, std::size_t max_places, std::size_t max_memory,
                     std::function<void()> wake)
    : group_(std::move(group)),
      wake_(std::move(wake)),
      max_places_(max_places),
      spare_places_(std::min<std::size_t>(max_places / (16 * group_->servers_), 64)),
      spare_memory_{std::min(max_memory / (256 * group_->servers_), std::size_t{1} << 20U), 0} {
  const std::scoped_lock lock(group_->mutex_);
  group_->members_.push_back(this);
}

allowance::~allowance() {
  const std::scoped_lock lock(group_->mutex_);
  std::erase(group_->members_, this);
  std::erase(group_->listeners_, this);
  leave_line();
  set_waiting(false);
  group_->busy_sessions_ -= busy_sessions_;
  free_places(places_);
  for (std::size_t kind = 0; kind < memory_.size(); ++kind) hold_memory(kind, 0);
}

bool allowance::join_line() {
  const std::scoped_lock lock(group_->mutex_);
  if (collect_place() || group_->places_ < max_places_) return true;
  if (!std::exchange(in_line_, true)) group_->line_.push_back(this);
  return false;
}

bool allowance::collect_place() noexcept {
  if (!std::exchange(has_been_given_place_, false)) return false;
  in_line_ = false;
  ++places_;
  return true;
}

void allowance::leave_line() noexcept {
  if (!std::exchange(in_line_, false)) return;
  std::erase(group_->line_, this);
  if (std::exchange(has_been_given_place_, false)) free_places(1);
}

bool allowance::take_places() {
  const std::scoped_lock lock(group_->mutex_);
  if (collect_place()) return true;
  const std::size_t count = std::min(1 + spare(spare_places_), max_places_ - group_->places_);
  group_->places_ += count;
  places_ += count;
  return count != 0;
}

void allowance::return_places(std::size_t running, std::size_t busy_sessions) noexcept {
  const std::scoped_lock lock(group_->mutex_);
  group_->busy_sessions_ += busy_sessions - std::exchange(busy_sessions_, busy_sessions);
  const std::size_t kept = std::min(places_, running + spare(spare_places_));
  free_places(std::exchange(places_, kept) - kept);
}

void allowance::free_places(std::size_t count) noexcept {
  for (; count != 0 && !group_->line_.empty(); --count) {
    allowance& next = *group_->line_.front();
    group_->line_.pop_front();
    next.has_been_given_place_ = true;
    next.wake_();
  }
  if (count == 0) return;
  group_->places_ -= count;
  announce_return();
}

void allowance::hold_memory(std::size_t kind, std::size_t amount) noexcept {
  const std::size_t before = std::exchange(memory_[kind], amount);
  group_->memory_[kind] += amount - before;
  if (amount < before) announce_return();
}

void allowance::wake_the_others() noexcept {
  const std::scoped_lock lock(group_->mutex_);
  announce_return();
}

// A server sees to its own calls when it frees something.
void allowance::announce_return() noexcept {
  ++group_->returns_;
  ++returns_seen_;
  std::erase_if(group_->listeners_, [this](allowance* next) {
    if (next != this) next->wake_();
    return next != this;
  });
}

void allowance::set_waiting(bool waits) noexcept {
  if (std::exchange(waits_, waits) == waits) return;
  if (!waits) return void(--group_->waiting_servers_);
  if (group_->waiting_servers_++ != 0) return;
  // Any that holds something may have stopped using it, without a word to the ledger.
  for (allowance* const next : group_->members_) {
    if (next->places_ != 0 || next->memory_[0] != 0) next->wake_();
  }
}

bool allowance::report_waiting(bool needs_place, bool needs_room) {
  const bool stays_in_line = in_line_ && needs_place;
  if (in_line_ == stays_in_line && waits_ == (stays_in_line || needs_room) && awaits_room_ == needs_room) return false;
  const std::scoped_lock lock(group_->mutex_);
  if (!stays_in_line) leave_line();
  set_waiting(stays_in_line || needs_room);
  if (std::exchange(awaits_room_, needs_room) == needs_room) return false;
  std::erase(group_->listeners_, this);
  if (!needs_room) return false;
  if (std::exchange(returns_seen_, group_->returns_) != group_->returns_) return true;
  group_->listeners_.push_back(this);
  return false;
}

}  // namespace cofab::rpc::detail
