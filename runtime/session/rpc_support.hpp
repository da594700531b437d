// What RPC and the Python package need of a session beyond its API. A loan is named by its call's number.
#pragma once

#include <cofab/session.hpp>

#include "memory/messages.hpp"
#include "session/message_gate.hpp"

namespace cofab::detail {

/// A read or write of lent memory.
struct loan_transfer : batch_transfer {
  loan_transfer(handle target, direction which, std::vector<transfer> batch, std::uint64_t of) noexcept
      : batch_transfer(std::move(target), 0, which, std::move(batch), std::nullopt) {
    loan = of;
  }
};

/// From its return, the peer reaches nothing through that loan. It returns false, and does nothing, if too many are
/// recalled already.
[[nodiscard]] bool recall_loan(const handle& session, std::uint64_t loan) noexcept;
/// The peer has no more reads or writes of the loan, which may never have been recalled.
void forget_loan(const handle& session, std::uint64_t loan) noexcept;

/// Where the session's one router is noted. From the first call, the even lanes count as RPC's.
[[nodiscard]] counted*& rpc_router_of(const handle& session) noexcept;

/// Puts a gate before the lane for large calls, or takes it away. Call it again when the gate may have opened.
void gate_large_calls(const handle& session, const message_gate* gate) noexcept;
/// Whether a large call has passed the gate, and has yet to be read.
[[nodiscard]] bool is_fetching_call(const handle& session) noexcept;

/// At most this many messages, calls aside, were sent and are not known to have arrived; 0 once the session has ended.
[[nodiscard]] std::uint64_t unconfirmed_messages(const handle& session) noexcept;

[[nodiscard]] std::size_t message_limit(const handle& session) noexcept;
/// The largest message that `max_received_bytes` has room for, once those on their way have been taken.
[[nodiscard]] std::size_t receive_room(const handle& session) noexcept;
/// As `session::try_receive`, which refuses RPC's lanes. Null if there is none.
[[nodiscard]] message_ptr take_message(const handle& session, unsigned lane) noexcept;
/// As `session::try_send`, for bytes that are known to be the host's, on the loop's thread.
[[nodiscard]] bool try_send(const handle& session, unsigned lane, std::span<const std::byte> bytes) noexcept;

/// Whether `try_receive` would give a message, rather than start to fetch one.
[[nodiscard]] bool has_whole_message(const handle& session, unsigned lane) noexcept;
/// The message that `try_receive` would give, linked to those behind it. They last until the session is next used.
[[nodiscard]] const message_block* unread_messages(const handle& session, unsigned lane) noexcept;
/// Of the lane's next message, whole or not; 0 if there is none.
[[nodiscard]] std::size_t next_message_size(const handle& session, unsigned lane) noexcept;

}  // namespace cofab::detail
