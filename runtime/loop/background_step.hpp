#pragma once

#include <exception>
#include <thread>

#include "loop/loop.hpp"

namespace cofab::detail {

/// Work that may block, on a thread of its own. It cannot be interrupted, so it is left to finish by itself once it is
/// disowned, which destroying this does too.
class background_step {
 public:
  using continuation = std::function<void(const std::exception_ptr&)>;

  /// `then` runs on the loop, with what `work` threw, if anything.
  void run(loop& owner, std::function<void()> work, continuation then) {
    std::jthread alone;
    run_after(alone, owner, std::move(work), std::move(then));
    alone.detach();
  }

  /// The same, once `last` has ended. Joining `last` then waits for this work too.
  void run_after(std::jthread& last, loop& owner, std::function<void()> work, continuation then) {
    then_ = std::make_shared<continuation>(std::move(then));
    last = std::jthread([before = std::move(last), work = std::move(work), home = owner.shared_from_this(),
                         waiting = std::weak_ptr(then_)]() mutable {
      if (before.joinable()) before.join();
      std::exception_ptr failure;
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      home->post([waiting, failure] {
        if (const auto wanted = waiting.lock()) (*wanted)(failure);
      });
    });
  }

  void disown() noexcept { then_.reset(); }

 private:
  std::shared_ptr<continuation> then_;
};

}  // namespace cofab::detail
