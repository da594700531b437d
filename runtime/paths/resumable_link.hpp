#pragma once

#include <deque>

#include <cofab/detail/block_cache.hpp>
#include <cofab/error.hpp>

#include "link/link.hpp"

namespace cofab::detail {

/// A frame link that outlives the links under it. It numbers its frames and keeps them until they are acknowledged, and
/// on a new link sends them again; the peer drops those that it has had. After `on_broken` it waits for another link.
class resumable_link final : public link, link_events {
 public:
  /// What it takes of each frame.
  static constexpr std::size_t header_size = 8;

  /// `first` has carried all that was sent on it so far, and `frame_size` is what it is sure to take.
  resumable_link(loop& owner, link_ptr first, std::size_t frame_size);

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
  void resume(link_ptr next);
  /// For the acceptor: accepts this link, and moves to it once the dialler has.
  void await(link_ptr next, std::uint64_t epoch, std::span<const std::byte> reply);
  void give_up_current(std::error_code code, std::string_view reason) { on_broken(code, reason); }
  [[nodiscard]] bool connected() const noexcept { return current_ != nullptr; }
  [[nodiscard]] bool has_candidate() const noexcept { return candidate_.accepted != nullptr; }

  /// Makes sure that the peer owes an acknowledgement.
  void probe();
  [[nodiscard]] bool awaits_answer() const noexcept { return !kept_.empty(); }
  /// Whether anything has arrived, and whether records have moved either way, since these were last called.
  bool take_heard() noexcept { return std::exchange(heard_, false); }
  bool take_traffic() noexcept { return std::exchange(traffic_, false); }

 private:
  using frame_bytes = std::vector<std::byte, cached_allocator<std::byte>>;

  struct block_releaser {
    void operator()(std::byte* block) const noexcept;
  };

  struct candidate final : link_events {
    explicit candidate(resumable_link& of) noexcept : home(of) {}
    void on_connected(std::span<const std::byte> /*data*/) override {}
    void on_rejected(std::span<const std::byte> /*data*/) override {}
    void on_broken(std::error_code /*code*/, std::string_view /*reason*/) override { accepted.reset(); }
    void on_frame(std::span<const std::byte> frame) override;

    resumable_link& home;
    link_ptr accepted;
    std::uint64_t epoch = 0;
  };

  void close() noexcept override;
  void on_connected(std::span<const std::byte> /*data*/) override {}
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code code, std::string_view reason) override;
  void on_frame(std::span<const std::byte> frame) override;
  void on_writable() override { guarded_flush(); }

  /// Returns the records, or none for a frame that has been had.
  std::span<const std::byte> take_in(std::span<const std::byte> frame);
  [[nodiscard]] bool has_room() const noexcept;
  void flush();
  void guarded_flush();
  bool transmit(std::uint32_t number, std::span<const std::byte> records);
  void on_acknowledgement_due();

  link_ptr current_;
  candidate candidate_{*this};
  std::uint32_t nic_;
  socket_address peer_;
  std::size_t capacity_;
  std::unique_ptr<std::byte, block_releaser> open_;  // Ours, since the link under it may go while a frame is built.

  // Numbers wrap.
  std::deque<frame_bytes, cached_allocator<frame_bytes>> kept_;
  std::uint32_t acknowledged_ = 0;  // The frames before those kept.
  std::size_t sent_ = 0;            // Of those kept, on the current link.
  std::size_t kept_bytes_ = 0;
  std::uint32_t received_ = 0;
  std::size_t owed_bytes_ = 0;  // As the peer counts them, in frames that it has not been told have arrived.
  bool must_speak_ = false;
  bool room_wanted_ = false;
  bool heard_ = false;
  bool traffic_ = false;
  member_timer<resumable_link, &resumable_link::on_acknowledgement_due> acknowledgement_;
};

}  // namespace cofab::detail
