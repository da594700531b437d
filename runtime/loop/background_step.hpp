#pragma once

#include <any>
#include <exception>
#include <thread>

#include "loop/loop.hpp"

namespace cofab::detail {

/// Runs `work` on a thread that takes no signals, once `last` has ended. Joining `last` then waits for this work too.
void run_after(std::jthread& last, std::function<void()> work);

/// Work that may block, on another thread. It cannot be interrupted, so once it is disowned, which destroying this does
/// too, it is dropped if it has not begun and is otherwise left to finish by itself.
class background_step {
 public:
  /// For the whole process. Further work waits for one of them.
  static constexpr std::size_t most_threads = 32;

  /// It runs on the loop, with what the work threw, if anything.
  using continuation = std::function<void(const std::exception_ptr&)>;
  using sharing_continuation = std::function<void(const std::exception_ptr&, const std::any& result)>;

  void run(loop& owner, std::function<void()> work, continuation then);
  /// If work of that name is waiting or running, this shares its result, so a question that hangs holds only one
  /// thread.
  void share(loop& owner, const std::string& name, std::function<std::any()> work, sharing_continuation then);
  /// On a thread of its own, as the function of this name has it.
  void run_after(std::jthread& last, loop& owner, std::function<void()> work, continuation then);

  void disown() noexcept { then_.reset(); }

 private:
  std::shared_ptr<sharing_continuation> then_;
};

}  // namespace cofab::detail
