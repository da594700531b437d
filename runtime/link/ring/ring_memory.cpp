#include "link/ring/ring_memory.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "link/interfaces.hpp"
#include "protocol/ring.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

constexpr std::size_t ring_size = protocol::ring_control::memory_size;
constexpr off_t file_size = 2 * ring_size;

// The kernel backs whole pages, and takes advice only from the start of one. A ring's larger sizes are whole pages too.
std::size_t least_backed() noexcept {
  return std::max(protocol::ring_control::least_used, static_cast<std::size_t>(::getpagesize()));
}

// Going past this limit is a signal, and not only an error.
void check_file_size_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < file_size) {
    raise(errc::out_of_resources, "shared memory takes a file of {} bytes, and the limit (ulimit -f) is {}", file_size,
          limit.rlim_cur);
  }
}

// A file that could shrink, or that is of huge pages, would let its sender kill us with a fault.
mapping map_checked(const unique_fd& file) {
  struct stat status{};
  struct statfs system{};
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (static_cast<unsigned>(seals) & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0 ||
      status.st_size != file_size || ::fstatfs(file.get(), &system) != 0 || system.f_type != TMPFS_MAGIC) {
    raise(errc::incompatible_peer, "what it passed is not sealed shared memory of {} bytes", file_size);
  }
  for (const off_t start : {off_t{0}, off_t{ring_size}}) {
    if (::fallocate(file.get(), 0, start, static_cast<off_t>(least_backed())) != 0)
      raise(errc::out_of_resources, "shared memory could not be backed: {}", std::generic_category().message(errno));
  }
  return {file.get(), file_size};
}

}  // namespace

unique_fd ring_memory::create_file() {
  check_file_size_limit();
  unique_fd file(::memfd_create("cofab-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), file_size) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    raise_errno("shared memory could not be made");
  }
  return file;
}

ring_memory::ring_memory(const unique_fd& file, protocol::role side, registry& limits)
    : limits_(limits),
      least_(limits.reserve(least_backed())),
      mapped_(map_checked(file)),
      outgoing_(&mapped_.bytes()[side == protocol::role::dialler ? 0 : ring_size]),
      incoming_(&mapped_.bytes()[side == protocol::role::dialler ? ring_size : 0]) {}

bool ring_memory::back(std::size_t bytes) noexcept {
  if (bytes <= backed()) return true;
  budget::ticket share = limits_.try_reserve(bytes - least_.amount());
  if (!share || ::madvise(outgoing_ + backed(), bytes - backed(), MADV_POPULATE_WRITE) != 0) return false;
  more_ = std::move(share);
  return true;
}

void ring_memory::shrink() noexcept {
  if (more_ && ::madvise(outgoing_ + least_.amount(), more_.amount(), MADV_REMOVE) == 0) more_ = {};
}

}  // namespace cofab::detail
