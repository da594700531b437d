#pragma once

#include <list>

#include "transfer/transfers.hpp"

namespace cofab::detail {

/// Reads, writes and atomics that are asked of the region's owner in records. It answers each kind in order, so many
/// share a frame, and many writes one acknowledgement. The fabric holds only copies, so any of them can be given up.
class access_client {
 public:
  access_client(transfer_host& host, transfers& rma) noexcept : host_(host), rma_(rma) {}

  /// A transfer has at least one byte to move, from its `next`.
  void submit(transfer_operation& op);
  void submit(atomic_operation& op);
  /// As `submit`, at the end of the turn.
  void enqueue(transfer_operation& op) noexcept {
    (op.way == direction::read ? reads_ : writes_).waiting.push_back(op);
    host_.wake();
  }
  /// These return false if the operation waits on for its answer.
  bool cancel(transfer_operation& op, cancellation type) noexcept;
  bool cancel(atomic_operation& op, cancellation type) noexcept;
  void pump();

  void on_record(const protocol::written& record);
  void on_record(const protocol::write_refused& record);
  void on_record(const protocol::read_reply& record);
  void on_record(const protocol::read_refused& record);
  void on_record(const protocol::atomic_result& record);

  /// Asks nothing more, and ends what has not been asked; and then, once the link is closed, the rest.
  void halt(std::error_code reason) noexcept;
  void abandon(std::error_code reason) noexcept;

  /// Ends everything now, as cancelling it does, and the link goes on.
  void give_up_all() noexcept;

  [[nodiscard]] bool idle() const noexcept { return writes_.idle() && reads_.idle() && atomics_.idle(); }

 private:
  template <class Operation>
  struct request_queue {
    [[nodiscard]] bool idle() const noexcept { return waiting.empty() && asked.empty(); }
    [[nodiscard]] std::uint64_t unanswered() const noexcept { return records - answered; }

    list<Operation> waiting;  // Part of the first may have been asked.
    list<Operation> asked;
    std::uint64_t records = 0;
    std::uint64_t answered = 0;
    std::uint64_t given_up = 0;  // The last record whose operation has ended without its answer.
  };
  using transfer_queue = request_queue<transfer_operation>;

  /// Where the rest of a read's reply goes; nowhere, once its operation has been given up.
  struct awaited_reply {
    transfer_operation* op;
    std::span<std::byte> into;
  };

  void send_all(transfer_queue& queue, bool (access_client::*send)(transfer_operation&));
  void send_atomics();
  bool name_loan(const transfer_operation& op);
  bool send_write(transfer_operation& op);
  bool send_read(transfer_operation& op);
  /// Nothing more of the operation is asked. Returns whether it has ended, as none of it awaits an answer.
  bool stop(transfer_queue& queue, transfer_operation& op, std::error_code reason) noexcept;
  void confirm_writes(std::uint64_t count);
  void end_reply();
  void review_doubt() noexcept;

  transfer_host& host_;
  transfers& rma_;
  bool in_doubt_ = false;  // Records that were given up may yet be applied.
  transfer_queue writes_;
  transfer_queue reads_;
  request_queue<atomic_operation> atomics_;
  std::list<awaited_reply, cached_allocator<awaited_reply>> replies_;
  std::size_t bytes_awaited_ = 0;
  std::uint64_t borrowing_ = 0;
};

}  // namespace cofab::detail
