// The native side of one of Python's event loops.
#pragma once

#include <deque>

#include "operation.hpp"

namespace cofab::python {

/// Hears of the ends of an event loop's operations. Between its passes, that loop also polls the engines on which it
/// has just started a brief one, if they have lent it their batons. For the event loop's thread, under the GIL.
class event_loop_mail {
 public:
  [[nodiscard]] int fd() const noexcept { return ended_->fd(); }

  /// As `operation::start`. Returns whether to poll for it.
  bool start(const operation_ptr& op, std::uint64_t token);
  /// The tokens of those that have ended.
  std::vector<std::uint64_t> take() noexcept { return ended_->take(); }

  [[nodiscard]] bool should_poll() const noexcept;
  /// Polls without the GIL, for a few microseconds at most, and gives the tokens of those that have ended.
  std::vector<std::uint64_t> poll();

 private:
  struct awaited {
    std::weak_ptr<operation> op;
    steady_clock::time_point until;
  };

  std::shared_ptr<completions> ended_ = std::make_shared<completions>();
  std::deque<awaited> awaited_;  // Oldest first.
};

void bind_event_loops(nb::module_& module);

}  // namespace cofab::python
