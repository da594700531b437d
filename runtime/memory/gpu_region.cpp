#include "memory/gpu_region.hpp"

#include <cofab/detail/handle.hpp>
#include <cofab/error.hpp>

#include <map>

namespace cofab::detail {
namespace {

/// How many regions cover each address.
class coverage {
 public:
  static coverage& of_process() {
    static auto& only = *new coverage;  // Regions may outlive every static object.
    return only;
  }

  void change(std::span<const std::byte> range, int by) {
    const auto start = reinterpret_cast<std::uintptr_t>(range.data());
    const std::scoped_lock lock(mutex_);
    const auto first = cut(start);
    const auto last = cut(start + range.size());
    for (auto next = first; next != last; ++next) next->second += by;
    end_of_gpu_regions = std::max(end_of_gpu_regions.load(), last->first);
    for (const auto edge : {last, first}) {
      if (std::prev(edge)->second == edge->second) counts_.erase(edge);
    }
  }

  bool covers(const void* address) {
    const std::scoped_lock lock(mutex_);
    return count_at(reinterpret_cast<std::uintptr_t>(address)) != 0;
  }

 private:
  int count_at(std::uintptr_t address) { return std::prev(counts_.upper_bound(address))->second; }
  std::map<std::uintptr_t, int>::iterator cut(std::uintptr_t at) { return counts_.emplace(at, count_at(at)).first; }

  std::mutex mutex_;
  std::map<std::uintptr_t, int> counts_{{0, 0}};  // Each holds up to the next.
};

}  // namespace

bool lies_in_gpu_region(const void* address) noexcept { return coverage::of_process().covers(address); }

std::span<const std::byte> for_the_cpu(std::span<const std::byte> bytes) {
  if (is_on_gpu(bytes)) throw error(errc::bytes_on_gpu, make_error_code(errc::bytes_on_gpu).message());
  return bytes;
}

gpu_region::gpu_region(const placement& where, std::span<const std::byte> memory) : place(where) {
  if (place.cpu_may_touch || memory.empty()) return;
  coverage::of_process().change(memory, 1);
  memory_ = memory;
}

gpu_region::~gpu_region() {
  if (!memory_.empty()) coverage::of_process().change(memory_, -1);
}

bool gpu_region::admit(const std::shared_ptr<gpu_task>& for_peer) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return false;
  if (!for_peers_.empty() && for_peers_.back() == for_peer) return true;
  std::erase_if(for_peers_, [](const auto& task) { return task->over(); });
  for_peers_.push_back(for_peer);
  return true;
}

std::vector<std::shared_ptr<gpu_task>> gpu_region::close_to_peers() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const auto& task : for_peers_) task->withdraw(errc::access_denied);
  std::erase_if(for_peers_, [](const auto& task) { return task->over(); });
  return for_peers_;
}

}  // namespace cofab::detail
