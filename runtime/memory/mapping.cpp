#include "memory/mapping.hpp"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

/// The kernel joins neighbouring mappings, and refuses to cut one out again once the process has too many. Such ranges
/// lose their pages at once, and are unmapped when the kernel allows.
class unmapper {
 public:
  static unmapper& of_process() {
    static auto& only = *new unmapper;  // Mappings may outlive every static object.
    return only;
  }

  void unmap(std::byte* start, std::size_t size) noexcept {
    const bool done = ::munmap(start, size) == 0;
    if (done && !any_) return;
    const std::scoped_lock lock(mutex_);
    if (!done) keep(start, size);
    // Each success may have made room for another.
    while (done && !refused_.empty() && ::munmap(refused_.begin()->first, refused_.begin()->second) == 0)
      refused_.erase(refused_.begin());
    any_ = !refused_.empty();
  }

 private:
  void keep(std::byte* start, std::size_t size) noexcept {
    ::madvise(start, size, MADV_DONTNEED);
    try {
      refused_.emplace(start, size);
    } catch (const std::bad_alloc&) {
      log(log_level::warning, "{} bytes of address space are lost, for lack of memory to note them in", size);
    }
  }

  std::mutex mutex_;
  std::map<std::byte*, std::size_t> refused_;
  std::atomic<bool> any_ = false;
};

std::span<std::byte> map(std::size_t size, int flags, int file) {
  if (size == 0) return {};
  unmapper::of_process();  // Made now, while a failure can still be reported.
  void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  if (start == MAP_FAILED) {
    raise(errc::out_of_resources, "{} bytes could not be allocated ({}): ask for less, or free some memory", size,
          std::generic_category().message(errno));
  }
  return {static_cast<std::byte*>(start), size};
}

}  // namespace

mapping::mapping(std::size_t size) : bytes_(map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1)) {
  // Fewer faults, and fewer translations for a NIC to hold. Only advice, so its failure means nothing.
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  if (size >= 2 * huge_page) ::madvise(bytes_.data(), size, MADV_HUGEPAGE);
}

mapping::mapping(int file, std::size_t size) : bytes_(map(size, MAP_SHARED, file)) {}

mapping::~mapping() {
  if (!bytes_.empty()) unmapper::of_process().unmap(bytes_.data(), bytes_.size());
}

}  // namespace cofab::detail
