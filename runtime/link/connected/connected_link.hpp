#pragma once

#include "link/connected/receive_queue.hpp"
#include "link/frame_backlog.hpp"
#include "loop/backstop.hpp"

namespace cofab::detail {

/// A link over a queue pair. It never has more frames on their way than the peer has receives posted, and posts its own
/// again at the end of the turn, whatever the application does.
///
/// A frame is built in the registered memory that it is sent from. Only one that its receive cannot hold, because the
/// peer has been idle, goes through the backlog.
class connected_link final : public link, queue_pair_events {
 public:
  connected_link(loop& owner, std::shared_ptr<frame_pools> pools) noexcept;

  /// Takes the frames that the link always holds. Throws cofab::error.
  void take_frames(bool for_rail);
  /// An accepting link posts its receives before it accepts, and a dialling one once it is connected.
  void attach(std::unique_ptr<queue_pair> pair, bool accepting) noexcept;

  [[nodiscard]] std::uint32_t nic() const noexcept override { return pair_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return pair_->peer(); }
  [[nodiscard]] socket_address local() const noexcept override { return pair_->local(); }
  void start(std::span<const std::byte> data) override;
  [[nodiscard]] std::optional<std::uint32_t> rail_nic() const noexcept override { return nic(); }
  [[nodiscard]] std::uint32_t receives() const noexcept override { return receive_slots; }
  void learn_peer(std::uint32_t receives, std::size_t frame_size) noexcept override;

  std::span<std::byte> begin_frame(std::size_t wanted) override;
  void send_frame(std::size_t size) override;
  void tick() override;
  bool post_rma(const rma_post& post) override;
  bool post_atomic(const atomic_post& post) override;
  void sever() noexcept override { pair_->sever(); }
  [[nodiscard]] std::size_t bytes_held() const noexcept override;

 private:
  /// A refused post holds up every later one, so that they stay in order.
  enum class blockage : std::uint8_t { none, frame, transfer };

  void close() noexcept override;

  void on_connected(std::span<const std::byte> data) override;
  void on_rejected(std::span<const std::byte> data) override { events_->on_rejected(data); }
  void on_broken(std::error_code code, std::string_view reason) override { events_->on_broken(code, reason); }
  void on_received(unsigned slot, std::size_t size) override;
  void on_sent(unsigned slot) override;
  void on_transferred(unsigned slot) override;

  [[nodiscard]] frame_pool& base_pool() const noexcept { return *base_pool_; }
  [[nodiscard]] bool may_post() const noexcept {
    return blocked_ == blockage::none && connected_ && receives_.primed();
  }
  [[nodiscard]] bool may_open() const noexcept { return !open_ && free_sends_ != 0; }
  [[nodiscard]] bool next_in_line() const noexcept {
    return backlog_.empty() && may_open() && credits_.may_send_records();
  }
  /// An idle peer's small receives would take less of a burst than a busy one's.
  [[nodiscard]] bool may_queue() const noexcept { return peer_is_idle_ && !backlog_.full(); }
  std::span<std::byte> open_frame(std::size_t wanted) noexcept;
  void send_open_frame(std::size_t size, bool continues);
  bool post_sealed();
  void send_backlog();
  void send_empty_frames();
  bool posted(bool accepted);
  void recycle(frame_pool::frame used) noexcept;

  void progress();
  void progress_soon() noexcept { owner_.defer(progress_); }
  void report_room();
  void note_refusal();

  std::shared_ptr<frame_pools> pools_;
  frame_pool* base_pool_ = nullptr;
  bool receiving_ = false;
  bool connected_ = false;
  std::optional<std::vector<std::byte>> acceptance_;  // Until the receives are posted.
  protocol::frame_credits credits_{receive_slots};
  receive_queue receives_;

  std::array<frame_pool::frame, send_slots> sending_;
  std::uint32_t free_sends_ = (1U << send_slots) - 1;
  frame_pool::frame spare_;  // Ours whenever nothing is being sent, so that an exhausted pool cannot stop a session.
  frame_pool::frame open_;   // Being filled or, with a size, sealed and not yet posted.
  std::size_t sealed_size_ = 0;
  frame_backlog backlog_;
  std::size_t peer_frame_size_ = 256;
  bool peer_is_idle_ = true;  // The last receive that it posted is a small one.
  frame_pool::frame atomic_words_;

  blockage blocked_ = blockage::none;
  bool frame_wanted_ = false;
  bool post_wanted_ = false;
  bool sent_since_tick_ = false;
  bool records_since_tick_ = false;
  bool heartbeat_wanted_ = false;
  unsigned receives_to_use_up_ = 0;

  member_work<connected_link, &connected_link::progress> progress_;
  member_work<connected_link, &connected_link::progress> retry_;
  backstop<connected_link, &connected_link::progress_soon> backstop_;
  std::unique_ptr<queue_pair> pair_;  // Last, so that it would be closed before the frames go.
};

}  // namespace cofab::detail
