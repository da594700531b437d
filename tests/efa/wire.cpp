#include "wire.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <system_error>

namespace efa_stand_in {
namespace {

// A mailbox's owner locks the byte of its number, so the kernel tells who has died.
flock lock_on(std::uint32_t number, short type) noexcept {
  flock range{};
  range.l_type = type;
  range.l_start = number;
  range.l_len = 1;
  return range;
}

}  // namespace

wire::wire(const std::filesystem::path& file) : file_(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
  if (file_.get() < 0 || ::ftruncate(file_.get(), sizeof(layout)) != 0)
    throw std::system_error(errno, std::generic_category(), file);
  void* const mapped = ::mmap(nullptr, sizeof(layout), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  shared_.reset(static_cast<layout*>(mapped));
  ::madvise(mapped, sizeof(layout), MADV_RANDOM);  // The file is sparse, and reading ahead would fill it.
  bell_ = shared_->next_bell++ % shared_->bells.size();
}

void wire::unmapper::operator()(layout* mapped) const noexcept { ::munmap(mapped, sizeof(layout)); }

// Numbers go round, so that whoever still writes to a closed mailbox is long done when it is used again.
std::uint32_t wire::claim() {
  for (unsigned attempt = 0; attempt < most_queue_pairs; ++attempt) {
    const std::uint32_t number = shared_->next_number++ % most_queue_pairs;
    flock range = lock_on(number, F_WRLCK);
    if (ours_[number] || ::fcntl(file_.get(), F_OFD_SETLK, &range) != 0) continue;
    ours_[number] = true;
    std::construct_at(&at(number))->bell = bell_;
    return number;
  }
  throw std::system_error(ENOMEM, std::generic_category());
}

void wire::open(std::uint32_t number) noexcept { at(number).incarnation = ++shared_->last_serial; }

void wire::release(std::uint32_t number) noexcept {
  at(number).incarnation = 0;
  ::madvise(&contents(number), sizeof(mailbox_contents), MADV_REMOVE);
  ours_[number] = false;
  flock range = lock_on(number, F_UNLCK);
  ::fcntl(file_.get(), F_OFD_SETLK, &range);
}

std::uint64_t wire::incarnation(std::uint32_t number) const noexcept {
  if (number >= most_queue_pairs) return 0;
  flock range = lock_on(number, F_WRLCK);
  const bool owned = ours_[number] || (::fcntl(file_.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK);
  return owned ? at(number).incarnation.load() : 0;
}

void wire::ring(const mailbox& of) const noexcept {
  std::atomic<std::uint32_t>& bell = shared_->bells[of.bell];
  ++bell;
  ::syscall(SYS_futex, &bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void wire::await_ring(std::uint32_t rings_seen) const noexcept {
  ::syscall(SYS_futex, &shared_->bells[bell_], FUTEX_WAIT, rings_seen, nullptr, nullptr, 0);
}

}  // namespace efa_stand_in
