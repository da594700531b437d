#pragma once

#include <unordered_set>

#include <cofab/detail/session_operations.hpp>
#include <cofab/error.hpp>

#include "link/frame_writer.hpp"
#include "memory/message_buffers.hpp"
#include "protocol/liveness.hpp"

namespace cofab::detail {

class session_core;

/// A session's place in one of its runtime's lists of those that a revocation may concern.
struct reaching_session : list_node {
  session_core* session = nullptr;
};

/// What the parts of a session work with. It knows none of them, nor the session: a part that has more to do calls
/// `wake`, and one that cannot go on throws or calls `fail`, which the session sees at the end of the turn.
class session_context {
 public:
  session_context(loop& on, const settings& chosen, const std::shared_ptr<registry>& domains, budget& receive_limit,
                  list<reaching_session>& concerned, deferred_work& pump) noexcept
      : frames(on, pump),
        owner(on),
        config(chosen),
        memory(domains),
        received_bytes(receive_limit),
        pump_(pump),
        concerned_(concerned) {}
  session_context(const session_context&) = delete;
  session_context& operator=(const session_context&) = delete;
  ~session_context() { close_buffers(); }

  template <class Operation>
  void complete(Operation& op, std::error_code result) noexcept {
    conclude(op, op, result);
  }
  /// A failed write is handled as a claim is, so that an `&&` cancels the messages behind it before they can leave.
  void complete(transfer_operation& op, std::error_code result) noexcept {
    conclude(op, op, result);
    if (result && op.order.linked()) op.claim = [](operation& /*failed*/) noexcept {};
  }

  /// With success.
  template <class Operation>
  void complete(Operation& op) noexcept {
    if (op.grace) [[unlikely]] {
      return conclude(op, op, {});
    }
    --stats.operations_in_flight;
    last_completion_ = owner.complete(op);
  }
  /// As `complete_unclaimed` in operation.hpp. The claim calls `note_claimed`.
  void complete_unclaimed(operation& op, void (*claim)(operation&) noexcept) noexcept {
    last_completion_ = owner.complete_unclaimed(op, claim);
  }
  void note_claimed() noexcept { --stats.operations_in_flight; }

  /// Whether an awaited operation that can finish at once may do so without the loop's queue.
  [[nodiscard]] bool may_go_on() const noexcept { return owner.may_go_on(last_completion_); }
  template <class Operation>
  void complete_all(list<Operation>& pending, std::error_code result) noexcept {
    while (!pending.empty()) complete(pending.front(), result);
  }

  /// Ends a read or write with the result that it has. One that succeeded and has a notice goes on to `notices`.
  void complete_transfer(transfer_operation& op) noexcept {
    if (op.result) [[unlikely]] {
      return complete(op, op.result);
    }
    (op.way == direction::read ? stats.bytes_read : stats.bytes_written) += op.total;
    if (!op.has_notice) return complete(op);
    op.committed = true;
    notices.push_back(op);
    wake();
  }

  void wake() noexcept {
    woken = true;
    owner.defer(pump_);
  }
  /// For an acknowledgement, which needs no other part to be pumped.
  void acknowledge_soon() noexcept { owner.defer(pump_); }
  void fail(std::error_code cause) noexcept {
    if (!failure) failure = cause;
    wake();
  }

  /// Takes a step where there is no way to report a failure.
  template <class Step>
  void attempt(Step step) noexcept {
    try {
      step();
    } catch (const std::bad_alloc&) {
      fail(errc::out_of_resources);
    }
  }
  template <class Record>
  void send(const Record& record, std::uint8_t lane = 0) noexcept {
    attempt([&] { frames.write(record, lane); });
  }

  /// Call before the fabric may touch a user's memory for this session.
  void may_reach_memory() noexcept {
    if (!reach.linked()) concerned_.push_back(reach);
  }
  /// Whether a rail could be on that domain. A session's rails share its provider.
  [[nodiscard]] bool could_use(std::uint32_t other_nic) const noexcept {
    return memory->traits(other_nic).provider == traits->provider;
  }

  [[nodiscard]] const domain_traits& rail_traits() const noexcept { return memory->traits(rail_nic); }

  /// RPC has its own rules for the order and the pace of its lanes' messages.
  [[nodiscard]] bool is_for_calls(unsigned lane) const noexcept { return carries_calls && lane % 2 == 0; }

  message_buffers& buffers();
  void close_buffers() noexcept;
  [[nodiscard]] std::size_t buffer_bytes() const noexcept { return buffers_ ? buffers_->pinned_bytes() : 0; }

  frame_writer frames;
  session_stats stats;
  std::size_t max_message_size = 0;
  bool woken = false;

  loop& owner;
  const settings& config;
  const std::shared_ptr<registry>& memory;
  budget& received_bytes;
  const domain_traits* traits = nullptr;  // Of the link.
  std::uint32_t nic = 0;
  std::uint32_t rail_nic = 0;  // Differs where rails are of another kind than the link.
  protocol::hello peer{};
  bool several_paths = false;
  bool carries_calls = false;
  duration heartbeat{};
  duration probe_interval{};       // How often a path is checked, where there are several.
  unsigned checks_for_resend = 0;  // Silence for that many checks may be only one lost packet.
  duration longest_queue{};        // That a rail's chunks should make.
  bool writes_in_doubt = false;    // Records that were given up may yet be applied, so no rail may overtake them.
  std::unordered_set<std::uint64_t> recalled_by_peer;
  reaching_session reach;
  reaching_session with_mark;
  std::uint8_t mark = 0;        // With which the peer claims our regions. Sessions share them.
  protocol::watchdog progress;  // Fed by whatever brings a close nearer.
  list<transfer_operation> notices;
  std::error_code failure;

 private:
  void conclude(operation& op, session_part& part, std::error_code result) noexcept;

  std::uint64_t last_completion_ = 0;
  deferred_work& pump_;
  list<reaching_session>& concerned_;
  std::shared_ptr<message_buffers> buffers_;
};

/// Where registering pins pages, a message of up to this size is copied through a buffer that stays registered. A
/// larger one is registered where it lies, as copying it would hold up the loop for longer.
constexpr std::size_t largest_copied_message = std::size_t{2} << 20U;

}  // namespace cofab::detail
