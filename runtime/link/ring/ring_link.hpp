#pragma once

#include <optional>

#include "link/frame_link.hpp"
#include "link/ring/copy_choice.hpp"
#include "link/ring/ring_memory.hpp"
#include "protocol/ring.hpp"

namespace cofab::detail {

/// A frame link to a process on this host. Frames are built in shared memory and parsed from it. A Unix socket beside
/// it wakes a side that sleeps, and tells of the peer's end.
class ring_link final : public frame_link {
 public:
  /// `address` is where the peer was first met. Throws cofab::error.
  ring_link(loop& owner, duration spin, unique_fd socket, const unique_fd& file, protocol::role side, registry& limits,
            const socket_address& address);

  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] socket_address peer() const noexcept override { return peer_; }
  /// It is connected already, so this only begins the reports.
  void start(std::span<const std::byte> data) override;
  [[nodiscard]] std::uint32_t receives() const noexcept override { return 0; }

  std::span<std::byte> begin_frame(std::size_t wanted) override;
  void send_frame(std::size_t size) override;
  void fill(std::byte* place, std::span<const std::byte> bytes) noexcept override;
  void tick() override;
  [[nodiscard]] bool outlives_sender() const noexcept override { return true; }
  [[nodiscard]] std::size_t bytes_held() const noexcept override { return memory_->backed(); }

 private:
  class ring_poller final : public poller {
   public:
    ring_poller(ring_link& of, duration spin) noexcept : poller(of.owner_, spin, cost::load), link_(of) {}

   private:
    bool poll() override { return link_.events_ && link_.poll_rings(); }
    bool may_sleep() override { return !link_.events_ || link_.may_sleep(); }
    ring_link& link_;
  };

  /// Always waited on, so that a busy side too hears at once of the peer's end.
  class socket_poller final : public poller {
   public:
    explicit socket_poller(ring_link& of) noexcept : poller(of.owner_, {}), link_(of) {}
    using poller::unwatch;
    using poller::watch;

   private:
    bool poll() override { return link_.events_ && link_.read_socket(); }
    bool may_sleep() override { return true; }
    ring_link& link_;
  };

  void close() noexcept override;
  bool poll_rings();
  bool read_frames();
  bool may_sleep() noexcept;
  bool read_socket();
  bool make_room(std::size_t wanted) noexcept;
  void publish(std::size_t size) noexcept;
  void wake_peer(std::atomic<std::uint32_t>& asleep) noexcept;

  unique_fd socket_;
  std::optional<ring_memory> memory_;  // Until closed.
  protocol::ring_writer out_;
  protocol::ring_reader in_;
  socket_address peer_;
  copy_choice copies_;
  std::size_t room_wanted_ = 0;
  bool frame_is_open_ = false;
  bool may_grow_ = true;  // Spares a failing attempt for every frame.
  bool asked_to_be_woken_ = false;
  bool peer_gone_ = false;
  bool sent_since_tick_ = false;
  bool records_since_tick_ = false;
  std::size_t bytes_since_send_ = 0;  // From the peer.
  ring_poller rings_;
  socket_poller bell_;
};

}  // namespace cofab::detail
