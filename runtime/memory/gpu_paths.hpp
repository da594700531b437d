#pragma once

#include <map>
#include <set>

#include <cofab/stats.hpp>

#include "memory/domain.hpp"
#include "memory/gpu.hpp"

namespace cofab::detail {

/// Which NICs reach which GPUs' memory themselves, and why the others do not. Any thread may use it.
class gpu_paths {
 public:
  gpu_paths(const std::vector<std::shared_ptr<domain>>& nics, bool allows_direct) noexcept
      : nics_(nics), allows_direct_(allows_direct) {}

  /// Whether the NIC is to be offered the GPU's memory. If not, the reason is noted.
  bool should_try(const gpu& of, std::uint32_t nic);
  /// What came of the offer: empty for success. Each failure is a warning the first time.
  void note_attempt(const gpu& of, std::uint32_t nic, const std::string& failure);
  /// For each GPU that has had a region, what its latest met.
  [[nodiscard]] std::vector<gpu_path> of_nic(std::uint32_t nic);

 private:
  [[nodiscard]] std::string obstacle(const gpu& of, std::uint32_t nic) const;

  const std::vector<std::shared_ptr<domain>>& nics_;
  bool allows_direct_;
  std::mutex mutex_;
  std::map<std::pair<std::uint32_t, int>, std::string> reasons_;
  std::set<std::string> warned_;
};

}  // namespace cofab::detail
