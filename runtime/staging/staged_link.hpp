#pragma once

#include "link/packet_path.hpp"
#include "loop/loop.hpp"
#include "protocol/packets.hpp"
#include "staging/staged_domain.hpp"

namespace cofab::detail {

/// A link over packets. Frames and RMA alike are copied into packets and out of them by the loop, so the fabric never
/// holds memory of the session's or the user's, and destroying the link stops everything at once even though the
/// endpoint under it lives on for other sessions.
class staged_link final : public link, packet_events {
 public:
  staged_link(loop& owner, std::shared_ptr<packet_path> path, std::shared_ptr<const staged_domain> keys);
  ~staged_link() override;

  [[nodiscard]] std::uint32_t nic() const noexcept override { return path_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return path_->peer(); }
  void start(std::span<const std::byte> data) override { path_->start(*this, data); }
  void stay_awake() noexcept override { path_->stay_awake(); }

  bool post_receive(local_span frame, unsigned slot, bool more) override;
  bool post_send(local_span frame, unsigned slot) override;
  bool inject(std::span<const std::byte> frame) override;
  bool post_rma(const rma_post& post) override;
  bool post_atomic(const atomic_post& post) override;

 private:
  /// A post, or a reply to the peer's read. Its spans shrink as it goes.
  struct job : list_node, cached {
    enum class kind : std::uint8_t { frame, write, read, reply };

    job(kind of, const rma_post& spans) noexcept : what(of), post(spans) {}  // NOLINT(*-member-init): see `copy`
    /// Moves past bytes on each side, and returns whether that side is finished.
    bool advance_local(std::size_t size) noexcept;
    bool advance_remote(std::size_t size) noexcept;

    kind what;
    rma_post post;
    std::size_t local = 0;
    std::size_t remote = 0;
    std::array<std::byte, staged_domain::inject_size> copy;  // Only an injected frame's bytes are set.
  };

  /// Owns its jobs.
  struct job_queue : list<job> {
    ~job_queue() {
      while (!empty()) drop_front();
    }
    job& add(job::kind what, const rma_post& spans);
    void drop_front() noexcept { std::unique_ptr<job>(&front()).reset(); }
  };

  class packet_writer;

  // Sending.
  [[nodiscard]] bool has_work() const noexcept { return !posts_.empty() || !replies_.empty() || landed_ != 0; }
  [[nodiscard]] std::size_t wanted_room() noexcept;
  void send_queued();
  void fill(packet_writer& out, job_queue& from);
  bool put_frame(packet_writer& out, job& frame);
  bool put_write(packet_writer& out, job& write);
  static bool put_read(packet_writer& out, job& read);
  bool put_reply(packet_writer& out, job& reply);

  // Receiving.
  void on_connected(std::span<const std::byte> data) override { events_->on_connected(data); }
  void on_rejected(std::span<const std::byte> data) override { events_->on_rejected(data); }
  void on_broken(std::error_code code, std::string reason) override { events_->on_broken(code, std::move(reason)); }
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

  loop& owner_;
  std::shared_ptr<packet_path> path_;
  std::shared_ptr<const staged_domain> keys_;

  job_queue posts_;
  job_queue replies_;
  job_queue reads_;  // Asked for, and waiting for their bytes.
  std::size_t reply_count_ = 0;
  std::uint32_t next_packet_ = 0;
  std::uint32_t sent_ = 0;     // Slots to report.
  std::uint64_t writing_ = 0;  // Slots that the peer has yet to confirm.
  std::uint64_t landed_ = 0;   // The peer's slots to confirm.

  protocol::resequencer order_;
  std::array<std::pair<local_span, unsigned>, receive_slots> receives_{};
  std::size_t receives_posted_ = 0;
  std::size_t receives_used_ = 0;
  std::size_t frame_filled_ = 0;

  bool* destroyed_ = nullptr;  // Set while reporting, since a report may destroy the link.
  std::error_code failure_;
  std::string reason_;
  member_task<staged_link, &staged_link::progress> progress_;
};

}  // namespace cofab::detail
