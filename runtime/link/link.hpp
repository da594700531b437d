// The seam under a session: post frames and RMA, and hear of their completion.
#pragma once

#include <array>
#include <system_error>

#include "link/address.hpp"
#include "link/domain.hpp"

namespace cofab::detail {

/// Posts of each kind that a link tracks at once. A post names its slot, and so does its completion.
constexpr unsigned receive_slots = 12;
constexpr unsigned send_slots = 12;
constexpr unsigned transfer_slots = 64;
/// RMA posts in flight, those without a completion included.
constexpr unsigned max_transfer_posts = 96;

struct local_span {
  std::byte* data;
  std::size_t size;
  void* descriptor;
};

struct remote_span {
  std::uint64_t address;
  std::size_t size;
  std::uint64_t key;
};

struct rma_post {
  static constexpr std::size_t max_spans = 4;
  /// For a write that reports nothing: a later write's completion speaks for it.
  static constexpr unsigned silent = transfer_slots;

  std::array<local_span, max_spans> local;
  std::array<remote_span, max_spans> remote;
  std::size_t local_count = 0;
  std::size_t remote_count = 0;
  unsigned slot = silent;
  bool reading = false;
  bool more = false;  // Another post follows at once.
};

struct atomic_post {
  remote_span target;
  local_span words;  // Operand, comparand and result, 8 bytes each.
  unsigned slot;
  bool compare;
};

/// A link reports only from the loop's turn, never from inside a call made on it. A report may destroy the link.
class link_events {
 public:
  virtual void on_connected(std::span<const std::byte> data) = 0;
  /// The peer's connection manager said no; `data` is what it gave with that, if anything.
  virtual void on_rejected(std::span<const std::byte> data) = 0;
  /// Follows every frame that arrived.
  virtual void on_broken(std::error_code code, std::string reason) = 0;

  virtual void on_received(unsigned slot, std::size_t size) = 0;
  virtual void on_sent(unsigned slot) = 0;
  virtual void on_transferred(unsigned slot) = 0;

 protected:
  ~link_events() = default;
};

/// Frames and writes arrive in the order they were posted. A post returns false if it was refused and should be tried
/// again; a real failure is also refused, and then reported as `on_broken`.
///
/// Destroying a link closes it: from then on the fabric touches no memory on its behalf, or its peer's, and nothing
/// more is reported.
class link {
 public:
  virtual ~link() = default;

  /// The index, among the transport's domains, of the one that this link is on.
  [[nodiscard]] virtual std::uint32_t nic() const noexcept = 0;
  [[nodiscard]] virtual socket_address peer() const noexcept = 0;

  void report_to(link_events& events) noexcept { events_ = &events; }

  /// Connects or accepts. Only receives may be posted before `on_connected`.
  virtual void start(std::span<const std::byte> data) = 0;

  virtual bool post_receive(local_span frame, unsigned slot, bool more) = 0;
  virtual bool post_send(local_span frame, unsigned slot) = 0;
  /// Copies a frame of up to `inject_size` bytes, and reports nothing.
  virtual bool inject(std::span<const std::byte> frame) = 0;
  virtual bool post_rma(const rma_post& post) = 0;
  virtual bool post_atomic(const atomic_post& post) = 0;

  /// More is likely to happen soon, so polling is worth its cost.
  virtual void stay_awake() noexcept = 0;

 protected:
  link_events* events_ = nullptr;
};

}  // namespace cofab::detail
