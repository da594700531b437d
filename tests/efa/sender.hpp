#pragma once

#include <list>
#include <optional>

#include "completion_queue.hpp"
#include "devices.hpp"
#include "short_list.hpp"

namespace efa_stand_in {

/// A send, a read or a write.
struct request {
  std::uint64_t id = 0;
  ibv_wc_opcode opcode = IBV_WC_SEND;
  std::uint32_t to_device = 0;
  std::uint32_t to_queue_pair = 0;
  std::uint32_t q_key = 0;
  std::uint32_t remote_key = 0;
  std::uint64_t remote_address = 0;
  short_list<ibv_sge, most_ranges> local;
  short_list<std::byte, largest_inline> copied;  // In place of `local`, for an inline send.
};

/// A queue pair's outgoing half. Requests complete in any order.
class sender {
 public:
  explicit sender(const ibv_qp& of) noexcept : of_(of) {}
  sender(const sender&) = delete;
  sender& operator=(const sender&) = delete;
  ~sender();

  void post(const request& next);
  void progress();
  [[nodiscard]] std::size_t outstanding() const noexcept { return jobs_.size(); }

  /// Otherwise a packet that finds no receive is an error.
  bool retries_for_ever = true;

 private:
  struct job : request {
    clock::time_point posted;
    clock::time_point completes;
    std::optional<status> outcome;
    std::uint64_t target = 0;  // The incarnation of the mailbox.
    std::optional<std::size_t> transfer_index;
  };

  /// These give nothing while the job must wait.
  std::optional<status> advance(job& next);
  std::optional<status> send_packet(job& next);
  std::optional<status> ask(job& next);
  std::optional<status> collect(job& next);

  [[nodiscard]] bool may_touch_memory(const job& next) const noexcept;
  void withdraw(job& next) noexcept;

  host& here_ = host::get();
  const ibv_qp& of_;
  std::pmr::list<job> jobs_{&here_.pool};
};

}  // namespace efa_stand_in
