// The seam under a rail: post RMA, and hear of its completion.
#pragma once

#include <array>

#include "link/link.hpp"

namespace cofab::detail {

/// RMA that a link tracks at once. A post names its slot, and so does its completion.
constexpr unsigned transfer_slots = 64;
/// RMA posts in flight, those without a completion included.
constexpr unsigned max_transfer_posts = 96;

struct local_span {
  std::byte* data;
  std::size_t size;
  void* local_key;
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
  std::uint64_t operand;
  std::uint64_t comparand;
  unsigned slot;
  bool compare;
};

class transfer_events {
 public:
  /// `fetched` is an atomic's old value.
  virtual void on_transferred(unsigned slot, std::uint64_t fetched) = 0;

 protected:
  ~transfer_events() = default;
};

/// A link that may touch users' memory. It also carries a few records about that, in order.
///
/// If a call returns false, `on_writable` follows. RMA that is posted inside that goes before any waiting records.
class rail_link : public link {
 public:
  using link::link;

  void report_transfers_to(transfer_events& events) noexcept { transfers_ = &events; }

  /// These three may throw cofab::error and std::bad_alloc.
  virtual bool post_rma(const rma_post& post) = 0;
  /// Only where the traits have `native_atomics`.
  virtual bool post_atomic(const atomic_post& /*post*/) { return false; }
  virtual bool send_records(std::span<const std::byte> records) = 0;

  /// Where the loop itself moves the bytes: moves no more, and touches no memory in getting there. Closing one link
  /// can drive others that share its queue, so all that must stop are severed first. Closing must follow.
  virtual void sever() noexcept {}

 protected:
  transfer_events* transfers_ = nullptr;
};

/// A rail's frames are small, as a session may have many rails, unless it has to prove that its path takes large ones.
enum class rail_frames : std::uint8_t { small, large };

}  // namespace cofab::detail
