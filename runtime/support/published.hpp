// Plain counts that one thread changes and any may read. Neither costs more than an ordinary access.
#pragma once

#include <atomic>
#include <type_traits>

namespace cofab::detail {

/// For the thread that owns the count, which may read it as it likes.
template <class T>
[[gnu::always_inline]] inline void publish(T& count, std::type_identity_t<T> value) noexcept {
  std::atomic_ref(count).store(value, std::memory_order_relaxed);
}

template <class T>
T published(const T& count) noexcept {
  return std::atomic_ref(const_cast<T&>(count)).load(std::memory_order_relaxed);
}

}  // namespace cofab::detail
