// How operations come to start after the work that the program has queued on a GPU.
#pragma once

#include <cofab/detail/region_view.hpp>

#include "loop/remote_wake.hpp"
#include "memory/gpu.hpp"

namespace cofab::detail {

/// What operations on a region wait for, in place of its GPU's default stream.
struct gpu_order {
  std::shared_ptr<region_state> state;
  std::vector<void*> streams;  // As each is when the operation starts.
  gpu_events events;
};

/// The same memory, which waits for that stream as well. These throw errc::invalid_argument for host memory.
region_view after_stream(const region_view& memory, void* stream);
/// The same for events, and with its streams as they are now. With it one thread can order an operation that another is
/// to start.
region_view after_events(const region_view& memory, const gpu_events& events);

/// Copy between the start of a region of either kind and the host's memory, and block until that is over. They throw
/// cofab::error.
void copy_out(const region_view& from, std::span<std::byte> to);
void copy_in(std::span<const std::byte> from, const region_view& to);

/// Collects what one operation waits for, with one event for each stream.
class awaited_work {
 public:
  /// Does nothing for host memory. Throws cofab::error.
  void add(const region_view& memory);
  /// One that has yet to be submitted, or null if there is nothing to wait for.
  [[nodiscard]] std::shared_ptr<gpu_task> task() const;

 private:
  void add(gpu& on, void* stream);

  std::vector<std::pair<gpu*, void*>> streams_;
  gpu_events events_;
};

/// Calls `then` on the loop once a task is over, or with a cancellation if the io_context goes first. That may destroy
/// this, and destroying it sooner withdraws the task.
class gpu_wait final : timer {
 public:
  gpu_wait(loop& on, std::shared_ptr<gpu_task> task, std::function<void(std::error_code)> then);
  ~gpu_wait() override;

 private:
  void on_expiry() override {
    if (!owner().winding_down()) return std::exchange(then_, nullptr)(task_->result());
    expire_after(clamped(std::chrono::hours::max()));  // To be abandoned.
  }
  void on_abandoned() override { std::exchange(then_, nullptr)(cancelled()); }

  std::shared_ptr<gpu_task> task_;
  std::function<void(std::error_code)> then_;
  std::shared_ptr<remote_wake> wake_;
};

}  // namespace cofab::detail
