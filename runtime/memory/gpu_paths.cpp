#include "memory/gpu_paths.hpp"

#include <algorithm>
#include <filesystem>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

// sysfs nests each device under the bridges that lead to it.
std::ptrdiff_t bridges_shared(const std::filesystem::path& one, const std::filesystem::path& other) {
  return std::distance(one.begin(), std::mismatch(one.begin(), one.end(), other.begin(), other.end()).first);
}

}  // namespace

std::string gpu_paths::obstacle(const gpu& of, std::uint32_t nic) const {
  const domain_traits& about = nics_[nic]->traits();
  if (!about.gpu_obstacle.empty()) return about.gpu_obstacle;
  if (!allows_direct_) return "gpu_direct is off";
  for (const auto& other : nics_) {
    const domain_traits& rival = other->traits();
    if (rival.gpu_obstacle.empty() &&
        bridges_shared(of.pci_path, rival.pci_path) > bridges_shared(of.pci_path, about.pci_path))
      return fmt::format("{} is nearer to this GPU", rival.name);
  }
  return {};
}

bool gpu_paths::should_try(const gpu& of, std::uint32_t nic) {
  const std::string reason = obstacle(of, nic);
  if (reason.empty()) return true;
  const domain_traits& about = nics_[nic]->traits();
  // That is a surprise only on an RDMA device, and not where the user or the host's layout has decided it.
  if (about.registers_local_memory && allows_direct_ && !about.gpu_obstacle.empty()) note_attempt(of, nic, reason);
  const std::scoped_lock lock(mutex_);
  reasons_[{nic, of.number}] = reason;
  return false;
}

void gpu_paths::note_attempt(const gpu& of, std::uint32_t nic, const std::string& failure) {
  const std::string line = fmt::format("memory of GPU {} is staged through the host on {}: {}", of.number,
                                       nics_[nic]->traits().name, failure);
  std::unique_lock lock(mutex_);
  reasons_[{nic, of.number}] = failure;
  if (failure.empty() || !warned_.insert(line).second) return;
  lock.unlock();
  log(log_level::warning, "{}", line);
}

std::vector<gpu_path> gpu_paths::of_nic(std::uint32_t nic) {
  std::vector<gpu_path> found;
  const std::scoped_lock lock(mutex_);
  for (const auto& [which, reason] : reasons_) {
    if (which.first == nic) found.push_back({which.second, reason.empty(), reason});
  }
  return found;
}

}  // namespace cofab::detail
