// Which session may start a call. No I/O.
#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <cstddef>
#include <optional>
#include <utility>

#include "rpc/allowance.hpp"
#include "support/published.hpp"

namespace cofab::rpc::detail {

using cofab::detail::publish;
using cofab::detail::published;

/// A server's handlers and memory. A session may take more of either only while it holds less than is free, so an idle
/// server gives one session much, and a newcomer always finds some left. In a group, what the other servers hold is not
/// free.
class quota {
 public:
  /// Amounts up to this are counted apart, so that large ones cannot crowd them out.
  static constexpr std::size_t largest_small = (std::size_t{64} << 10U) + 1024;

  /// What one session holds.
  struct share {
    std::size_t handlers = 0;
    std::size_t lingering =
        0;  // Those that lend, stream or are arriving, and so last for as long as their caller likes.
    std::array<std::size_t, 2> memory{};
    bool starved = false;  // It holds no large amount, and is waiting for one.
  };

  struct limits {
    std::size_t handlers;
    bool handlers_chosen;  // By the user, who may count on reaching it with one session.
    std::optional<std::size_t> handlers_per_session;
    std::size_t memory;
  };

  explicit quota(const limits& given) noexcept : limits_(given) {}

  /// From now on the limits are the group's. `wake` is as an allowance's.
  void join(std::shared_ptr<ledger> group, std::function<void()> wake) {
    held_ = std::make_unique<allowance>(std::move(group), limits_.handlers, limits_.memory, std::move(wake));
  }
  /// Null outside a group.
  [[nodiscard]] allowance* in_group() const noexcept { return held_.get(); }
  /// Gives back to the group what it should no longer hold.
  void settle() noexcept {
    held_->settle_places(running_, busy_sessions_);
    held_->settle_memory(small, used_[small]);
  }

  /// These two are this server's alone, and any thread may call them.
  [[nodiscard]] std::size_t running() const noexcept { return published(running_); }
  [[nodiscard]] std::size_t own_memory() const noexcept { return published(used_[small]) + published(used_[large]); }
  [[nodiscard]] std::size_t memory() const noexcept { return used(small) + used(large); }
  [[nodiscard]] std::size_t max_memory() const noexcept { return limits_.memory; }
  /// A tight limit was set to be kept, so nothing is then staked on a guess.
  [[nodiscard]] bool is_tight() const noexcept { return limits_.memory < std::size_t{1} << 30U; }
  [[nodiscard]] bool is_ample() const noexcept { return !is_tight() && memory() < limits_.memory / 2; }
  [[nodiscard]] bool is_full() { return held_ ? !held_->has_place(running_) : running_ == limits_.handlers; }

  [[nodiscard]] bool has_place(const share& mine, std::size_t sessions) const noexcept {
    const std::size_t free = free_places();
    if (limits_.handlers_per_session) return free != 0 && mine.handlers < *limits_.handlers_per_session;
    if (mine.handlers < free) return true;
    // Places between one reserve and two go to those below an equal share, which evens the shares out.
    const std::size_t reserve = sessions == 1 && limits_.handlers_chosen
                                    ? 0
                                    : std::max<std::size_t>(limits_.handlers / 64, limits_.handlers < 8 ? 0 : 1);
    const std::size_t busy = busy_sessions_ + (held_ ? held_->others_busy_sessions() : 0);
    return free > (mine.handlers * busy < limits_.handlers ? reserve : 2 * reserve);
  }

  [[nodiscard]] bool may_linger(const share& mine) const noexcept {
    return limits_.handlers_per_session || mine.lingering == 0 ||
           mine.lingering + (limits_.handlers / 8) < free_places();
  }

  [[nodiscard]] bool has_memory(const share& mine, std::size_t amount) const noexcept {
    const std::size_t kind = kind_of(amount);
    const std::size_t kept_for_small = (limits_.memory / 16) - std::min(limits_.memory / 16, used(small));
    std::size_t room = limits_.memory - std::min(limits_.memory, memory());
    if (kind == small) room = std::max(room, kept_for_small);
    if (used(kind) == 0) return amount <= room;
    if (kind == large) room -= std::min(room, kept_for_small);
    if (kind == large && mine.memory[large] != 0 && is_any_starved()) return false;
    return mine.memory[kind] + amount <= room;
  }

  /// A server takes a place or memory only after these, which keep the rest of its group from taking the same.
  [[nodiscard]] bool secure_place() { return !held_ || held_->secure_place(running_); }
  [[nodiscard]] bool secure_memory(const share& mine, std::size_t amount) noexcept {
    const auto fits = [&] { return has_memory(mine, amount); };
    return fits() && (!held_ || held_->secure_memory(kind_of(amount), used_[kind_of(amount)] + amount, fits));
  }

  void take_place(share& mine, bool lingers) noexcept {
    assert(running_ < limits_.handlers);
    publish(running_, running_ + 1);
    busy_sessions_ += mine.handlers++ == 0 ? 1 : 0;
    mine.lingering += lingers ? 1 : 0;
  }

  void leave_place(share& mine, bool lingers) noexcept {
    assert(mine.handlers != 0);
    publish(running_, running_ - 1);
    busy_sessions_ -= --mine.handlers == 0 ? 1 : 0;
    mine.lingering -= lingers ? 1 : 0;
    if (held_) held_->settle_places(running_, busy_sessions_);
  }

  /// Changes an amount that the session holds. It never refuses.
  void recharge(share& mine, std::size_t from, std::size_t to) noexcept {
    assert(mine.memory[kind_of(from)] >= from);
    mine.memory[kind_of(from)] -= from;
    publish(used_[kind_of(from)], used_[kind_of(from)] - from);
    mine.memory[kind_of(to)] += to;
    publish(used_[kind_of(to)], used_[kind_of(to)] + to);
    if (!held_) return;
    held_->settle_memory(kind_of(to), used_[kind_of(to)]);
    if (kind_of(from) != kind_of(to)) held_->settle_memory(kind_of(from), used_[kind_of(from)]);
  }

  /// While any session is starved, the others hold one large amount at a time.
  void set_waiting_for_memory(share& mine, bool waiting) noexcept {
    const bool starved = waiting && mine.memory[large] == 0;
    if (std::exchange(mine.starved, starved) == starved) return;
    std::atomic<std::size_t>& count = held_ ? held_->group().starved_sessions : starved_sessions_;
    starved ? ++count : --count;
  }

  static constexpr std::size_t small = 0;
  static constexpr std::size_t large = 1;

 private:
  static std::size_t kind_of(std::size_t amount) noexcept { return amount > largest_small ? large : small; }
  [[nodiscard]] std::size_t used(std::size_t kind) const noexcept {
    return used_[kind] + (held_ ? held_->others_memory(kind) : 0);
  }
  [[nodiscard]] std::size_t free_places() const noexcept {
    return limits_.handlers - running_ - (held_ ? held_->others_places() : 0);
  }
  [[nodiscard]] bool is_any_starved() const noexcept {
    return (held_ ? held_->group().starved_sessions : starved_sessions_) != 0;
  }

  limits limits_;
  std::unique_ptr<allowance> held_;
  std::size_t running_ = 0;
  std::size_t busy_sessions_ = 0;
  std::atomic<std::size_t> starved_sessions_ = 0;
  std::array<std::size_t, 2> used_{};
};

}  // namespace cofab::rpc::detail
