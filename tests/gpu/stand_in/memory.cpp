// Device memory, whose addresses fault if the CPU touches them. Its bytes lie in a second mapping of the same shape.
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <map>
#include <span>

#include "state.hpp"

namespace stand_in {
namespace {

constexpr std::size_t address_space = std::size_t{64} << 30U;
constexpr std::size_t most_device_bytes = std::size_t{2} << 30U;
constexpr std::size_t page = 4096;

enum class kind : std::uint8_t { plain, mapped, pooled, managed };

struct allocation {
  std::size_t size;
  kind made_as;
  gpu_context* in;
};

/// What a dmabuf's file holds.
struct exported_range {
  address start;
  std::size_t size;
};

address reserve(int protection) {
  void* const start = ::mmap(nullptr, address_space, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) undefined("there is no address space for its memory");
  return reinterpret_cast<address>(start);
}

struct memory {
  static memory& all() {
    static auto& only = *new memory;
    return only;
  }

  /// Addresses are never used again, so a stale one is always caught.
  address take_addresses(std::size_t size) {
    return std::exchange(used, used + ((size + page - 1) / page * page) + page);
  }

  [[nodiscard]] bool is_device(address at) const { return at - device < address_space; }
  [[nodiscard]] bool is_managed(address at) const { return at - backing < address_space; }
  [[nodiscard]] std::byte* behind(address at) const {
    return reinterpret_cast<std::byte*>(is_device(at) ? at - device + backing : at);
  }

  std::pair<const address, allocation>* holding(address at) {
    auto next = allocations.upper_bound(at);
    return next == allocations.begin() || at - std::prev(next)->first >= std::prev(next)->second.size ? nullptr
                                                                                                      : &*--next;
  }

  /// The driver maps whole pages.
  bool is_mapped(address at, std::size_t size, bool in_pages = false) {
    for (const address end = at + size; at < end;) {
      const auto* const found = holding(at);
      if (!found) return false;
      at = found->first + (in_pages ? (found->second.size + page - 1) / page * page : found->second.size);
    }
    return true;
  }

  result add(address at, std::size_t size, kind made_as) {
    if (control().device_bytes + size > most_device_bytes) return out_of_memory;
    control().device_bytes += size;
    allocations[at] = {size, made_as, current_context()};
    std::memset(behind(at), 0xcd, size);
    return success;
  }

  result remove(address at) {
    const auto found = allocations.find(at);
    if (found == allocations.end()) return invalid_value;
    ::madvise(behind(at), found->second.size, MADV_DONTNEED);
    control().device_bytes -= found->second.size;
    allocations.erase(found);
    return success;
  }

