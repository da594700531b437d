// What each of a session's operations carries. `start` is compiled in the runtime.
#pragma once

#include <cstdint>
#include <span>

#include <cofab/detail/handle.hpp>
#include <cofab/detail/operation.hpp>
#include <cofab/detail/region_view.hpp>
#include <cofab/message.hpp>
#include <cofab/remote_region.hpp>

namespace cofab::detail {

class grace_timer;

/// What an operation has in common with the others of its session.
struct session_part {
  session_part(handle target, unsigned on_lane) noexcept
      : session(std::move(target)), lane(static_cast<std::uint8_t>(on_lane)) {}

  handle session;
  grace_timer* grace = nullptr;  // Runs after terminal cancellation; owned by the session.
  std::uint8_t lane;
};

struct send_operation : operation, session_part {
  send_operation(handle target, unsigned on_lane, std::span<const std::byte> what) noexcept
      : session_part(std::move(target), on_lane), bytes(what) {}
  void start() noexcept;

  bool done = false;       // Sent, and waiting only for earlier sends to complete.
  bool committed = false;  // It is the notice of writes that have landed, so withdrawing it is not free of effects.
  std::span<const std::byte> bytes;
};

struct receive_operation : operation_with<message>, session_part {
  using session_part::session_part;
  void start() noexcept;
};

struct wait_readable_operation : operation, session_part {
  using session_part::session_part;
  void start() noexcept;
};

struct close_operation : operation, session_part {
  using session_part::session_part;
  void start() noexcept;
};

enum class direction : std::uint8_t { write, read };

struct transfer_entry {
  const region_view& local;
  const remote_region& remote;
};

/// A read or write of one or more entries. With a notice it goes on as a send once they have landed.
struct transfer_operation : send_operation {
  transfer_operation(handle target, unsigned on_lane, direction which) noexcept
      : send_operation(std::move(target), on_lane, {}), way(which) {}
  void start() noexcept;

  transfer_entry (*entry)(const transfer_operation&, std::size_t index) = nullptr;
  std::size_t entries = 0;
  list_node* job = nullptr;  // The session's record of its progress.
  direction way;
  bool has_notice = false;
};

enum class atomic_kind : std::uint8_t { fetch_add, compare_swap };

struct atomic_operation : operation_with<std::uint64_t>, session_part {
  atomic_operation(handle on, remote_region word, atomic_kind what, std::uint64_t with, std::uint64_t compare) noexcept
      : session_part(std::move(on), 0), kind(what), target(std::move(word)), operand(with), expected(compare) {}
  void start() noexcept;

  atomic_kind kind;
  bool committed = false;  // The owner has been asked.
  list_node* job = nullptr;
  remote_region target;
  std::uint64_t operand;
  std::uint64_t expected;
};

}  // namespace cofab::detail
