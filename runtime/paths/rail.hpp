#pragma once

#include "protocol/rail_life.hpp"
#include "paths/pairing.hpp"
#include "transfer/settlements.hpp"

namespace cofab::detail {

/// Whoever has RMA to post.
class rail_user {
 public:
  /// A link that refused a post may take it now. Waking the session instead could spin the loop.
  virtual void on_room() noexcept = 0;

 protected:
  ~rail_user() = default;
};

/// A link that may touch users' memory, and all that depends on it. Its own frames carry only fences and revocations.
/// Destroying it closes the link, gives the jobs their parts back, and then lets its revocations go.
class rail final : link_events {
 public:
  rail(session_context& context, rail_user& user, link_ptr own, protocol::role side, path& over, std::uint64_t number);
  rail(const rail&) = delete;
  rail& operator=(const rail&) = delete;
  ~rail();

  void accept(std::span<const std::byte> reply) { own_->start(reply); }
  /// As if the provider had reported its failure.
  void lose(std::string_view reason) { on_broken(errc::peer_lost, reason); }
  void close_link() noexcept { own_.reset(); }
  [[nodiscard]] bool is_open() const noexcept { return !severed_ && life.now() == protocol::rail_life::state::open; }

  /// As the link's. It is then closed on purpose, in the next pump.
  void sever() noexcept;
  [[nodiscard]] bool severed() const noexcept { return severed_; }

  /// The record by which this end is announced. Throws cofab::error.
  [[nodiscard]] protocol::rail_open announcement();

  void settle(const std::shared_ptr<revocation>& pending);
  /// Sends the fences that are due, and lets go of the revocations that have settled.
  void pump();
  /// Call once a heartbeat.
  void tick();
  /// Counts the calls since it last got anywhere, while it has something to wait for.
  unsigned count_quiet_check() noexcept;

  [[nodiscard]] std::size_t bytes_held() const noexcept { return own_ ? own_->bytes_held() : 0; }

  const std::uint64_t epoch;
  path* const route;
  nic_pair nics;
  protocol::rail_life life;
  std::string why_broken;
  bool refusing = false;  // The link refused its last post.

 private:
  void on_connected(std::span<const std::byte> /*data*/) override { context_.wake(); }
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code code, std::string_view reason) override;
  void on_frame(std::span<const std::byte> records) override;
  void on_writable() override;
  void on_transferred(unsigned slot, std::uint64_t fetched) override;
  void send_fences();
  bool send(const auto& record);

  session_context& context_;
  rail_user& user_;
  link_ptr own_;
  protocol::fences own_fences_;
  std::vector<std::uint64_t> revocations_to_tell_;
  std::uint64_t answer_after_ = 0;  // The chunks that may reach a region which the peer has revoked.
  std::uint64_t bytes_at_check_ = 0;
  std::uint64_t bytes_at_tick_ = 0;
  unsigned quiet_checks_ = 0;
  bool severed_ = false;

 public:
  chunk_pipeline window;
  settlements revocations;
};

}  // namespace cofab::detail
