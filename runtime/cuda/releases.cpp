#include "cuda/releases.hpp"

#include <cstdlib>
#include <deque>

#include "cuda/driver.hpp"
#include "loop/background_step.hpp"
#include "support/log.hpp"

namespace cofab::detail::cuda {
namespace {

class releaser {
 public:
  static releaser& of_process() {
    static auto& only = *new releaser;  // Regions may outlive every static object.
    return only;
  }

  void add(context in, std::function<void()> release) {
    const std::scoped_lock lock(mutex_);
    if (is_ending_) return;
    if (!is_running_) run_after(thread_, [this] { work(); });
    is_running_ = true;
    waiting_.emplace_back(in, std::move(release));
  }

  void await(bool ending) {
    std::unique_lock lock(mutex_);
    is_ending_ = is_ending_ || ending;
    idle_.wait(lock, [this] { return !is_running_; });
  }

 private:
  // No call may be inside the driver when that shuts down, which it does after this has run.
  releaser() {
    (void)std::atexit([] {
      if (!is_inherited()) of_process().await(true);
    });
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (!waiting_.empty() && !is_ending_) {
      auto [in, release] = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      try {
        const scope entered(in);
        std::exchange(release, nullptr)();
      } catch (const error& failure) {
        log(log_level::debug, "memory is left to the driver: {}", failure.what());
      }
      lock.lock();
    }
    is_running_ = false;
    idle_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<std::pair<context, std::function<void()>>> waiting_;
  std::jthread thread_;
  bool is_running_ = false;
  bool is_ending_ = false;
};

}  // namespace

void release_later(context in, std::function<void()> release) noexcept {
  try {
    if (!is_inherited()) releaser::of_process().add(in, std::move(release));
  } catch (const std::exception& failure) {
    log(log_level::warning, "memory of a GPU's could not be released: {}", failure.what());
  }
}

void await_releases() { releaser::of_process().await(false); }

}  // namespace cofab::detail::cuda
