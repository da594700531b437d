#pragma once

#include "session/session_context.hpp"

namespace cofab::detail {

/// Reads, writes and atomics that are asked of the region's owner in records. It answers each kind in order, so many
/// share a frame, and many writes one acknowledgement.
class access_client {
 public:
  explicit access_client(session_context& context) noexcept : context_(context) {}

  /// A transfer has at least one byte to move.
  void submit(transfer_operation& op);
  void submit(atomic_operation& op);
  void pump();

  void on_record(const protocol::written& record);
  void on_record(const protocol::read_reply& record);
  void on_record(const protocol::atomic_result& record);

  /// Asks nothing more, and ends what has not been asked; and then, once the link is closed, the rest.
  void halt(std::error_code reason) noexcept;
  void abandon(std::error_code reason) noexcept;

  [[nodiscard]] bool idle() const noexcept { return writes_.idle() && reads_.idle() && atomics_.idle(); }

 private:
  template <class Operation>
  struct request_queue {
    [[nodiscard]] bool idle() const noexcept { return waiting.empty() && asked.empty(); }

    list<Operation> waiting;  // Part of the first may have been asked.
    list<Operation> asked;
    std::uint64_t records = 0;
    std::uint64_t answered = 0;
  };

  /// A place in a transfer's entries.
  struct cursor {
    /// The local bytes from here to the end of the entry, passing over empty ones; none at the end.
    std::span<std::byte> rest(const transfer_operation& op) noexcept;

    std::size_t entry = 0;
    std::size_t offset = 0;
  };

  void send_writes();
  void send_reads();
  void send_atomics();
  bool send_write(transfer_operation& op);
  bool send_read(transfer_operation& op);

  session_context& context_;
  request_queue<transfer_operation> writes_;
  request_queue<transfer_operation> reads_;
  request_queue<atomic_operation> atomics_;
  cursor next_write_;
  std::size_t next_read_ = 0;
  cursor next_reply_;
  bool halted_ = false;
};

}  // namespace cofab::detail
