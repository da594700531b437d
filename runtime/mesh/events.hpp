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
    if (++counts_[event.rank] > most_of_one_member && unread_.size() >= promised_ + 2) forget_oldest_pair(event.rank);
    hand_over();
  }

  void submit(mesh_event_operation& op) noexcept {
    readers_.push_back(op);
    hand_over();
  }

  void cancel(mesh_event_operation& op) noexcept {
    if (op.claim) --promised_;
    complete(owner_, op, cancelled());
    hand_over();
  }

  void end_all(std::error_code reason) noexcept {
    while (!readers_.empty()) complete(owner_, readers_.front(), reason);
  }

 private:
  static constexpr unsigned most_of_one_member = 16;

  /// Of the operation's mesh.
  static mesh_events& of(mesh_event_operation& op) noexcept;

  void hand_over() noexcept {
    for (; promised_ < unread_.size() && !readers_.empty(); ++promised_)
      complete_unclaimed(owner_, readers_.front(), &claim);
  }

  static void claim(operation& base) noexcept {
    auto& op = static_cast<mesh_event_operation&>(base);
    mesh_events& self = of(op);
    op.event = self.unread_.front();
    self.unread_.pop_front();
    --self.counts_[op.event.rank];
    --self.promised_;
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
  std::size_t promised_ = 0;  // Readers whose handlers are queued. Each takes its event when its handler is called.
};

}  // namespace cofab::detail
