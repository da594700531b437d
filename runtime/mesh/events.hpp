#pragma once

#include <algorithm>
#include <list>
#include <vector>

#include <cofab/detail/mesh_operations.hpp>

namespace cofab::detail {

/// A mesh's unread events and its readers. It is bounded, since an application need never read.
class mesh_events {
 public:
  mesh_events(loop& owner, unsigned size) : owner_(owner), counts_(size) {}

  void push(const mesh_event& event) {
    unread_.push_back(event);
    if (++counts_[event.rank] > most_of_one_member) forget_oldest_pair(event.rank);
    hand_over();
  }

  void submit(mesh_event_operation& op) noexcept {
    readers_.push_back(op);
    hand_over();
  }

  void end_all(std::error_code reason) noexcept {
    while (!readers_.empty()) complete(owner_, readers_.front(), reason);
  }

 private:
  static constexpr unsigned most_of_one_member = 16;

  void hand_over() noexcept {
    for (; !unread_.empty() && !readers_.empty(); unread_.pop_front()) {
      --counts_[unread_.front().rank];
      readers_.front().event = unread_.front();
      complete(owner_, readers_.front(), {});
    }
  }

  // An up and the down that follows it, so that every down that is left names an incarnation that was announced.
  void forget_oldest_pair(unsigned rank) noexcept {
    const auto oldest_up = [&] {
      return std::ranges::find_if(unread_, [rank](const mesh_event& event) { return event.rank == rank && event.up; });
    };
    const auto up = oldest_up();
    const bool restarted = up->restarted;
    unread_.erase(std::ranges::find(unread_.erase(up), unread_.end(), rank, &mesh_event::rank));
    oldest_up()->restarted |= restarted;
    counts_[rank] -= 2;
  }

  loop& owner_;
  std::list<mesh_event> unread_;
  std::vector<unsigned> counts_;
  list<mesh_event_operation> readers_;
};

}  // namespace cofab::detail
