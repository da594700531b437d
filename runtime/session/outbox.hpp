#pragma once

#include <cofab/detail/block_cache.hpp>
#include <cofab/detail/session_operations.hpp>

#include "memory/registry.hpp"
#include "protocol/credits.hpp"
#include "protocol/records.hpp"
#include "session/transfers.hpp"

namespace cofab::detail {

/// One lane's sends. A small message is copied into a frame, and a medium one into several. A large one is offered;
/// when the peer's application receives it, the peer grants a buffer and we write into it. Our own memory is never
/// exposed, so a message can be taken back at any time until a write is posted.
class outbox {
 public:
  outbox(session_core& session, std::uint8_t lane, std::size_t window) noexcept
      : session_(session), lane_(lane), window_(window) {}

  [[nodiscard]] bool try_send(std::span<const std::byte> bytes) { return queued_.empty() && copy_whole(bytes); }
  void submit(send_operation& op);
  void pump();

  void on_record(const protocol::grant& record);
  void on_record(const protocol::decline& record);
  void on_record(const protocol::window& record);

  /// Ends every send, except those that the fabric holds: they end with their transfer.
  void fail(std::error_code reason);

  [[nodiscard]] bool idle() const noexcept { return queued_.empty() && started_.empty(); }
  [[nodiscard]] std::size_t pinned_bytes() const noexcept;

 private:
  /// A message that has been announced or offered, and is not yet all sent.
  class outgoing final : public transfer_job, public cached {
   public:
    enum class stage : std::uint8_t { offered, streaming, writing };

    outgoing(outbox& from, send_operation& send, std::uint64_t number, stage first) noexcept
        : transfer_job(kind::write, 1), op(send), id(number), state(first), box_(from) {}

    send_operation& op;
    std::uint64_t id;
    stage state;
    std::size_t streamed = 0;
    protocol::grant target{};
    pinned source;

   private:
    segment at(std::size_t index) override;
    void on_posted() override;
    void on_finished(std::error_code result) override;

    outbox& box_;
  };

  static void cancel(operation& base, cancellation type);
  [[nodiscard]] bool fits_one_frame(std::size_t size) const noexcept;
  bool copy_whole(std::span<const std::byte> bytes);
  bool begin(send_operation& op);
  bool stream_all();
  bool stream(outgoing& message);
  outgoing* find_offered(std::uint64_t id);
  void finish(outgoing& message, std::error_code result);
  void complete_finished();

  session_core& session_;
  std::uint8_t lane_;
  bool stalled_ = false;

  protocol::send_window window_;
  list<send_operation> queued_;
  list<send_operation> started_;  // In order, since a send succeeds only after those before it.
  std::vector<std::unique_ptr<outgoing>> unfinished_;
  std::uint64_t next_id_ = 0;
};

}  // namespace cofab::detail
