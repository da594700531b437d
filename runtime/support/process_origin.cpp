#include "support/process_origin.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>

#include <algorithm>
#include <atomic>

#include "support/unique_fd.hpp"

namespace cofab::detail {
namespace {

constinit std::atomic<unsigned> forks = 0;
constinit std::atomic<unsigned> oldest_own_generation = 0;

unsigned this_generation() noexcept {
  [[maybe_unused]] static const int counting =
      ::pthread_atfork(nullptr, nullptr, [] { oldest_own_generation = ++forks; });
  return forks;
}

}  // namespace

process_origin::process_origin() noexcept : generation_(this_generation()) {}

bool process_origin::inherited() const noexcept { return generation_ < oldest_own_generation; }

void process_origin::take_over() const noexcept {
  oldest_own_generation = std::min(oldest_own_generation.load(), generation_);
}

void blank_fd(int fd) noexcept {
  unique_fd empty(::epoll_create1(EPOLL_CLOEXEC));
  if (!empty) {  // No other number is free.
    ::close(fd);
    empty = unique_fd(::epoll_create1(EPOLL_CLOEXEC));
  }
  if (empty.get() == fd) return empty.leak();
  ::dup3(empty.get(), fd, O_CLOEXEC);
}

}  // namespace cofab::detail
