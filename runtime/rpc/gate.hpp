// A handler that has started makes its reply whether or not there is room for it. So one whose reply may be large runs
// on an executor that can leave it suspended until there is.
#pragma once

#include <deque>
#include <functional>

#include "rpc/served_call.hpp"

namespace cofab::rpc::detail {

/// Whatever resumes one worker's coroutines passes through this. As a node, it is among its server's closed gates.
class gate final : public list_node, public std::enable_shared_from_this<gate> {
 public:
  /// The loop's executor, behind this gate. It may be used from any thread.
  [[nodiscard]] asio::any_io_executor executor(loop& owner);

  template <class Function>
  void pass(Function& step) {
    if ((held_.empty() && is_open()) || carries_claim()) return step();
    hold([kept = std::make_shared<Function>(std::move(step))] { (*kept)(); });
  }

  /// Runs what it holds, for as long as there is room.
  void release();
  /// Destroys what it holds, and so the coroutines.
  void abandon() noexcept;

  served_call* call = nullptr;  // Whose handler the worker is running.

 private:
  [[nodiscard]] bool is_open() const noexcept { return !call || !call->must_pause(); }
  /// A step that brings a message or an item is never held: under `||`, one that is held ahead of it would drop that.
  [[nodiscard]] bool carries_claim() const noexcept { return call && call->owner().after_claim(); }
  void hold(std::function<void()> step);

  std::deque<std::function<void()>> held_;
};

}  // namespace cofab::rpc::detail
