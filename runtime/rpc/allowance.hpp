// How the servers of a group keep one set of limits without meeting at every call. No I/O.
//
// Each holds a little more than it uses, and goes to the ledger only to change that. While any server has calls that
// wait, none holds more than it uses, and a handler's place that comes free goes to the server that has waited longest.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace cofab::rpc::detail {

class allowance;

/// What all the servers hold. The counts may be read without the lock.
class ledger {
 public:
  explicit ledger(std::size_t servers) noexcept : servers_(servers) {}

  std::atomic<std::size_t> sessions = 0;
  std::atomic<std::size_t> starved_sessions = 0;

 private:
  friend class allowance;

  std::size_t servers_;
  std::atomic<std::size_t> places_ = 0;
  std::array<std::atomic<std::size_t>, 2> memory_{};
  std::atomic<std::size_t> busy_sessions_ = 0;
  std::atomic<std::size_t> waiting_servers_ = 0;

  std::mutex mutex_;
  std::vector<allowance*> members_;
  std::deque<allowance*> line_;        // For a place.
  std::vector<allowance*> listeners_;  // For word of anything that is given back.
  std::uint64_t returns_ = 0;
};

/// What one server holds of its group's limits. It is for that server's thread.
class allowance {
 public:
  /// `wake` is called on any thread, when the server should `settle` and try its calls again.
  allowance(std::shared_ptr<ledger> group, std::size_t max_places, std::size_t max_memory, std::function<void()> wake);
  allowance(const allowance&) = delete;
  allowance& operator=(const allowance&) = delete;
  ~allowance();

  [[nodiscard]] ledger& group() const noexcept { return *group_; }
  [[nodiscard]] std::size_t others_places() const noexcept { return group_->places_ - places_; }
  [[nodiscard]] std::size_t others_memory(std::size_t kind) const noexcept {
    return group_->memory_[kind] - memory_[kind];
  }
  [[nodiscard]] std::size_t others_busy_sessions() const noexcept { return group_->busy_sessions_ - busy_sessions_; }

  /// Whether there is a place for one more than are `running`. If not, the server gets in line for one.
  bool has_place(std::size_t running) { return running < places_ || group_->places_ < max_places_ || join_line(); }
  /// Whether it holds that place now. Another server may have been quicker.
  bool secure_place(std::size_t running) { return running < places_ || take_places(); }

  /// Holds `used` bytes of that kind, if `fits()` with no other server in between.
  template <class Fits>
  bool secure_memory(std::size_t kind, std::size_t used, Fits fits) {
    if (used <= memory_[kind]) return true;
    const std::scoped_lock lock(group_->mutex_);
    if (!fits()) return false;
    hold_memory(kind, used + spare(spare_memory_[kind]));
    return true;
  }

  /// These two follow a change in what the server uses.
  void settle_places(std::size_t running, std::size_t busy_sessions) noexcept {
    if (places_ > running + (2 * spare(spare_places_))) return_places(running, busy_sessions);
  }
  void settle_memory(std::size_t kind, std::size_t used) noexcept {
    if (used <= memory_[kind] && memory_[kind] <= used + (2 * spare(spare_memory_[kind]))) return;
    const std::scoped_lock lock(group_->mutex_);
    hold_memory(kind, used + spare(spare_memory_[kind]));
  }

  /// The server has started what it can, and says what its other calls need: any place, or more room than there is.
  /// Returns whether room may have come since they were last looked at. If not, it is woken when some does.
  [[nodiscard]] bool report(bool needs_place, bool needs_room) {
    return (in_line_ || waits_ || needs_room) && report_waiting(needs_place, needs_room);
  }
  /// From a report that it needs room until `looked`, it is woken at most once.
  [[nodiscard]] bool awaits_room() const noexcept { return awaits_room_; }
  void looked() noexcept { awaits_room_ = false; }
  /// For when something other than a place or memory has stopped holding their calls back.
  void wake_the_others() noexcept;

 private:
  [[nodiscard]] std::size_t spare(std::size_t usual) const noexcept {
    return group_->waiting_servers_ == 0 ? usual : 0;
  }
  bool join_line();
  bool take_places();
  void return_places(std::size_t running, std::size_t busy_sessions) noexcept;
  bool report_waiting(bool needs_place, bool needs_room);

  // Under the lock.
  bool collect_place() noexcept;
  void leave_line() noexcept;
  void set_waiting(bool waits) noexcept;
  void hold_memory(std::size_t kind, std::size_t amount) noexcept;
  void free_places(std::size_t count) noexcept;
  void announce_return() noexcept;

  std::shared_ptr<ledger> group_;
  std::function<void()> wake_;
  std::size_t max_places_;
  std::size_t spare_places_;
  std::array<std::size_t, 2> spare_memory_;

  std::size_t places_ = 0;  // These two change only under the lock.
  std::array<std::size_t, 2> memory_{};
  std::size_t busy_sessions_ = 0;  // As the ledger has it.
  std::uint64_t returns_seen_ = 0;
  bool in_line_ = false;  // Or it has yet to collect its place.
  bool waits_ = false;
  bool awaits_room_ = false;
  bool has_been_given_place_ = false;  // Other servers set it, under the lock.
};

}  // namespace cofab::rpc::detail
