// What the loop needs from whatever runs it.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <cofab/detail/timer.hpp>
#include <cofab/options.hpp>

namespace cofab::detail {

class poller;

enum class readiness : std::uint8_t { readable, writable };

/// A one-shot wait for an fd that someone else owns. Destroy it before closing the fd.
class fd_watch {
 public:
  virtual ~fd_watch() = default;
  /// Does nothing while a wait is outstanding.
  virtual void arm() = 0;
};

class driver {
 public:
  /// Has `loop::turn` called soon, after whatever else is ready.
  virtual void schedule_turn() = 0;
  /// Has a turn happen no later than this; nothing cancels that.
  virtual void wake_at(std::optional<time_point> when) = 0;
  virtual std::unique_ptr<fd_watch> watch(int fd, readiness awaited, poller& target) = 0;
  /// The one call that may come from any thread.
  virtual void post(std::function<void()> job) = 0;
  [[nodiscard]] virtual event_loop_kind kind() const noexcept { return event_loop_kind::epoll; }
  /// These two are as the loop's `require_own` and `bind_to_process`.
  virtual void take_over() {}
  virtual void bind_to_process() noexcept {}
  /// Whether a child may take the loop over, as a daemon does. A listener that closes must then leave the child's
  /// alone.
  [[nodiscard]] virtual bool on_offer() const noexcept { return false; }

 protected:
  ~driver() = default;
};

}  // namespace cofab::detail