  std::mutex mutex;
  address device = reserve(PROT_NONE);
  address backing = reserve(PROT_READ | PROT_WRITE);
  std::size_t used = 0;
  std::map<address, allocation> allocations;
  std::map<address, std::size_t> locked;
};

result allocate(address* made, std::size_t size, kind as) {
  if (const result status = check_unsafe(needs::context)) return status;
  if (size == 0) return invalid_value;
  if (size > most_device_bytes) return out_of_memory;
  memory& all = memory::all();
  const std::scoped_lock lock(all.mutex);
  *made = (as == kind::managed ? all.backing : all.device) + all.take_addresses(size);
  return all.add(*made, size, as);
}

void answer(int attribute, void* into, const allocation* found) {
  if (attribute == pointer_memory_type) *static_cast<unsigned*>(into) = found ? memory_type_device : 0;
  if (attribute == pointer_is_managed) *static_cast<unsigned*>(into) = found && found->made_as == kind::managed ? 1 : 0;
  if (attribute == pointer_device_ordinal) *static_cast<int*>(into) = found ? found->in->gpu : -2;
  if (attribute != pointer_context) return;
  const bool has_context = found && (found->made_as == kind::plain || found->made_as == kind::managed);
  *static_cast<context*>(into) = has_context ? found->in : nullptr;
}

}  // namespace

std::byte* bytes_at(address start, std::size_t size) {
  memory& all = memory::all();
  const std::scoped_lock lock(all.mutex);
  return (all.is_device(start) || all.is_managed(start)) && !all.is_mapped(start, size) ? nullptr : all.behind(start);
}

bool is_pageable(address start, std::size_t size) {
  memory& all = memory::all();
  const std::scoped_lock lock(all.mutex);
  if (all.is_device(start) || all.is_managed(start)) return false;
  const auto next = all.locked.upper_bound(start);
  return next == all.locked.begin() || start + size > std::prev(next)->first + std::prev(next)->second;
}

extern "C" {

result cuMemAlloc_v2(address* made, std::size_t size) { return allocate(made, size, kind::plain); }
result cuMemAllocAsync(address* made, std::size_t size, stream /*on*/) { return allocate(made, size, kind::pooled); }
result cuMemAllocManaged(address* made, std::size_t size, unsigned /*flags*/) {
  return allocate(made, size, kind::managed);
}

result cuMemFree_v2(address start) {
  if (const result status = check_unsafe(needs::context)) return status;
  synchronise_all();
  const std::scoped_lock lock(memory::all().mutex);
  return memory::all().remove(start);
}

result cuMemAddressReserve(address* made, std::size_t size, std::size_t /*alignment*/, address /*hint*/,
                           unsigned long long /*flags*/) {
  const std::scoped_lock lock(memory::all().mutex);
  *made = memory::all().device + memory::all().take_addresses(size);
  return check(needs::health);
}

result cuMemCreate(unsigned long long* handle, std::size_t /*size*/, const void* /*properties*/,
                   unsigned long long /*flags*/) {
  *handle = 1;
  return check(needs::health);
}

result cuMemMap(address at, std::size_t size, std::size_t /*offset*/, unsigned long long /*handle*/,
                unsigned long long /*flags*/) {
  const std::scoped_lock lock(memory::all().mutex);
  return memory::all().add(at, size, kind::mapped);
}

// Unlike freeing, it waits for nothing.
result cuMemUnmap(address at, std::size_t /*size*/) {
  const std::scoped_lock lock(memory::all().mutex);
  return memory::all().remove(at);
}

result cuMemSetAccess(address /*at*/, std::size_t /*size*/, const void* /*rights*/, std::size_t /*count*/) {
  return check(needs::health);
}
result cuMemRelease(unsigned long long /*handle*/) { return check(needs::health); }

result cuMemHostRegister_v2(void* start, std::size_t size, unsigned flags) {
  if (const result status = check_unsafe(needs::context)) return status;
  if (flags != host_register_portable) undefined("memory that several contexts use was not pinned as portable");
  const std::scoped_lock lock(memory::all().mutex);
  if (!memory::all().locked.emplace(reinterpret_cast<address>(start), size).second) return invalid_value;
  control().locked_bytes += size;
  return success;
}

result cuMemHostUnregister(void* start) {
  if (const result status = check_unsafe(needs::context)) return status;
  synchronise_all();
  const std::scoped_lock lock(memory::all().mutex);
  const auto found = memory::all().locked.extract(reinterpret_cast<address>(start));
  if (!found) return invalid_value;
  if (::msync(start, found.mapped(), MS_ASYNC) != 0) undefined("pinned memory was unmapped");
  control().locked_bytes -= found.mapped();
  return success;
}

result cuPointerGetAttributes(unsigned count, int* asked, void** answers, address at) {
  if (const result status = check(needs::initialisation)) return status;
  const std::scoped_lock lock(memory::all().mutex);
  const auto* const found = memory::all().holding(at);
  for (unsigned index = 0; index < count; ++index)
    answer(asked[index], answers[index], found ? &found->second : nullptr);
  return success;
}

result cuPointerSetAttribute(const void* /*value*/, int attribute, address at) {
  const std::scoped_lock lock(memory::all().mutex);
  const auto* const found = memory::all().holding(at);
  if (!found || attribute != pointer_sync_memops) return invalid_value;
  return found->second.made_as == kind::plain ? check(needs::health) : not_supported;
}

// Of mapped memory, it gives one mapping.
result cuMemGetAddressRange_v2(address* start, std::size_t* size, address at) {
  if (const result status = check(needs::context)) return status;
  const std::scoped_lock lock(memory::all().mutex);
  const auto* const found = memory::all().holding(at);
  if (!found) return not_found;
  *start = found->first;
  *size = found->second.size;
  return success;
}

result cuMemGetHandleForAddressRange(void* fd, address start, std::size_t size, int type,
                                     unsigned long long /*flags*/) {
  if (const result status = check_unsafe(needs::context)) return status;
  memory& all = memory::all();
  const std::scoped_lock lock(all.mutex);
  if (type != handle_type_dmabuf || start % page != 0 || size % page != 0 || !all.is_mapped(start, size, true))
    return invalid_value;
  if (const kind made_as = all.holding(start)->second.made_as; made_as == kind::managed || made_as == kind::pooled)
    return not_supported;
  const int made = *static_cast<int*>(fd) = ::memfd_create("dmabuf", MFD_CLOEXEC);
  const exported_range range{start, size};
  return ::write(made, &range, sizeof range) == sizeof range ? success : out_of_memory;
}

// For a process that preloads this library. Soft-RoCE takes no dmabuf, so it is given the bytes behind one.
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, std::uint64_t offset, std::size_t length, std::uint64_t iova, int fd,
                          int access) {
  exported_range range{};
  const bool is_valid = ::pread(fd, &range, sizeof range, 0) == sizeof range && offset + length <= range.size &&
                        iova % page == offset % page;
  if (!is_valid || range.size > control().bar_size) {
    errno = is_valid ? ENOMEM : EINVAL;
    return nullptr;
  }
  return ::ibv_reg_mr_iova2(pd, memory::all().behind(range.start + offset), length, iova,
                            static_cast<unsigned>(access));
}

}  // extern "C"

}  // namespace stand_in
