#pragma once

#include "memory/messages.hpp"
#include "paths/rail_set.hpp"
#include "protocol/rendezvous.hpp"

#include "session/message_gate.hpp"
#include "session/session_context.hpp"

namespace cofab::detail {

/// A receive's claim, which leads to `inbox::claim`.
void claim_message(operation& op) noexcept;

/// One lane's messages, in the order they were sent, and the operations that wait for them. A message on its way
/// belongs to the inbox and not to a receive, which is why cancelling one loses nothing. Only the first in line may go
/// straight into the region of the receive that is waiting for it. A receive takes its message only as its handler is
/// called, and the next is served after that.
class inbox {
 public:
  inbox(session_context& context, rail_set& rails, std::uint8_t lane, std::size_t window) noexcept
      : context_(context), rails_(rails), lane_(lane), window_(window) {}
  inbox(const inbox&) = delete;
  inbox& operator=(const inbox&) = delete;
  ~inbox() { drop_from(first_); }

  [[nodiscard]] message_ptr try_receive();
  /// Whether a receive that started now would get a whole message at once, as `take_whole` gives it.
  [[nodiscard]] bool has_whole() const noexcept {
    return first_ && first_->state == progress::whole && receivers_.empty() && !handing_ && !discarding_;
  }
  [[gnu::always_inline]] message_ptr take_whole() noexcept {
    ++taken_;
    count_received(first_->size);
    return pop();
  }

  void submit(receive_operation& op) {
    if (has_whole() && !op.has_region) return hand_to(op);
    add_receiver(op, false);
    deliver();
    if (expected_size_ != 0) grant_early();
  }
  void submit_into_gpu(receive_into_operation& op);
  void submit(wait_readable_operation& op);
  /// Goes on with a receive into GPU memory.
  void pump();
  /// Returns false if the peer may be writing into its region.
  bool cancel(receive_operation& op, cancellation type);

  /// Moves the message into the receive that it was kept for. `deliver` must follow.
  void claim(receive_operation& op) noexcept;

  /// For a program that is not receiving: lets the peer's waiting sends go on, while no more than `allowance` is then
  /// held, or nothing was. Returns false if that is what the limits prevent.
  bool take_ahead(std::size_t allowance);
  [[nodiscard]] std::uint64_t taken() const noexcept { return taken_; }
  [[nodiscard]] protocol::receive_window& window() noexcept { return window_; }

  /// From now on `try_receive` and waits for readability do not see a message that this holds back. Null for none.
  void use_gate(const message_gate* gate) noexcept { gate_ = gate; }
  /// Whether a message is on its way, or waits for nothing but memory or its reader.
  [[nodiscard]] bool is_fetching() const noexcept;

  /// Ends the receive, if any, whose region a message is going into. No rail may be open.
  void leave_region();

  /// Returns whether `deliver` has anything to do about it.
  bool on_record(const protocol::whole& record);
  void on_record(const protocol::announce& record);
  void on_record(const protocol::offer& record);
  void on_record(const protocol::piece& record);
  void on_record(const protocol::part_landed& record);
  void on_record(const protocol::landed& record);
  void on_record(const protocol::withdraw& record);

  /// Completes the operations that can be, and fetches large messages for those that wait.
  void deliver() {
    if (may_deliver()) deliver_to_waiting();
  }
  [[nodiscard]] bool may_deliver() const noexcept { return (first_ || end_) && !handing_; }
  /// For each heartbeat. Throws errc::timed_out if the peer is sitting on memory that it was granted.
  void tick();

  /// From now on messages are dropped as they arrive, and operations end with errc::closed.
  void discard();
  /// No more will arrive: operations end with `reason` once what is here has been read.
  void finish(std::error_code reason);
  /// As `finish`, once the link is closed: also drops the first incomplete message and all that follow it.
  void cut(std::error_code reason);

  [[nodiscard]] const message_block* unread() const noexcept { return first_; }
  [[nodiscard]] bool empty() const noexcept { return first_ == nullptr; }
  [[nodiscard]] std::size_t next_size() const noexcept { return first_ && !first_is_held() ? first_->size : 0; }
  [[nodiscard]] bool expects_more() const noexcept { return !arrivals_.empty(); }
  [[nodiscard]] std::size_t pinned_bytes() const noexcept { return filling_exposure_.share.amount(); }

 private:
  using progress = message_block::progress;
  using receiver_state = protocol::message_receiver::state;

  struct arrival {
    protocol::message_receiver machine;
    message_block* block;
    std::uint64_t place;  // How many messages that can be received have come before it.
  };
  using arrival_list = std::vector<arrival>;

  /// The memory of an early grant. The peer may write into it until its id has been used.
  struct early_place {
    protocol::early_grant terms;
    message_buffers::buffer buffer;
    budget::ticket share;
    budget::ticket spare_share;
  };

  void append(message_ptr block) noexcept {
    *last_ = block.release();
    last_ = &(*last_)->next;
    ++appended_;
  }
  message_ptr pop() noexcept;
  void release_large(message_block& block) noexcept;
  void drop_from(message_block*& link) noexcept;
  void count_received(std::size_t size) noexcept {
    ++context_.stats.messages_received;
    context_.stats.bytes_received += size;
  }
  void return_window() noexcept;
  [[gnu::always_inline]] void release_window(std::size_t size) noexcept {
    window_.release(size);
    if (window_.return_due()) return_window();
  }
  void check_size(std::uint64_t size) const {
    if (size > context_.max_message_size()) protocol::refuse("it sent a message larger than agreed");
  }

