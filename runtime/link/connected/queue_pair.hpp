// The seam under a connected link: an endpoint on which a frame must meet a posted receive.
#pragma once

#include "link/rail_link.hpp"

namespace cofab::detail {

/// Posts of each kind that are tracked at once.
constexpr unsigned receive_slots = 12;
constexpr unsigned send_slots = 12;

class queue_pair_events : public connection_events {
 public:
  virtual void on_received(unsigned slot, std::size_t size) = 0;
  virtual void on_sent(unsigned slot) = 0;
  virtual void on_transferred(unsigned slot) = 0;

 protected:
  ~queue_pair_events() = default;
};

/// Sends and writes arrive in the order they were posted. A post returns false if it was refused and should be tried
/// again; a real failure is also refused, and then reported as `on_broken`.
class queue_pair {
 public:
  virtual ~queue_pair() = default;

  [[nodiscard]] virtual std::uint32_t nic() const noexcept = 0;
  [[nodiscard]] virtual socket_address peer() const noexcept = 0;
  [[nodiscard]] virtual socket_address local() const noexcept = 0;

  /// Connects or accepts. Only receives may be posted before `on_connected`.
  virtual void start(queue_pair_events& events, std::span<const std::byte> data) = 0;
  /// From then on the fabric touches no memory on its behalf, or its peer's, and nothing more is reported.
  virtual void close() noexcept = 0;
  /// As a rail link's.
  virtual void sever() noexcept {}

  virtual bool post_receive(local_span frame, unsigned slot, bool more) = 0;
  virtual bool post_send(local_span frame, unsigned slot) = 0;
  /// Copies a frame of up to `inject_size` bytes, and reports nothing.
  virtual bool inject(std::span<const std::byte> frame) = 0;
  virtual bool post_rma(const rma_post& post) = 0;
  /// `words` hold the operand, the comparand and the result, 8 bytes each.
  virtual bool post_atomic(const atomic_post& post, local_span words) = 0;

  /// More is likely to happen soon, so polling is worth its cost.
  virtual void stay_awake() noexcept = 0;
};

}  // namespace cofab::detail
