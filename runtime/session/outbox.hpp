#pragma once

#include "protocol/descriptor.hpp"
#include "protocol/rendezvous.hpp"
#include "session/gpu_source.hpp"
#include "session/session_context.hpp"
#include "transfer/transfers.hpp"

namespace cofab::detail {

/// One lane's sends. A small message is copied into a frame, and a medium one into several. A large one is offered;
/// when the peer's program receives, the peer grants a buffer and we write into it. Our own memory is never
/// exposed, so a message can be taken back at any time that no rail holds a part of it.
class outbox {
 public:
  outbox(session_context& context, transfers& rma, std::uint8_t lane, std::size_t window) noexcept
      : context_(context),
        rma_(rma),
        lane_(lane),
        window_(window),
        largest_whole_(std::min({context.frames.capacity() - protocol::record_header_size,
                                 protocol::eager_limit(window), context.max_message_size()})) {}

  [[nodiscard, gnu::always_inline]] bool try_send(std::span<const std::byte> bytes) {
    return queued_.empty() && writes_.empty() && copy_whole(bytes);
  }
  /// As a send that succeeds at once.
  [[nodiscard, gnu::always_inline]] bool send_now(std::span<const std::byte> bytes) {
    return started_.empty() && try_send(bytes);
  }
  void submit(send_operation& op) {
    if (!op.gathered.empty() || !send_now(op.bytes)) return enqueue(op);
    context_.complete(op);
  }
  void submit_from_gpu(send_operation& op);

  /// Later messages wait until this write has ended, or its notice is submitted. That takes the write's own place.
  void note_write(transfer_operation& op) noexcept {
    op.follows = writes_started_;
    op.order.number = ++writes_started_;
    writes_.push_back(op.order);
  }
  void submit_notice(transfer_operation& op);

  /// Returns false if the fabric holds it.
  bool cancel(send_operation& op, cancellation type);
  void pump();
  /// For each heartbeat: keeps the peer's grants from expiring, as it cannot see our writes.
  void tick();
  /// For each heartbeat of an open session: lets the peer free the memory of an early grant that has not been used.
  void return_early_grant();

  void on_record(const protocol::grant& record);
  void on_record(const protocol::early_grant& record);
  void on_record(const protocol::grant_key& record);
  void on_record(const protocol::decline& record);
  void on_record(const protocol::window& record);

  /// Ends every send, except those that the fabric holds: they end with their transfer.
  void fail(std::error_code reason) noexcept;

  /// Takes back every unfinished message that no rail holds.
  void withdraw_all(std::error_code reason) noexcept { withdraw_from(nullptr, reason); }

  /// For the end of the program, once no rail is left: takes back the first send whose bytes may have gone or that
  /// waits for a write, and the unfinished ones behind it. Returns how many that was.
  std::size_t keep_only_owned() noexcept;
  /// Tells the peer, once, if that took any back.
  void report_cut();

  /// Returns that window with each reply, so that a peer which exits next knows at once that its messages arrived.
  void confirm_with_replies(protocol::receive_window& theirs) noexcept { confirming_ = &theirs; }

  /// Whether a send cannot go on until the peer's program receives, and whether the peer has made room since it was
  /// last forgotten.
  [[nodiscard]] bool awaits_reader() const noexcept;
  [[nodiscard]] bool has_moved() const noexcept { return moved_; }
  void forget_moves() noexcept { moved_ = false; }

  /// At most this many of its messages were sent and are not known to have arrived.
  [[nodiscard]] std::uint64_t unconfirmed() const noexcept {
    return window_.settled() ? 0 : context_.stats.messages_sent - sent_when_settled_;
  }
  [[nodiscard]] std::size_t pending() noexcept;
  [[nodiscard]] bool idle() const noexcept { return queued_.empty() && started_.empty(); }
  [[nodiscard]] std::size_t pinned_bytes() const noexcept;

 private:
  /// Where a message goes, by the peer's NIC.
  using place_list = std::vector<protocol::nic_key, cached_allocator<protocol::nic_key>>;

  /// A message that has been announced or offered, and is not yet all sent.
  class outgoing final : public transfer_job, public cached {
   public:
    outgoing(outbox& from, send_operation& send, protocol::message_sender first) noexcept
        : transfer_job(kind::write, send.size), op(send), machine(first), box_(from) {}

