// What each of a session's operations carries. `start` is compiled in the runtime.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <cofab/detail/handle.hpp>
#include <cofab/detail/operation.hpp>
#include <cofab/detail/region_view.hpp>
#include <cofab/message.hpp>
#include <cofab/remote_region.hpp>

namespace cofab::detail {

class timer;
class gpu_source;
class gpu_sink;

/// What an operation has in common with the others of its session.
struct session_part : fits_in_frame {
  session_part(handle target, unsigned on_lane) noexcept
      : session(std::move(target)), lane(static_cast<std::uint8_t>(on_lane)) {}

  handle session;
  timer* grace = nullptr;  // Runs after terminal cancellation; owned by the session.
  std::uint8_t lane;
};

struct send_operation : operation, session_part {
  send_operation(handle target, unsigned on_lane, std::span<const std::byte> what) noexcept
      : session_part(std::move(target), on_lane), bytes(what), size(what.size()) {}
  void start() noexcept;

  /// The message, in one or more parts.
  [[nodiscard]] std::span<const std::span<const std::byte>> parts() const noexcept {
    return gathered.empty() ? std::span(&bytes, 1) : gathered;
  }

  bool done = false;        // Sent, and waiting only for earlier sends to complete.
  bool committed = false;   // It is the notice of writes that have landed, so withdrawing it is not free of effects.
  bool owns_bytes = false;  // So it can go on when the program ends.
  std::span<const std::byte> bytes;
  std::size_t size;
  std::span<const std::span<const std::byte>> gathered;  // In place of `bytes`.
  const region_view* registered = nullptr;               // The region that `bytes` are, if any.
  gpu_source* source = nullptr;                          // If that is on a GPU; owned by the session.
  std::uint64_t follows = 0;                             // How many writes had been started on its lane before it.
  std::uint64_t tag = 0;                                 // For its offer.
};

/// These two do an awaited send or receive without an operation, if it can finish at once and its coroutine may go on.
[[nodiscard]] bool send_now(const handle& session, unsigned lane, std::span<const std::byte> bytes) noexcept;
[[nodiscard]] bool receive_now(const handle& session, unsigned lane, message& into) noexcept;

struct gather_send_operation : send_operation {
  using part_list = std::vector<std::span<const std::byte>, cached_allocator<std::span<const std::byte>>>;

  gather_send_operation(handle target, unsigned on_lane, part_list what) noexcept
      : send_operation(std::move(target), on_lane, {}), kept(std::move(what)) {
    gathered = kept;
    for (const std::span<const std::byte> part : kept) size += part.size();
  }

  part_list kept;
};

struct receive_operation : operation_with<message>, session_part {
  using session_part::session_part;
  void start() noexcept;

  bool has_region = false;  // It is a `receive_into_operation`.
};

struct receive_into_operation : receive_operation {
  using signature = void(std::error_code, std::size_t);

  receive_into_operation(handle target, unsigned on_lane, region_view memory) noexcept
      : receive_operation(std::move(target), on_lane), into(std::move(memory)) {
    has_region = true;
  }
  std::tuple<std::error_code, std::size_t> take() noexcept { return {result, size}; }

  region_view into;
  std::size_t size = 0;
  gpu_sink* sink = nullptr;  // Until the message is in GPU memory; owned by the session.
  bool on_gpu = false;
};

struct wait_readable_operation : operation, session_part {
  using session_part::session_part;
  void start() noexcept;
};

/// Completes when its session has ended.
struct close_operation : operation, session_part {
  close_operation(handle target, bool begins) noexcept : session_part(std::move(target), 0), closes(begins) {}
  void start() noexcept;

  bool closes;  // Otherwise it only waits.
};

enum class direction : std::uint8_t { write, read };

struct transfer_entry {
  const region_view& local;
  const remote_region& remote;
};

/// A place among a transfer's entries.
struct transfer_position {
  std::size_t entry = 0;
  std::size_t offset = 0;
};

/// A write's place in its lane's order, which it leaves when it is destroyed.
struct write_in_order : list_node {
  std::uint64_t number = 0;
  bool awaited = false;  // By a message.
};

void wake_session(const handle& session) noexcept;

/// A read or write of one or more entries. With a notice it goes on as a send once they have landed.
struct transfer_operation : send_operation {
  transfer_operation(handle target, unsigned on_lane, direction which) noexcept
      : send_operation(std::move(target), on_lane, {}), way(which) {}
  // Not sooner, so that the handler of a write that failed can still cancel the messages behind it.
  ~transfer_operation() {
    if (order.awaited) wake_session(session);
  }
  void start() noexcept;

  transfer_entry (*entry)(const transfer_operation&, std::size_t index) = nullptr;
  std::size_t entries = 0;
  std::size_t total = 0;     // Bytes, in all the entries.
  std::uint64_t loan = 0;    // The call whose lent memory it reaches, if any.
  list_node* job = nullptr;  // While it goes as RMA: the session's record of its progress.
  // While it goes in frames: what is next to be asked, and the numbers of its records so far.
  transfer_position next;
  std::uint64_t first_record = 0;
  std::uint64_t last_record = 0;
  write_in_order order;
  direction way;
  bool has_notice = false;
  bool on_gpu = false;      // At either end, so it goes in portions.
  bool is_portion = false;  // It is one of those, and has no handler.
  bool is_direct = false;   // And only a rail that reaches the GPU can carry it.
};

enum class atomic_kind : std::uint8_t { fetch_add, compare_swap };

struct atomic_operation : operation_with<std::uint64_t>, session_part {
  atomic_operation(handle on, remote_region word, atomic_kind what, std::uint64_t with, std::uint64_t compare) noexcept
      : session_part(std::move(on), 0), kind(what), target(std::move(word)), operand(with), expected(compare) {}
  void start() noexcept;

  atomic_kind kind;
  std::uint64_t record = 0;  // Its number, once the owner has been asked.
  list_node* job = nullptr;
  remote_region target;
  std::uint64_t operand;
  std::uint64_t expected;
};

}  // namespace cofab::detail
