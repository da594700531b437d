#pragma once

#include "link/frame_backlog.hpp"
#include "link/packet_path.hpp"
#include "protocol/packets.hpp"
#include "staging/staged_domain.hpp"

namespace cofab::detail {

/// A link over packets. A frame is built in a packet and parsed from one, and RMA is copied into packets and out of
/// them by the loop. So the fabric never holds memory of the user's, and closing the link stops everything at once even
/// though the endpoint under it lives on for other sessions.
class staged_link final : public link, packet_events {
 public:
  staged_link(loop& owner, std::shared_ptr<packet_path> path, std::shared_ptr<const staged_domain> keys,
              std::optional<std::uint32_t> rail_nic = {}) noexcept;

  [[nodiscard]] std::uint32_t nic() const noexcept override { return path_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return path_->peer(); }
  [[nodiscard]] std::optional<std::uint32_t> rail_nic() const noexcept override { return rail_nic_; }
  [[nodiscard]] socket_address local() const noexcept override { return path_->local(); }
  void start(std::span<const std::byte> data) override { path_->start(*this, data); }
  [[nodiscard]] std::uint32_t receives() const noexcept override { return frames_in_flight; }
  void learn_peer(std::uint32_t receives, std::size_t frame_size) noexcept override;

  std::span<std::byte> begin_frame(std::size_t wanted) override;
  void send_frame(std::size_t size) override;
  void tick() override;
  bool post_rma(const rma_post& post) override;

 private:
  /// No memory stands behind these credits: they bound what the peer can make us put back in order.
  static constexpr std::uint32_t frames_in_flight = 32;

  /// A post, a frame of the backlog, or a reply to the peer's read. Its spans shrink as it goes.
  struct job : list_node, cached {
    enum class kind : std::uint8_t { frame, write, read, reply };

    job(kind of, const rma_post& spans) noexcept : what(of), post(spans) {}
    /// Moves past bytes on each side, and returns whether that side is finished.
    bool advance_local(std::size_t size) noexcept;
    bool advance_remote(std::size_t size) noexcept;

    kind what;
    rma_post post;
    std::size_t local = 0;
    std::size_t remote = 0;
  };

  /// Owns its jobs.
  struct job_queue : list<job> {
    ~job_queue() {
      while (!empty()) drop_front();
    }
    void add(job::kind what, const rma_post& spans) { push_back(*std::make_unique<job>(what, spans).release()); }
    void drop_front() noexcept { std::unique_ptr<job>(&front()).reset(); }
  };

  class packet_writer;

  void close() noexcept override;

  // Sending.
  std::span<std::byte> open_frame(std::size_t wanted);
  void seal_frame(std::size_t size);
  void send_queued();
  void fill(packet_writer& out, job_queue& from);
  bool put_frame(packet_writer& out);
  bool put_write(packet_writer& out, job& write);
  bool put_read(packet_writer& out, job& read);
  bool put_reply(packet_writer& out, job& reply);

  // Receiving.
  void on_connected(std::span<const std::byte> data) override { events_->on_connected(data); }
  void on_rejected(std::span<const std::byte> data) override { events_->on_rejected(data); }
  void on_broken(std::error_code code, std::string_view reason) override { events_->on_broken(code, reason); }
  void on_packet(std::span<const std::byte> packet) override;
  void on_room() override { owner_.defer(progress_); }
  void on_record(const protocol::frame_part& record);
  void on_record(const protocol::write_part& record);
  void on_record(const protocol::writes_landed& record);
  void on_record(const protocol::read_request& record);
  void on_record(const protocol::read_part& record);

  void progress();
  void fail(std::error_code code, std::string reason);
  void refuse_access();

  std::shared_ptr<packet_path> path_;
  std::shared_ptr<const staged_domain> keys_;
  std::optional<std::uint32_t> rail_nic_;

  protocol::frame_credits credits_{frames_in_flight};
  std::size_t peer_frame_size_ = 256;
  std::span<std::byte> open_packet_;  // While a frame is being built in it.
  frame_backlog backlog_;
  bool room_wanted_ = false;
  bool sent_since_tick_ = false;
  bool heartbeat_wanted_ = false;

  job_queue posts_;
  job_queue replies_;
  job_queue reads_;  // Where replies go. A read is here from its posting, as its first span may be answered at once.
  std::size_t reply_count_ = 0;
  std::uint32_t next_packet_ = 0;
  std::uint64_t writing_ = 0;  // Slots that the peer has yet to confirm.
  std::uint64_t landed_ = 0;   // The peer's slots to confirm.
  std::uint64_t asked_ = 0;    // Bytes that the peer has been asked for, and has yet to send.

  protocol::resequencer order_;
  protocol::resequencer::packet parts_;  // Of a frame that did not come in one packet.

  std::error_code failure_;
  std::string reason_;
  member_work<staged_link, &staged_link::progress> progress_;
};

}  // namespace cofab::detail
