// The records in a frame. Each is its type (1 byte), its lane (1), the length of its body (2) and the body, which is
// its `fields` in order and then any `payload`. Integers are little-endian, with no padding.
//
// A message takes its place in its lane's order with its `whole`, `announce` or `offer`, and ids count from 0 on each
// lane. A sender that shows no progress on its granted messages for twice `peer_timeout` loses the session.
//
// A rail's frames hold only `fence`, `fenced`, `region_revoked` and `padding`, and the dialler sends a fence first. A
// rail that must prove its path has medium receives. Each end sends 10,000 bytes of padding there before its first
// record, and the dialler announces the rail only when its fence has been answered.
//
// After a move to numbered frames, each side counts its frames that have records, from 0. On a new frame link the
// dialler speaks first. Each side's first frame there is only a number (8): that of its oldest frame whose credit never
// came back. It sends the frames from there on again, and the peer drops those that it has had.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "protocol/attachment.hpp"
#include "protocol/bytes.hpp"
#include "protocol/portions.hpp"

namespace cofab::detail::protocol {

constexpr std::size_t record_header_size = 4;  // Type, lane, length.
constexpr unsigned lane_count = 5;
/// RPC orders its large replies with lane 0 by when it fetches them, so this lane makes no early grants.
constexpr std::uint8_t reply_lane = 2;
/// The last lane is not the program's. It carries only offers of large calls, so its window is small and fixed.
constexpr std::uint8_t call_lane = 4;
constexpr std::uint32_t call_lane_window = 1024;

/// Messages of one lane that may be announced and not yet finished, and requests of each kind that may await answers.
constexpr std::size_t max_unfinished = 64;
constexpr std::size_t max_atomics = 64;
constexpr std::size_t max_reads = 1024;
constexpr std::size_t max_writes = 8192;
constexpr std::size_t max_recalled = std::size_t{1} << 18U;

/// The first record each way, the dialler's first.
struct hello {
  static constexpr std::uint8_t type = 1;
  std::uint64_t incarnation, max_message_size;
  std::uint32_t nic, frame_size, receives, window, side_window, timeout_ms;
  std::span<const std::byte> payload{};  // A `hello_tail`.
  auto fields() {
    return std::tie(incarnation, max_message_size, nic, frame_size, receives, window, side_window, timeout_ms);
  }
};

/// Throws a violation unless its figures are ones that a session can work with.
void check(const hello& greeting);

/// Bits of a hello's feature word. One that a side does not know means nothing to it.
namespace feature {
constexpr std::uint64_t ring = 1;       // The dialler's: it awaits a ring. The acceptor's: it has passed one.
constexpr std::uint64_t ring_only = 2;  // It has no session but on a ring.
constexpr std::uint64_t ring_busy = 4;  // The acceptor's: it lacked the resources for one.
}  // namespace feature

/// Where a dialler awaits a ring, and what its sender must know.
struct ring_invitation {
  std::array<std::uint64_t, 2> name{};
  std::array<std::uint64_t, 2> secret{};
};

/// An IPv6 address, or an IPv4 one in its mapped form.
using host_bytes = std::array<std::byte, 16>;

/// Its fields travel in this order, with a count (1 byte) before the hosts.
struct hello_tail {
  std::uint64_t features = 0;
  ring_invitation invitation{};
  std::uint8_t max_rails = 0;
  // The rest are the acceptor's, if the session takes rails.
  session_token token{};
  std::uint16_t port = 0;
  std::vector<host_bytes> hosts{};

  [[nodiscard]] bool has(std::uint64_t bit) const noexcept { return (features & bit) != 0; }
  [[nodiscard]] std::vector<std::byte> encode() const;
  /// Ignores what follows it, where a feature may add fields. Throws a violation.
  static hello_tail decode(std::span<const std::byte> tail);
};

/// A message.
struct whole {
  static constexpr std::uint8_t type = 2;
  std::span<const std::byte> payload;
  static auto fields() { return std::tie(); }
};

/// A message that follows in pieces, without waiting to be asked for.
struct announce {
  static constexpr std::uint8_t type = 3;
  std::uint64_t id, size;
  auto fields() { return std::tie(id, size); }
};

/// A message that follows only when it is granted.
struct offer {
  static constexpr std::uint8_t type = 4;
  std::uint64_t id, size;
  std::uint64_t tag = 0;  // Tells the receiver what it would fetch. On the call lane, it is the call's number.
  auto fields() { return std::tie(id, size, tag); }
};

/// Write the offered message there, though the sender may always send pieces instead. A second grant, which is not
/// writable, takes the place back.
struct grant {
  static constexpr std::uint8_t type = 5;
  std::uint64_t id, key, address;
  std::uint8_t writable;  // Zero: send pieces. Two: write, and say as parts land.
  auto fields() { return std::tie(id, key, address, writable); }
};

/// A grant from a waiting receiver for the lane's next id, ahead of its offer. It holds if that id is an offer that
/// fits, and otherwise both ends forget it.
struct early_grant {
  static constexpr std::uint8_t type = 35;
  std::uint64_t id, key, address, size;
  auto fields() { return std::tie(id, key, address, size); }

