#pragma once

#include <exception>
#include <thread>

#include "loop/loop.hpp"

namespace cofab::detail {

/// Work that may block, on a thread of its own. It cannot be interrupted, so it is left to finish by itself once it is
/// disowned, which destroying this does too.
class background_step {
 public:
  /// `then` runs on the loop, with what `work` threw, if anything.
  void run(loop& owner, std::function<void()> work, std::function<void(const std::exception_ptr&)> then) {
    then_ = std::make_shared<decltype(then)>(std::move(then));
    std::thread([work = std::move(work), home = owner.shared_from_this(), waiting = std::weak_ptr(then_)] {
      std::exception_ptr failure;
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      home->post([waiting, failure] {
        if (const auto wanted = waiting.lock()) (*wanted)(failure);
      });
    }).detach();
  }

  void disown() noexcept { then_.reset(); }

 private:
  std::shared_ptr<std::function<void(const std::exception_ptr&)>> then_;
};

}  // namespace cofab::detail
