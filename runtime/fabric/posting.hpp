// Posts on one endpoint, and the contexts that they use.
#pragma once

#include "fabric/completion_queue.hpp"

namespace cofab::detail::fabric {

/// The half of an endpoint that moves data.
class posting_endpoint : public queue_pair, protected completion_sink {
 public:
  bool post_receive(local_span frame, unsigned slot, bool more) override;
  bool post_send(local_span frame, unsigned slot) override;
  bool inject(std::span<const std::byte> frame) override;
  bool post_rma(const rma_post& post) override;
  bool post_atomic(const atomic_post& post, local_span words) override;
  void stay_awake() noexcept override { queue_->stay_awake(); }

 protected:
  explicit posting_endpoint(std::shared_ptr<completion_queue> queue);

  void fail(std::error_code code, std::string reason) final;
  /// Closes the endpoint and forgets its completions.
  void close_endpoint();
  [[nodiscard]] bool reads_in_flight() const noexcept { return reading_slots_ != 0; }
  /// Whether the provider has given the endpoint up and flushed its posts.
  [[nodiscard]] bool failed_in_provider() const noexcept { return flushed_; }

  queue_pair_events* events_ = nullptr;
  std::shared_ptr<completion_queue> queue_;
  owned<fid_ep> endpoint_;
  bool connected_ = false;

 private:
  void on_completion(const completion& done) override;
  /// Call before each post.
  [[nodiscard]] bool may_post() const noexcept;
  bool accepted(ssize_t status, const char* call);

  std::array<context, receive_slots> receives_;
  std::array<context, send_slots> sends_;
  std::array<context, transfer_slots + 1> transfers_;  // The last is shared by the silent posts.
  context end_;
  std::uint64_t reading_slots_ = 0;
  bool flushed_ = false;
  std::error_code failure_;
  std::string reason_;
};

}  // namespace cofab::detail::fabric
