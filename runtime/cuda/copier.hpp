#pragma once

#include <array>
#include <deque>
#include <list>
#include <thread>

#include <cofab/error.hpp>

#include "cuda/driver.hpp"

namespace cofab::detail::cuda {

/// The thread that carries out one GPU's tasks, so that no loop makes a call that could block. It polls for their end:
/// a callback from the driver would never come after a kernel's fault. It sleeps while it has no task, and is never
/// destroyed.
class copier {
 public:
  copier(gpu& of, context in) noexcept : gpu_(of), context_(in) {}

  /// Throws std::system_error if the thread cannot be started.
  void submit(std::shared_ptr<gpu_task> task);

 private:
  struct running_task {
    std::shared_ptr<gpu_task> task;
    std::unique_ptr<recorded_event> end;
    std::error_code failure;
  };
  /// A GPU copies in both directions at once, so each has a stream.
  struct one_way {
    own_stream on;
    std::deque<std::shared_ptr<gpu_task>> ready;
    std::deque<running_task> running;
  };

  [[noreturn]] void work();
  /// These three return whether they got anywhere.
  bool step();
  bool look_at_events();
  bool advance(one_way& way);
  [[nodiscard]] bool may_begin() const;
  void make_ready(std::shared_ptr<gpu_task> task);
  void begin(one_way& way, std::shared_ptr<gpu_task> task);
  void enqueue(const gpu_task& task, stream on);
  void lock_pages(staging_pages& pages);
  void fail_all(const error& cause);
  std::error_code report(const error& failure);

  gpu& gpu_;
  context context_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<std::shared_ptr<gpu_task>> submitted_;
  std::jthread thread_;

  // Only for the thread.
  std::list<std::shared_ptr<gpu_task>> awaiting_events_;
  std::array<one_way, 2> ways_;
  std::size_t first_way_ = 0;  // They take turns.
  std::size_t second_way_ = 1;
  std::string last_failure_;
};

}  // namespace cofab::detail::cuda
