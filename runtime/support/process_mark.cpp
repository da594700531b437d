#include "support/process_mark.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>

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

process_mark::process_mark() noexcept : generation_(this_generation()) {}

bool process_mark::inherited() const noexcept { return generation_ < oldest_own_generation; }

void process_mark::take_over() const noexcept {
  oldest_own_generation = std::min(oldest_own_generation.load(), generation_);
}

}  // namespace cofab::detail
