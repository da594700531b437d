#pragma once

#include "link/frame_flow.hpp"
#include "link/frame_writer.hpp"

namespace cofab::detail {

/// A frame link that outlives the links under it. Frames are built in the current link, which keeps them until they are
/// confirmed. A new link opens with the number of the first that was not, and sends those again; the peer skips the
/// ones that it has had. After `on_broken` it waits for another link.
class resumable_link final : public frame_link, link_events {
 public:
  /// Both ends count frames from this point in `first`. `writer` is what builds them.
  resumable_link(loop& owner, link_ptr<frame_link> first, frame_writer& writer) noexcept;

  [[nodiscard]] std::uint32_t nic() const noexcept override { return nic_; }
  [[nodiscard]] socket_address peer() const noexcept override { return peer_; }
  void report_to(link_events& events, session_stats& counts) noexcept override;
  void start(std::span<const std::byte> /*data*/) override {}
  [[nodiscard]] std::uint32_t receives() const noexcept override { return 0; }
  std::span<std::byte> begin_frame(std::size_t wanted) override;
  void send_frame(std::size_t size) override;
  void tick() override;
  [[nodiscard]] std::size_t bytes_held() const noexcept override { return current_ ? current_->bytes_held() : 0; }

  /// For the dialler: moves to this link now.
  void resume(link_ptr<frame_link> next);
  /// For the acceptor: accepts this link, and moves to it once the dialler has.
  void await(link_ptr<frame_link> next, std::uint64_t epoch, std::span<const std::byte> reply);
  void give_up_current(std::error_code code, std::string_view reason) { on_broken(code, reason); }
  [[nodiscard]] bool connected() const noexcept { return current_ != nullptr; }
  [[nodiscard]] bool has_candidate() const noexcept { return candidate_.accepted != nullptr; }

  /// Makes sure that the peer owes an answer.
  void probe() noexcept {
    if (current_) current_->flow()->probe();
  }
  [[nodiscard]] bool awaits_answer() const noexcept { return !current_ || current_->flow()->awaits_answer(); }
  /// Grows whenever the peer confirms something on the current link.
  [[nodiscard]] std::uint64_t confirmed() const noexcept {
    return current_ ? current_->flow()->credits.confirmed() : 0;
  }
  /// Whether anything has arrived, and whether records have moved either way, since these were last called.
  bool take_heard() noexcept { return std::exchange(heard_, false); }
  bool take_traffic() noexcept { return std::exchange(traffic_, false); }

 private:
  struct candidate final : link_events {
    explicit candidate(resumable_link& of) noexcept : home(of) {}
    void on_connected(std::span<const std::byte> /*data*/) override {}
    void on_rejected(std::span<const std::byte> /*data*/) override {}
    void on_broken(std::error_code /*code*/, std::string_view /*reason*/) override { accepted.reset(); }
    void on_frame(std::span<const std::byte> records) override;

    resumable_link& home;
    link_ptr<frame_link> accepted;
    std::uint64_t epoch = 0;
  };

  void close() noexcept override;
  void on_connected(std::span<const std::byte> /*data*/) override {}
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code code, std::string_view reason) override;
  void on_frame(std::span<const std::byte> records) override;
  void on_writable() override { events_->on_writable(); }

  void leave_current();
  /// Returns whether the frame is one for the session. Throws a violation.
  bool is_new(std::span<const std::byte> records);

  link_ptr<frame_link> current_;
  candidate candidate_{*this};
  frame_writer& writer_;
  std::uint32_t nic_;
  socket_address peer_;
  frame_flow::frame_list unconfirmed_;  // While there is no link.
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  std::optional<std::uint64_t> next_on_link_ = 0;  // The number of the next frame to come; a new link tells it first.
  bool heard_ = false;
  bool traffic_ = false;
};

}  // namespace cofab::detail
