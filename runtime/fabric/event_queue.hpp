#pragma once

#include "fabric/nic.hpp"
#include "loop/loop.hpp"

namespace cofab::detail::fabric {

/// An endpoint's context is one of these.
class event_sink {
 public:
  /// `info` is set for a connection request.
  virtual void on_event(std::uint32_t event, info_ptr info, std::span<const std::byte> data) = 0;
  virtual void on_error(int code, std::span<const std::byte> data) = 0;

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
  /// Bracket each call in which the provider may accept a connection.
  virtual void before_progress() {}
  virtual void after_progress() {}
  void read_error();

  std::shared_ptr<nic> nic_;
  std::shared_ptr<fid_eq> queue_;
  event_sink* sole_sink_ = nullptr;
  std::vector<const fid*> closed_;  // Since the queue was last empty.
};

}  // namespace cofab::detail::fabric
