#pragma once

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

/// A rail with all that depends on it: its chunks, its claims and the revocations that it holds up. Its own records are
/// fences and revocations. Destroying it closes the link, gives the jobs their parts back, and then lets its
/// revocations go.
class transfer_rail final : public rail, transfer_events {
 public:
  /// The peer claims our regions in `seat`.
  transfer_rail(transfer_host& host, rail_user& user, std::uint8_t seat, origin from);
  ~transfer_rail() override;

  void settle(const std::shared_ptr<revocation>& pending);

  [[nodiscard]] protocol::rail_open announcement() override;
  void on_announced(const protocol::rail_open& theirs) override;
  bool pump() override;
  void tick() override;
  [[nodiscard]] std::uint64_t bytes_moved() const noexcept override { return chunks.bytes_moved(); }
  [[nodiscard]] std::uint64_t chunks_completed() const noexcept override { return chunks.last_retired(); }
  [[nodiscard]] bool busy() const noexcept override { return chunks.busy(); }
  [[nodiscard]] bool holds_transfers() const noexcept override { return chunks.holds_any(); }

 private:
  void on_frame(std::span<const std::byte> records) override;
  void on_writable() override;
  void on_transferred(unsigned slot, std::uint64_t fetched) override { chunks.on_transferred(slot, fetched); }
  void send_fences();

  transfer_host& host_;
  rail_user& user_;
  std::uint8_t seat_;
  protocol::fences fences_;
  std::vector<std::uint64_t> revocations_to_tell_;
  std::uint64_t answer_after_ = 0;  // The last chunk that may reach a region which the peer has revoked.
  std::uint64_t bytes_at_tick_ = 0;

 public:
  chunk_pipeline chunks;
  settlements revocations;
};

}  // namespace cofab::detail
