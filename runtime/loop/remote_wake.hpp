#pragma once

#include <atomic>

#include "loop/loop.hpp"

namespace cofab::detail {

/// Lets any thread have a loop call one function. Several requests may share a call.
class remote_wake : public std::enable_shared_from_this<remote_wake> {
 public:
  remote_wake(loop& on, std::function<void()> call) : home_(on.shared_from_this()), call_(std::move(call)) {}

  void request() {
    if (requested_.exchange(true)) return;
    home_->post([self = shared_from_this()] {
      self->requested_ = false;
      if (self->is_wanted_) self->call_();
    });
  }
  /// For the loop's thread. The function is not called again.
  void close() noexcept { is_wanted_ = false; }

 private:
  std::shared_ptr<loop> home_;
  std::function<void()> call_;
  std::atomic<bool> requested_ = false;
  bool is_wanted_ = true;
};

}  // namespace cofab::detail
