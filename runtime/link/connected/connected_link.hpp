#pragma once

#include "link/connected/receive_queue.hpp"
#include "link/frame_flow.hpp"
#include "link/frame_link.hpp"
#include "loop/backstop.hpp"

namespace cofab::detail {

/// A frame link over a queue pair. It never has more frames on their way than the peer has receives posted, and posts
/// its own again at the end of the turn, whatever the application does.
///
/// A frame is built in the registered memory that it is sent from. Only one that its receive cannot hold, because the
/// peer has been idle, goes through the backlog.
class connected_link final : public frame_link, queue_pair_events {
 public:
  /// Whoever posts RMA on the same queue pair.
  class borrower {
   public:
    virtual void on_transferred(unsigned slot) = 0;

   protected:
    ~borrower() = default;
  };

  connected_link(loop& owner, std::shared_ptr<frame_pools> pools) noexcept;

  /// Takes the frames that the link always holds, from one of its pools. Throws cofab::error.
  void take_frames(frame_pool& base);
  /// An accepting link posts its receives before it accepts, and a dialling one once it is connected.
  void attach(std::unique_ptr<queue_pair> pair, bool accepting) noexcept;

  [[nodiscard]] std::uint32_t nic() const noexcept override { return pair_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return pair_->peer(); }
  [[nodiscard]] socket_address local() const noexcept override { return pair_->local(); }
  void start(std::span<const std::byte> data) override;
  [[nodiscard]] std::optional<std::uint32_t> rail_nic() const noexcept override { return nic(); }
  [[nodiscard]] std::uint32_t receives() const noexcept override { return receive_slots; }
  void learn_peer(std::uint32_t receives, std::size_t size) noexcept override { flow_.learn_peer(receives, size); }
  [[nodiscard]] frame_flow* flow() noexcept override { return &flow_; }

  std::span<std::byte> begin_frame(std::size_t wanted) override;
  void send_frame(std::size_t size) override;
  void tick() override;
  [[nodiscard]] std::size_t bytes_held() const noexcept override;

  void lend_pair_to(borrower& rail) noexcept { borrower_ = &rail; }
  /// Calls `post(pair)` unless a refused post is ahead of it. If this returns false, `on_writable` follows.
  bool post_in_order(auto post) {
    if (may_post()) return note_posted(post(*pair_));
    post_wanted_ = true;
    return false;
  }
  void sever() noexcept { pair_->sever(); }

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
  [[nodiscard]] bool next_in_line() const noexcept { return flow_.next_in_line() && may_open(); }
  /// An idle peer's small receives hold less of a burst than a busy one's, so the backlog takes the difference.
  [[nodiscard]] bool may_queue() const noexcept { return peer_is_idle_ && !flow_.backlog_is_full(); }
  std::span<std::byte> open_buffer(std::size_t wanted) noexcept;
  void keep_open_frame(std::size_t size);
  bool post_sealed();
  void send_backlog();
  void send_empty_frames();
  bool note_posted(bool accepted);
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
  receive_queue receives_;

  std::array<frame_pool::frame, send_slots> sending_;
  std::uint32_t free_sends_ = (1U << send_slots) - 1;
  frame_pool::frame spare_;  // Ours whenever nothing is being sent, so that an exhausted pool cannot stop a session.
  frame_pool::frame open_;   // Being filled or, with a size, sealed and not yet posted.
  std::size_t sealed_size_ = 0;
  bool peer_is_idle_ = true;  // The last receive that it posted is a small one.
  borrower* borrower_ = nullptr;

  blockage blocked_ = blockage::none;
  bool frame_wanted_ = false;
  bool post_wanted_ = false;
  bool records_since_tick_ = false;
  unsigned receives_to_use_up_ = 0;

  member_work<connected_link, &connected_link::progress> progress_;
  frame_flow flow_{owner_, progress_, receive_slots};
  member_work<connected_link, &connected_link::progress> retry_;
  backstop<connected_link, &connected_link::progress_soon> backstop_;
  std::unique_ptr<queue_pair> pair_;  // Last, so that it would be closed before the frames go.
};

}  // namespace cofab::detail
