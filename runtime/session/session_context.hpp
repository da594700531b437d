#pragma once

#include "memory/message_buffers.hpp"
#include "transfer/transfer_host.hpp"

namespace cofab::detail {

class session_core;

/// A session's place in one of its runtime's lists of those that a revocation may concern.
struct reaching_session : list_node {
  session_core* session = nullptr;
};

/// What a session's lanes need of it, beyond what its transfers do. Only the session changes what is agreed.
class session_context final : public transfer_host {
 public:
  session_context(loop& on, const settings& chosen, const std::shared_ptr<registry>& domains,
                  const staging_pools& pools, budget& receive_limit, list<reaching_session>& concerned,
                  deferred_work& pump) noexcept
      : transfer_host(on, chosen, domains, pools, pump), received_bytes(receive_limit), concerned_(concerned) {}
  ~session_context() { close_buffers(); }

  /// As `complete_unclaimed` in operation.hpp. The claim calls `note_claimed`.
  void complete_unclaimed(operation& op, void (*claim)(operation&) noexcept) noexcept {
    last_completion_ = owner.complete_unclaimed(op, claim);
  }
  void note_claimed() noexcept { --stats.operations_in_flight; }
  /// Whether an awaited operation that can finish at once may do so without the loop's queue.
  [[nodiscard]] bool may_go_on() const noexcept { return owner.may_go_on(last_completion_); }

  void may_reach_memory() noexcept override {
    if (!reach_.linked()) concerned_.push_back(reach_);
  }

  [[nodiscard]] std::size_t max_message_size() const noexcept { return max_message_size_; }
  /// RPC has its own rules for the order and the pace of its lanes' messages.
  [[nodiscard]] bool is_for_calls(unsigned lane) const noexcept { return carries_calls_ && lane % 2 == 0; }
  void carry_calls() noexcept { carries_calls_ = true; }

  message_buffers& buffers() {
    if (!buffers_) buffers_ = std::make_shared<message_buffers>(owner, memory, terms_.nic);
    return *buffers_;
  }

  budget& received_bytes;

 private:
  friend class session_core;

  void close_buffers() noexcept {
    if (buffers_) std::exchange(buffers_, nullptr)->close();
  }

  std::size_t max_message_size_ = 0;
  bool carries_calls_ = false;
  reaching_session reach_;
  list<reaching_session>& concerned_;
  std::shared_ptr<message_buffers> buffers_;
};

/// Where registering pins pages, a message of up to this size is copied through a buffer that stays registered. A
/// larger one is registered where it lies, as copying it would hold up the loop for longer.
constexpr std::size_t largest_copied_message = std::size_t{2} << 20U;

}  // namespace cofab::detail
