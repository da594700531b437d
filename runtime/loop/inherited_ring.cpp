#include "loop/inherited_ring.hpp"

#include <cofab/detail/build_config.hpp>

#if COFAB_IO_URING
#include <fcntl.h>
#include <liburing.h>
#include <sys/mman.h>

#include <tuple>
#endif

namespace cofab::detail {

void inherited_ring::forget() noexcept {
  real_file_ = {};
  real_tail_ = nullptr;
  left_ = false;
}

#if COFAB_IO_URING
namespace {

void blank(void* start, std::size_t size) noexcept {
  std::ignore = ::mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

std::size_t size_of_entries(const ::io_uring& ring) noexcept { return *ring.sq.kring_entries * sizeof(::io_uring_sqe); }

}  // namespace

void inherited_ring::set_aside() noexcept {
  if (left_ || real_tail_) return;
  void* const own =
      ::mmap(nullptr, size_of_entries(*ring_), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  real_entries_ = ring_->sq.sqes;
  if (own != MAP_FAILED) ring_->sq.sqes = static_cast<::io_uring_sqe*>(own);
  first_own_ = ring_->sq.sqe_tail;
  tail_ = *ring_->sq.ktail;
  real_tail_ = std::exchange(ring_->sq.ktail, &tail_);
  real_file_ = unique_fd(::fcntl(ring_->ring_fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  ::dup3(unique_fd(::open("/", O_PATH | O_CLOEXEC)).get(), ring_->ring_fd, O_CLOEXEC);
}

void inherited_ring::take_back() noexcept {
  if (!real_tail_) return;
  ::io_uring_sq& queue = ring_->sq;
  ::io_uring_sqe* const own = std::exchange(queue.sqes, real_entries_);
  for (; first_own_ != queue.sqe_tail; ++first_own_)
    queue.sqes[first_own_ & *queue.kring_mask] = own[first_own_ & *queue.kring_mask];
  if (own != queue.sqes) ::munmap(own, size_of_entries(*ring_));
  queue.ktail = real_tail_;
  *queue.ktail = tail_;
  ::dup3(real_file_.get(), ring_->ring_fd, O_CLOEXEC);
  forget();
}

void inherited_ring::leave() noexcept {
  set_aside();
  if (std::exchange(left_, true)) return;
  blank(ring_->sq.ring_ptr, ring_->sq.ring_sz);
  blank(ring_->cq.ring_ptr, ring_->cq.ring_sz);
  real_file_ = {};
}
#else
void inherited_ring::set_aside() noexcept {}
void inherited_ring::take_back() noexcept {}
void inherited_ring::leave() noexcept {}
#endif

}  // namespace cofab::detail
