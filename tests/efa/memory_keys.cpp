#include "memory_keys.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <system_error>

namespace efa_stand_in {
namespace {

// As pinning does, this faults the pages in, and fails if they are missing or lack the right.
void touch_pages(void* memory, std::size_t size, bool writing) {
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(memory) % static_cast<std::size_t>(::getpagesize());
  const int advice = writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (::madvise(static_cast<std::byte*>(memory) - offset, size + offset, advice) != 0)
    throw std::system_error(EFAULT, std::generic_category());
}

// Nothing is really locked, so the limit is kept only where a test asks for it.
bool exceeds_memlock(std::size_t bytes) noexcept {
  rlimit limit{};
  return std::getenv("EFA_STAND_IN_MEMLOCK") && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && bytes > limit.rlim_cur;
}

}  // namespace

ibv_mr& memory_keys::add(ibv_pd& domain, void* memory, std::size_t size, unsigned rights) {
  const bool writable = (rights & IBV_ACCESS_LOCAL_WRITE) != 0;
  if (size == 0 || ((rights & IBV_ACCESS_REMOTE_WRITE) != 0 && !writable))
    throw std::system_error(EINVAL, std::generic_category());
  if (exceeds_memlock(bytes_ + size)) throw std::system_error(ENOMEM, std::generic_category());
  touch_pages(memory, size, writable);
  if (free_keys_.empty()) {
    free_keys_.push_back(static_cast<std::uint32_t>(by_key_.size()));
    by_key_.emplace_back();
  }
  const std::uint32_t key = free_keys_.back();
  by_key_[key] = std::make_unique<registration>(ibv_mr{domain.context, &domain, memory, size, key, key, key}, rights);
  free_keys_.pop_back();
  bytes_ += size;
  return by_key_[key]->region;
}

void memory_keys::remove(const ibv_mr& region) {
  bytes_ -= region.length;
  by_key_[free_keys_.emplace_back(region.lkey)].reset();
}

std::byte* memory_keys::find(const ibv_pd* domain, const ibv_sge& range, unsigned rights) const noexcept {
  const registration* const known = range.lkey < by_key_.size() ? by_key_[range.lkey].get() : nullptr;
  if (!known || known->region.pd != domain || (known->rights & rights) != rights) return nullptr;
  const std::uint64_t offset = range.addr - reinterpret_cast<std::uintptr_t>(known->region.addr);
  if (offset > known->region.length || range.length > known->region.length - offset) return nullptr;
  return static_cast<std::byte*>(known->region.addr) + offset;
}

bool memory_keys::allows(const ibv_pd* domain, std::span<const ibv_sge> ranges, unsigned rights) const noexcept {
  return std::ranges::all_of(ranges,
                             [&](const ibv_sge& range) { return range.length == 0 || find(domain, range, rights); });
}

std::size_t size_of(std::span<const ibv_sge> ranges) noexcept {
  std::size_t total = 0;
  for (const ibv_sge& range : ranges) total += range.length;
  return total;
}

void gather(std::span<const ibv_sge> from, std::byte* to) noexcept {
  for (const ibv_sge& range : from) to = std::copy_n(reinterpret_cast<const std::byte*>(range.addr), range.length, to);
}

void scatter(std::span<const std::byte> from, std::span<const ibv_sge> to) noexcept {
  for (const ibv_sge& range : to) {
    const std::size_t size = std::min<std::size_t>(range.length, from.size());
    std::ranges::copy(from.first(size), reinterpret_cast<std::byte*>(range.addr));
    from = from.subspan(size);
  }
}

}  // namespace efa_stand_in