  void deliver_to_waiting();
  bool serve(receive_operation& op);
  void hand_to(receive_operation& op) noexcept {
    handing_ = &op;
    context_.complete_unclaimed(op, &claim_message);
  }
  void keep_from(receive_operation& op);
  std::error_code move_to_buffer(message_block& block, std::size_t arrived, bool past_limit);
  void add_receiver(receive_operation& op, bool first) noexcept {
    first ? receivers_.push_front(op) : receivers_.push_back(op);
    ++receiver_count_;
    with_regions_ += op.has_region ? 1 : 0;
  }
  void remove_receiver(receive_operation& op) noexcept {
    assert(receiver_count_ > 0);
    op.unlink();
    --receiver_count_;
    with_regions_ -= op.has_region ? 1 : 0;
  }
  void conclude(receive_operation& op, std::error_code result) noexcept;

  void begin_arrival(protocol::message_receiver machine, message_ptr block);
  arrival_list::iterator find_arrival(std::uint64_t id) noexcept;
  arrival_list::iterator require_arrival(std::uint64_t id);
  void end_arrival(arrival_list::iterator which, progress outcome);
  [[nodiscard]] arrival* offer_in_front() noexcept;
  std::error_code give_buffer(large_block& block, message_buffers::purpose use, bool past_limit = false);
  std::error_code grant(arrival& offer, bool with_progress = false);
  bool grant_into(arrival& offer, receive_into_operation& op);
  void accept(arrival& offer, pinned* exposed, bool with_progress = false);
  void grant_other_nics(std::uint64_t id, pinned& exposed);
  void grant_early();
  [[nodiscard]] bool first_is_held() const noexcept;
  void stop_filling() noexcept;

  // In inbox_gpu.cpp.
  bool serve_into_gpu(receive_into_operation& op);
  /// Returns whether the cancellation takes effect later, once the stores that have begun are over.
  static bool awaits_stores(receive_operation& op, cancellation type) noexcept;
  /// Call before the first message goes, other than to its receive.
  void halt_sink() noexcept;
  static gpu_sink* sink_of(receive_operation& op) noexcept;
  static void forget_sink(receive_operation& op) noexcept;

  session_context& context_;
  rail_set& rails_;
  std::uint8_t lane_;
  bool discarding_ = false;
  bool refused_to_poller_ = false;
  std::error_code end_;
  protocol::receive_window window_;

  message_block* first_ = nullptr;  // Owned.
  message_block** last_ = &first_;
  std::uint64_t appended_ = 0;  // These two count only messages that can be received.
  std::uint64_t taken_ = 0;
  arrival_list arrivals_;  // The unfinished messages, in order.
  std::uint64_t next_id_ = 0;
  std::size_t expected_size_ = 0;  // Of the last message that landed in a buffer of ours, if another may follow.
  std::unique_ptr<early_place> early_;
  const message_gate* gate_ = nullptr;
  duration stalled_{};  // Since a granted message last showed progress.

  list<receive_operation> receivers_;
  std::size_t receiver_count_ = 0;
  std::size_t with_regions_ = 0;               // Of those.
  receive_into_operation* filling_ = nullptr;  // The first message is going into its region.
  pinned filling_exposure_;
  receive_operation* handing_ = nullptr;  // Its handler is queued, and the first message is kept for it.
  std::size_t in_large_messages_ = 0;
  std::vector<budget::ticket> advances_;  // For what the window has given back ahead of time.
  list<wait_readable_operation> waiters_;
};

[[gnu::always_inline]] inline message_ptr inbox::pop() noexcept {
  message_block* const block = first_;
  first_ = block->next;
  if (!first_) {
    last_ = &first_;
    refused_to_poller_ = false;
    if (end_) context_.wake();  // An ended session's share of the limits may now go.
  }
  if (block->large) release_large(*block);
  release_window(block->large ? 0 : block->size);
  return message_ptr(block);
}

[[gnu::always_inline]] inline bool inbox::on_record(const protocol::whole& record) {
  const std::size_t size = record.payload.size();
  check_size(size);
  window_.admit(size);
  message_ptr block = allocate_message(size);
  protocol::writer(block->data).put_bytes(record.payload);
  const bool is_first = !first_;
  append(std::move(block));
  if (!is_first || with_regions_ != 0 || end_) return true;
  if (receivers_.empty()) {
    while (!waiters_.empty()) context_.complete(waiters_.front());
  } else {
    --receiver_count_;
    hand_to(receivers_.front());
  }
  return false;
}

[[gnu::always_inline]] inline void inbox::claim(receive_operation& op) noexcept {
  handing_ = nullptr;
  context_.note_claimed();
  if (op.has_region) {
    auto& into = static_cast<receive_into_operation&>(op);
    std::byte* const place = into.into.bytes.data();
    if (first_->data != place && !into.on_gpu) protocol::writer(place).put_bytes({first_->data, first_->size});
    into.size = take_whole()->size;
  } else {
    internals::block(op.value) = take_whole().release();
  }
}

}  // namespace cofab::detail