  /// A much smaller message would keep too much memory for as long as the program holds it.
  [[nodiscard]] bool fits(std::uint64_t offered) const noexcept { return offered <= size && offered >= size / 2; }
};

/// Comes before either grant, for each NIC other than the hello's that a rail may lead to.
struct grant_key {
  static constexpr std::uint8_t type = 30;
  std::uint64_t id, key, address;
  std::uint32_t nic;
  auto fields() { return std::tie(id, key, address, nic); }
};

/// The first `size` bytes of a granted message have been written.
struct part_landed {
  static constexpr std::uint8_t type = 40;
  std::uint64_t id, size;
  auto fields() { return std::tie(id, size); }
};

/// The next part of a message. An empty one says that granted messages are still on their way.
struct piece {
  static constexpr std::uint8_t type = 6;
  std::uint64_t id;
  std::span<const std::byte> payload;
  auto fields() { return std::tie(id); }
};

template <std::uint8_t Type>
struct numbered {
  static constexpr std::uint8_t type = Type;
  std::uint64_t number;
  auto fields() { return std::tie(number); }
};

using landed = numbered<7>;    // A granted message has been written.
using withdraw = numbered<8>;  // The sender takes an unfinished message back, or uses up the early grant for this id.
using decline = numbered<9>;   // The receiver is closing and will not grant this offer.
using window = numbered<10>;   // This many bytes of the lane's window are free again.
using fence = numbered<11>;    // Answer once everything before this has been handled.
using fenced = numbered<12>;   // Answers every fence up to this one.
using closing = numbered<13>;  // The sender has reached this stage of the close.

template <std::uint8_t Type>
struct bare {
  static constexpr std::uint8_t type = Type;

  static auto fields() { return std::tie(); }
};

using stalled = bare<32>;    // The lane's sends have been waiting for its receiver to read.
using cut_short = bare<33>;  // The sender's program has ended with sends on this lane unfinished: `peer_lost`.

struct atomic_request {
  static constexpr std::uint8_t type = 14;
  std::uint64_t region, offset, operand, expected;
  std::uint8_t kind;  // 0 fetch-add, 1 compare-swap.
  auto fields() { return std::tie(region, offset, operand, expected, kind); }
};

/// Answers the oldest unanswered atomic.
struct atomic_result {
  static constexpr std::uint8_t type = 15;
  std::uint64_t before;
  std::uint8_t applied;
  auto fields() { return std::tie(before, applied); }
};

/// The dialler's answer to an offer of a ring or of addresses.
using move = numbered<16>;
namespace destination {
constexpr std::uint64_t stay = 0;
constexpr std::uint64_t ring = 1;
constexpr std::uint64_t numbered_frames = 2;  // The session stays, and has several paths.
}  // namespace destination

struct write_bytes {
  static constexpr std::uint8_t type = 17;
  std::uint64_t region, offset;
  std::span<const std::byte> payload;
  auto fields() { return std::tie(region, offset); }
};

using written = numbered<18>;  // This many `write_bytes` have landed so far.

struct read_bytes {
  static constexpr std::uint8_t type = 19;
  std::uint64_t region, offset, size;
  auto fields() { return std::tie(region, offset, size); }
};

/// The next bytes of the oldest `read_bytes`.
struct read_reply {
  static constexpr std::uint8_t type = 20;
  std::span<const std::byte> payload;
  static auto fields() { return std::tie(); }
};

using write_refused = numbered<21>;  // That `write_bytes`, counted from 1, was not stored. It confirms earlier ones.
using read_refused = numbered<22>;   // The rest of that `read_bytes`, the oldest, does not come.
using borrow = numbered<23>;         // The reads and writes that follow are of this call's loan; 0 for none.

/// The lender has taken a loan's memory back; or, later, has seen its call released.
struct recall {
  static constexpr std::uint8_t type = 24;
  std::uint64_t loan;
  std::uint8_t in_force;
  auto fields() { return std::tie(loan, in_force); }
};

/// The peer may post on this rail, with the keys of this NIC, and claims regions in this seat. Where writes need
/// flushing, it does that by reading the word that `key` and `address` name.
struct rail_open {
  static constexpr std::uint8_t type = 25;
  std::uint64_t epoch;
  std::uint32_t nic;
  std::uint8_t seat;
  std::uint64_t key = 0, address = 0;

