#pragma once

#include <sodium.h>

#include <type_traits>

namespace cofab::detail {

/// Unpredictable, for keys and nonces.
template <class T>
  requires std::is_trivially_copyable_v<T>
T random_value() noexcept {
  T value;
  randombytes_buf(&value, sizeof value);
  return value;
}

}  // namespace cofab::detail
