#pragma once

#include <cofab/detail/session_operations.hpp>

#include "memory/messages.hpp"
#include "memory/registry.hpp"
#include "protocol/credits.hpp"
#include "protocol/records.hpp"

namespace cofab::detail {

class session_core;

/// One lane's messages, in the order they were sent, and the operations that wait for them. A message on its way
/// belongs to the inbox and not to a receive, which is why cancelling one loses nothing.
class inbox {
 public:
  inbox(session_core& session, std::uint8_t lane, std::size_t window) noexcept
      : session_(session), lane_(lane), window_(window) {}
  inbox(const inbox&) = delete;
  inbox& operator=(const inbox&) = delete;
  ~inbox() { drop_from(first_); }

  [[nodiscard]] message_ptr try_receive();
  void submit(receive_operation& op);
  void submit(wait_readable_operation& op);

  void on_record(const protocol::whole& record);
  void on_record(const protocol::announce& record);
  void on_record(const protocol::offer& record);
  void on_record(const protocol::piece& record);
  void on_record(const protocol::landed& record);
  void on_record(const protocol::withdraw& record);

  /// Completes the operations that can be, and fetches large messages for those that wait.
  void deliver();
  /// Tells the peer of all that has been read, however little.
  void return_window();

  /// From now on messages are dropped as they arrive, and operations end with errc::closed.
  void discard();
  /// No more will arrive: operations end with `reason` once what is here has been read.
  void finish(std::error_code reason);
  /// As `finish`, once the link is closed: also drops the first incomplete message and all that follow it.
  void cut(std::error_code reason);

  [[nodiscard]] bool empty() const noexcept { return first_ == nullptr; }
  [[nodiscard]] bool expects_more() const noexcept { return !arrivals_.empty(); }
  [[nodiscard]] std::size_t pinned_bytes() const noexcept;

 private:
  using progress = message_block::progress;

  struct arrival {
    std::uint64_t id;
    message_block* block;
    std::size_t filled = 0;
    pinned exposure;  // Set while the peer may write the buffer.
  };
  using arrival_list = std::vector<arrival>;

  void append(message_ptr block) noexcept;
  void begin_arrival(std::uint64_t id, message_ptr block);
  arrival_list::iterator find_arriving(std::uint64_t id);
  void end_arrival(arrival_list::iterator which, progress outcome);
  message_ptr pop();
  message_ptr pop_whole();
  std::error_code grant(message_block& offer);
  void grant_for_receivers();
  void drop_from(message_block*& link) noexcept;
  void check_size(std::uint64_t size) const;

  session_core& session_;
  std::uint8_t lane_;
  bool discarding_ = false;
  bool refused_to_poller_ = false;
  std::error_code end_;
  protocol::receive_window window_;
  message_block* first_ = nullptr;  // Owned.
  message_block** last_ = &first_;
  arrival_list arrivals_;
  std::uint64_t next_id_ = 0;
  list<receive_operation> receivers_;
  list<wait_readable_operation> waiters_;
};

}  // namespace cofab::detail
