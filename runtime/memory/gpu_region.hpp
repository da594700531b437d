#pragma once

#include <atomic>

#include "memory/gpu.hpp"

namespace cofab::detail {

/// What a region in a GPU's memory has beyond one in the host's. Any thread may use it.
class gpu_region {
 public:
  gpu_region(const placement& where, std::span<const std::byte> memory);
  gpu_region(const gpu_region&) = delete;
  gpu_region& operator=(const gpu_region&) = delete;
  ~gpu_region();

  /// Notes a copy that is made for a peer. Returns false once the region is closed to peers.
  [[nodiscard]] bool admit(const std::shared_ptr<gpu_task>& for_peer);
  /// Closes it, and withdraws those copies. Returns the ones that had begun.
  std::vector<std::shared_ptr<gpu_task>> close_to_peers();

  const placement place;

 private:
  std::span<const std::byte> memory_;
  std::mutex mutex_;
  bool closed_ = false;
  std::vector<std::shared_ptr<gpu_task>> for_peers_;
};

/// No region that the CPU may not touch has reached past this. It is 0 in a program without one.
inline std::atomic<std::uintptr_t> end_of_gpu_regions = 0;
[[nodiscard]] bool lies_in_gpu_region(const void* address) noexcept;

/// Whether the CPU would fault on these bytes, as they are those of a region.
[[nodiscard]] inline bool is_on_gpu(std::span<const std::byte> bytes) noexcept {
  return reinterpret_cast<std::uintptr_t>(bytes.data()) < end_of_gpu_regions.load(std::memory_order_relaxed) &&
         !bytes.empty() && lies_in_gpu_region(bytes.data());
}

}  // namespace cofab::detail
