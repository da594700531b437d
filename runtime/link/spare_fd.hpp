#pragma once

#include <fcntl.h>

#include "support/unique_fd.hpp"

namespace cofab::detail {

/// A listener that has run out of fds gives this one up, so that it can accept a client and tell it so.
class spare_fd {
 public:
  spare_fd() noexcept { take_back(); }

  /// Each returns whether it could.
  bool give_up() noexcept { return static_cast<bool>(std::exchange(held_, {})); }
  bool take_back() noexcept {
    if (!held_) held_ = unique_fd(::open("/", O_PATH | O_CLOEXEC));
    return static_cast<bool>(held_);
  }

 private:
  unique_fd held_;
};

}  // namespace cofab::detail
