#pragma once

#include <algorithm>

#include "loop/loop.hpp"

namespace cofab::detail {

/// Calls a member again and again, ever more slowly, while something is awaited that no wake-up is promised for.
template <class Owner, void (Owner::*Member)()>
class backstop {
 public:
  backstop(loop& on, Owner& holder) noexcept : timer_(on, holder) {}

  void keep_trying() {
    if (timer_.pending()) return;
    delay_ = std::clamp<duration>(delay_ * 2, std::chrono::microseconds(100), std::chrono::milliseconds(10));
    timer_.expire_after(delay_);
  }

  void stop() noexcept {
    delay_ = {};
    if (timer_.pending()) timer_.stop();
  }

 private:
  member_timer<Owner, Member> timer_;
  duration delay_{};
};

}  // namespace cofab::detail
