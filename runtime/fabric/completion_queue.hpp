#pragma once

#include "fabric/event_queue.hpp"
#include "fabric/library.hpp"
#include "fabric/poll_list.hpp"
#include "link/connected/queue_pair.hpp"

namespace cofab::detail::fabric {

/// The most that one link has posted at once, each way.
constexpr std::size_t transmit_depth = send_slots + max_transfer_posts + 16;  // The rest is for injected frames.
constexpr std::size_t receive_depth = receive_slots;

class completion_sink;

/// What a post gives the provider, and gets back with its completion.
struct context {
  enum class kind : std::uint8_t { receive, send, transfer, end };

  fi_context2 scratch{};  // The provider's, and first, as FI_CONTEXT2 requires.
  completion_sink* sink = nullptr;
  kind what = kind::end;
  std::uint8_t slot = 0;
};

struct completion {
  context* of;
  std::size_t size;
  int error;  // Zero for success.
  int provider_error;
};

class completion_sink : public list_node {
 public:
  virtual void on_completion(const completion& done) = 0;
  /// Reports the first failure, after every frame that came before it.
  virtual void fail(std::error_code code, std::string reason) = 0;

 protected:
  ~completion_sink() = default;
};

/// The completions of several links.
class completion_queue final : public poller {
 public:
  /// If `events` is given, this queue's fd speaks for both.
  completion_queue(loop& owner, duration spin, std::shared_ptr<nic> on, bool first,
                   std::shared_ptr<event_queue> events);
  ~completion_queue() override { unwatch(); }

  [[nodiscard]] fid_cq* handle() const noexcept { return queue_.get(); }

  void attach(completion_sink& sink) noexcept { sinks_.push_back(sink); }

  /// Lets the provider progress, and takes all that it has without reporting any of it yet.
  void drain();
  /// Whether an entry that has been taken and not yet reported satisfies `test`.
  [[nodiscard]] bool holds(auto test) const {
    for (std::size_t index = next_; index < taken_.size(); ++index) {
      if (taken_[index].of && test(taken_[index])) return true;
    }
    return false;
  }
  /// Reports a completion of our own making, after all that the provider has now.
  void append(const completion& last);
  /// Closes an endpoint and forgets its completions, so that its contexts may be freed on return.
  void close(owned<fid_ep> endpoint, const completion_sink& sink);

  /// The sockets that the provider waits on for this queue, among other fds. None if /proc cannot be read.
  [[nodiscard]] std::vector<int> fds();

  void on_readable() noexcept override;

  [[nodiscard]] bool has_room() const noexcept {
    return !retired_ && !failed_ && links < (list_ ? nic_->row().links_without_epoll : nic_->row().links_per_queue);
  }

  std::size_t links = 0;

 private:
  bool poll() override;
  bool may_sleep() override;
  /// Returns whether there may be more.
  bool take_batch();
  void give_up(const char* call, long status);

  std::shared_ptr<nic> nic_;
  std::shared_ptr<event_queue> events_;
  queue_signal signal_;
  owned<fid_cq> queue_;
  std::optional<poll_list> list_;
  std::vector<completion> taken_;
  std::size_t next_ = 0;
  list<completion_sink> sinks_;
  failure_streak reads_;
  failure_streak waits_;
  bool failed_ = false;
  bool woken_ = false;
  bool retired_ = false;
};

}  // namespace cofab::detail::fabric