  auto fields() { return std::tie(epoch, nic, seat, key, address); }
};

/// The sender's end of that rail is closed: close yours, and say so.
struct rail_closed {
  static constexpr std::uint8_t type = 26;
  std::uint64_t epoch;
  std::uint8_t failed;  // Otherwise it was closed on purpose.
  auto fields() { return std::tie(epoch, failed); }
};

using rail_fenced = numbered<27>;   // The answer.
using rails_wanted = numbered<28>;  // Whether the acceptor has work for rails.
using rail_port = numbered<29>;     // The acceptor takes attachments on this port from now on.

using region_revoked = numbered<31>;  // On a rail: post nothing more to it, and answer fences after what was posted.

/// On a rail: it means nothing, and fills packets.
struct padding {
  static constexpr std::uint8_t type = 34;
  std::span<const std::byte> payload;
  static auto fields() { return std::tie(); }
};

template <class Record>
concept with_payload = requires(Record record) { record.payload; };

template <class Record>
std::size_t encoded_size(Record record) noexcept {
  std::size_t size =
      std::apply([](auto&... field) { return (record_header_size + ... + sizeof field); }, record.fields());
  if constexpr (with_payload<Record>) size += record.payload.size();
  return size;
}

/// Writes all but the payload, and returns where that goes.
template <class Record>
std::byte* encode_fields(Record record, std::uint8_t lane, std::byte* into) noexcept {
  writer out(into);
  out.put(Record::type, lane, static_cast<std::uint16_t>(encoded_size(record) - record_header_size));
  std::apply([&out](auto&... field) { out.put(field...); }, record.fields());
  return out.position();
}

/// Writes `encoded_size(record)` bytes.
template <class Record>
void encode(const Record& record, std::uint8_t lane, std::byte* into) noexcept {
  writer out(encode_fields(record, lane, into));
  if constexpr (with_payload<Record>) out.put_bytes(record.payload);
}

template <class Record>
Record decode(reader body) {
  Record record{};
  std::apply([&body](auto&... field) { body.get(field...); }, record.fields());
  if constexpr (with_payload<Record>) {
    record.payload = body.rest();
  } else if (!body.rest().empty()) {
    refuse("a record is longer than its type allows");
  }
  return record;
}

/// With its header, which must be there.
inline std::size_t first_record_size(std::span<const std::byte> records) {
  std::uint16_t length = 0;
  reader(records.subspan(2)).get(length);
  return record_header_size + length;
}

/// The size of as many whole records as there are in the first `most` bytes.
inline std::size_t whole_records(std::span<const std::byte> records, std::size_t most) {
  records = records.first(std::min(most, records.size()));
  std::size_t size = 0;
  while (records.size() - size >= record_header_size) {
    const std::size_t next = first_record_size(records.subspan(size));
    if (next > records.size() - size) break;
    size += next;
  }
  return size;
}

/// Calls `visit(record, lane)` if the body is of one of these types, and returns whether it is.
template <class... Record>
[[gnu::always_inline]] inline bool visit_as(std::uint8_t type, std::uint8_t lane, reader body, auto& visit) {
  return ((type == Record::type && (visit(decode<Record>(body), lane), true)) || ...);
}

/// Calls `take(type, lane, body)` for each record. It returns whether it knows the type.
[[gnu::always_inline]] inline void split_records(reader in, auto take) {
  while (!in.rest().empty()) {
    std::uint8_t type = 0;
    std::uint8_t lane = 0;
    std::uint16_t length = 0;
    in.get(type, lane, length);
    const reader body(in.take(length));
    if (lane >= lane_count) refuse("a record names a lane that does not exist");
    if (!take(type, lane, body)) refuse("a record has an unknown type");
  }
}

/// Calls `visit(record, lane)` for each record, which must be of one of these types.
template <class... Record>
void parse_as(reader in, auto&& visit) {
  split_records(in, [&](auto... found) { return visit_as<Record...>(found..., visit); });
}

// Out of line, so that the common records do not pay for the registers and the stack that these need.
[[gnu::noinline]] bool visit_rarer(std::uint8_t type, std::uint8_t lane, reader body, auto& visit) {
  return visit_as<read_bytes, read_reply, written, piece, window, announce, offer, grant, landed, withdraw, decline,
                  closing, atomic_request, atomic_result, hello, move, write_refused, read_refused, borrow, recall,
                  rail_open, rail_closed, rail_fenced, rails_wanted, rail_port, grant_key, stalled, cut_short,
                  early_grant, part_landed, portion_ask, portion_lent, portion_end, portion_answer>(type, lane, body,
                                                                                                    visit);
}

/// Calls `visit(record, lane)` for each record of a frame.
[[gnu::always_inline]] inline void parse_records(reader in, auto&& visit) {
  split_records(
      in, [&](auto... found) { return visit_as<whole, write_bytes>(found..., visit) || visit_rarer(found..., visit); });
}

}  // namespace cofab::detail::protocol