    /// Makes its bytes known to the fabric, and returns whether that could be done.
    bool prepare();
    /// Returns false if frames had no room. Otherwise all of it has gone, or the rest has yet to be loaded.
    bool stream();
    /// For each pump while it is being written.
    void follow_landing();

    send_operation& op;
    protocol::message_sender machine;
    std::vector<pinned> in_place;  // For each part, where it is registered as it is reached.
    place_list places;

   private:
    segment at(std::size_t index, nic_pair nics) override;
    void on_finished(std::error_code result) noexcept override;
    [[nodiscard]] bool fits(nic_pair nics) const noexcept override;
    bool prepare_from_gpu();
    /// For one that rails have let go of after a cancellation: whether it is withdrawn later, once its loads are over.
    bool awaits_loads() noexcept;
    segment from_gpu(std::size_t index, nic_pair nics, const protocol::nic_key& place);
    /// Empty if they have yet to be.
    std::span<const std::byte> loaded_from(std::size_t offset);

    outbox& box_;
    message_buffers::buffer copy_;
    std::size_t part_ = 0;    // The part that it has come to, and
    std::size_t before_ = 0;  // the bytes in those before that.
    std::size_t reported_ = 0;
    bool is_direct_ = false;
  };

  /// `copy(place)` writes the bytes.
  [[gnu::always_inline]] bool write_whole(std::size_t size, auto copy) {
    if (size > largest_whole_ || !window_.admits(size)) return false;
    std::byte* const place = context_.frames.try_reserve(protocol::record_header_size + size);
    if (!place) return false;
    window_.charge(size);
    copy(protocol::encode_fields(protocol::whole{{place, size}}, lane_, place));
    count_sent(size);
    return true;
  }

  [[gnu::always_inline]] bool copy_whole(std::span<const std::byte> bytes) {
    return write_whole(bytes.size(), [bytes](std::byte* place) { protocol::writer(place).put_bytes(bytes); });
  }

  [[gnu::always_inline]] void count_sent(std::size_t size) {
    ++context_.stats.messages_sent;
    context_.stats.bytes_sent += size;
    if (confirming_ && confirming_->owes_all()) confirm();
    context_.frames.note_departure();
  }

  void enqueue(send_operation& op);
  void confirm();
  std::size_t withdraw_from(const send_operation* first, std::error_code reason) noexcept;
  bool begin(send_operation& op);
  bool follows_writes(const send_operation& op) noexcept;
  bool stream_all();
  outgoing* find_answered(std::uint64_t id);
  void use_early_grant(outgoing& message);
  void withdraw(outgoing& message, std::error_code result) noexcept;
  void finish(outgoing& message, std::error_code result) noexcept;
  void complete_finished() noexcept;
  void conclude(send_operation& op, std::error_code result) noexcept;
  [[nodiscard]] outgoing* find_unfinished(const send_operation& op) const noexcept;

  // In outbox_gpu.cpp.
  void pump_sources();
  [[nodiscard]] bool awaits_gpu(const send_operation& op) const noexcept;
  /// Returns whether the cancellation takes effect later, once the loads that have begun are over.
  bool awaits_loads(send_operation& op, cancellation type) noexcept;
  static void forget_source(send_operation& op) noexcept;

  session_context& context_;
  transfers& rma_;
  std::uint8_t lane_;
  bool stalled_ = false;
  bool moved_ = false;
  bool cut_ = false;
  protocol::receive_window* confirming_ = nullptr;
  std::error_code failure_;  // Once set, the peer is told of no message any more.

  protocol::send_window window_;
  std::size_t largest_whole_;  // The largest message that is one record.
  list<send_operation> queued_;
  list<send_operation> started_;  // In order, since a send succeeds only after those before it.
  std::vector<std::unique_ptr<outgoing>> unfinished_;
  std::uint64_t next_id_ = 0;
  std::optional<protocol::early_grant> early_grant_;  // These two are for the next id.
  place_list early_places_;
  std::uint64_t sent_when_settled_ = context_.stats.messages_sent;  // The session's count.
  list<write_in_order> writes_;
  std::uint64_t writes_started_ = 0;
  list<gpu_source> sources_;  // But for small ones that have been loaded.
};

}  // namespace cofab::detail
