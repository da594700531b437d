#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace cofab::rpc::detail {

/// Calls by their numbers, which rise. It does not own them.
template <class Call>
class call_table {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return live_; }

  void add(std::uint64_t id, Call& call) {
    if (entries_.size() > (2 * live_) + 256) std::erase_if(entries_, [](const entry& next) { return !next.call; });
    entries_.push_back({id, &call});
    ++live_;
  }

  [[nodiscard]] Call* find(std::uint64_t id) const noexcept {
    const auto found = const_cast<call_table*>(this)->from(id);
    return found != entries_.end() && found->id == id ? found->call : nullptr;
  }

  void erase(std::uint64_t id) noexcept {
    const auto found = from(id);
    if (found == entries_.end() || found->id != id || !found->call) return;
    found->call = nullptr;
    if (--live_ == 0) entries_.clear();
  }

  /// Visits those from `first` on, in order. `visit` may erase any.
  template <class Visit>
  void each(std::uint64_t first, Visit visit) {
    for (auto next = from(first); next != entries_.end();) {
      const entry visited = *next++;
      if (!visited.call) continue;
      visit(*visited.call);
      next = std::ranges::upper_bound(entries_, visited.id, {}, &entry::id);
    }
  }

 private:
  struct entry {
    std::uint64_t id;
    Call* call;  // Null once erased.
  };

  // Recent numbers have no gaps between them, so most need no search.
  auto from(std::uint64_t id) noexcept {
    if (const std::uint64_t behind = entries_.empty() ? 0 : entries_.back().id - id; behind < entries_.size()) {
      const auto guess = entries_.end() - 1 - static_cast<std::ptrdiff_t>(behind);
      if (guess->id == id) return guess;
    }
    return std::ranges::lower_bound(entries_, id, {}, &entry::id);
  }

  std::vector<entry> entries_;
  std::size_t live_ = 0;
};

}  // namespace cofab::rpc::detail
