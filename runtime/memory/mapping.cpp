#include "memory/mapping.hpp"

#include <sys/mman.h>

#include <cerrno>

#include "support/log.hpp"

namespace cofab::detail {

mapping::mapping(std::size_t size) {
  if (size == 0) return;
  void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    raise(errc::out_of_resources, "{} bytes could not be allocated ({}): ask for less, or free some memory", size,
          std::generic_category().message(errno));
  }
  bytes_ = {static_cast<std::byte*>(start), size};
  // Fewer faults, and fewer translations for a NIC to hold. Only advice, so its failure means nothing.
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  if (size >= 2 * huge_page) ::madvise(start, size, MADV_HUGEPAGE);
}

mapping::~mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

}  // namespace cofab::detail
