#pragma once

#include "fabric/nic.hpp"
#include "loop/loop.hpp"

namespace cofab::detail::fabric {

/// An endpoint's context is one of these.
class event_sink : public list_node {
 public:
  /// `info` is set for a connection request.
  virtual void on_event(std::uint32_t event, info_ptr info, std::span<const std::byte> data) = 0;
  virtual void on_error(int code, std::span<const std::byte> data) = 0;
  /// No event will ever come.
  virtual void on_queue_failed(std::error_code code, const std::string& reason) = 0;

 protected:
  ~event_sink() = default;
};

/// The connection manager's events.
class event_queue : public poller {
 public:
  event_queue(loop& owner, std::shared_ptr<nic> on);
  ~event_queue() override { unwatch(); }

  [[nodiscard]] const std::shared_ptr<fid_eq>& handle() const noexcept { return queue_; }

  /// Without this, someone else must call `service`.
  void wait_by_itself() { watch(wait_fd_of(queue_->fid)); }

  void attach(event_sink& sink) noexcept { sinks_.push_back(sink); }
  [[nodiscard]] bool failed() const noexcept { return failed_; }

  /// Hears the errors that name no endpoint. Only for a queue that has one endpoint.
  void set_sole_sink(event_sink* sink) noexcept { sole_sink_ = sink; }

  /// Call when closing an endpoint, so that an event it leaves behind is not followed to its sink.
  void forget(const fid* endpoint);

  /// Handles waiting events, if any; cheap when there are none.
  bool service() { return !may_sleep() && poll(); }

 protected:
  /// Reads and handles at most one event.
  bool read_one();
  bool poll() override;
  bool may_sleep() override;

 private:
  /// The provider may accept a connection in a read, and before 1.18 in a wait. `after_progress` follows both.
  virtual void before_read() {}
  virtual void after_progress() {}
  /// Returns libfabric's result.
  ssize_t read_error();
  void give_up(const char* call, long status);

  std::shared_ptr<nic> nic_;
  std::shared_ptr<fid_eq> queue_;
  list<event_sink> sinks_;
  event_sink* sole_sink_ = nullptr;
  failure_streak reads_;
  failure_streak waits_;
  bool failed_ = false;
  std::vector<const fid*> closed_;  // Since the queue was last empty.
};

}  // namespace cofab::detail::fabric
