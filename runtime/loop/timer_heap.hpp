#pragma once

#include <tuple>
#include <vector>

#include <cofab/detail/timer.hpp>

namespace cofab::detail {

/// A binary heap whose entries know their place, so that stopping one is as cheap as starting it.
class timer_heap {
 public:
  [[nodiscard]] bool empty() const noexcept { return heap_.empty(); }
  [[nodiscard]] timer& first() const noexcept { return *heap_.front(); }

  void insert(timer& entry) {
    entry.sequence_ = next_sequence_++;
    heap_.push_back(&entry);
    settle(entry, heap_.size() - 1);
  }

  void erase(timer& entry) noexcept {
    timer& last = *heap_.back();
    heap_.pop_back();
    if (&last != &entry) settle(last, entry.index_);
    entry.index_ = timer::idle;
  }

 private:
  static bool before(const timer& a, const timer& b) noexcept {
    return std::tie(a.deadline_, a.sequence_) < std::tie(b.deadline_, b.sequence_);
  }

  void put(timer& entry, std::size_t index) noexcept {
    heap_[index] = &entry;
    entry.index_ = index;
  }

  // Moves the hole up or down to where `entry` belongs.
  void settle(timer& entry, std::size_t hole) noexcept {
    for (; hole > 0 && before(entry, *heap_[(hole - 1) / 2]); hole = (hole - 1) / 2) put(*heap_[(hole - 1) / 2], hole);
    for (std::size_t child = (2 * hole) + 1; child < heap_.size(); child = (2 * hole) + 1) {
      if (child + 1 < heap_.size() && before(*heap_[child + 1], *heap_[child])) ++child;
      if (!before(*heap_[child], entry)) break;
      put(*heap_[child], hole);
      hole = child;
    }
    put(entry, hole);
  }

  std::vector<timer*> heap_;
  std::uint64_t next_sequence_ = 0;
};

}  // namespace cofab::detail
