#pragma once

#include "memory/registry.hpp"

namespace cofab::detail {

/// The exposed regions that one runtime's peers have named in records. It spares each record the registry's lock. A
/// revocation reaches it before the memory can go.
class exposure_cache {
 public:
  explicit exposure_cache(registry& memory) noexcept : registry_(memory) {}

  /// Null unless the region is exposed with that right, and has those bytes.
  std::byte* resolve(std::uint64_t region, std::uint64_t offset, std::uint64_t size, bool exposure::* right) {
    if (region != last_region_ || !(last_.*right)) look_up(region);
    const std::span<std::byte> memory = last_.memory;
    return last_.*right && offset <= memory.size() && size <= memory.size() - offset ? memory.data() + offset : nullptr;
  }

  /// The region that `resolve` last found.
  [[nodiscard]] const exposure& last() const noexcept { return last_; }

  void forget(std::uint64_t region) noexcept {
    known_.erase(region);
    last_ = {};
  }

  void clear() noexcept {
    known_.clear();
    last_ = {};
  }

  /// From now on nothing is exposed.
  void close() noexcept {
    clear();
    closed_ = true;
  }

 private:
  void look_up(std::uint64_t region) {
    last_region_ = region;
    last_ = {};
    if (const auto known = known_.find(region); known != known_.end()) {
      last_ = known->second;
    } else if (const auto published = closed_ ? std::nullopt : registry_.find(region)) {
      last_ = known_[region] = *published;
    }
  }

  registry& registry_;
  std::uint64_t last_region_ = 0;
  exposure last_;
  bool closed_ = false;
  std::unordered_map<std::uint64_t, exposure> known_;
};

}  // namespace cofab::detail
