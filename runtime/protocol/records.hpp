// Frames and the records in them. docs/wire-format.md is the reference.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

constexpr std::size_t record_header_size = 4;  // Type, lane, length.
constexpr unsigned lane_count = 4;

/// Messages of one lane that may be announced and not yet finished, and atomics and reads that may await their answers.
constexpr std::size_t max_unfinished = 64;
constexpr std::size_t max_atomics = 64;
constexpr std::size_t max_reads = 1024;

/// The first record each way.
struct hello {
  static constexpr std::uint8_t type = 1;
  std::uint64_t incarnation, max_message_size;
  std::uint32_t nic, frame_size, receives, window, side_window, timeout_ms;
  std::span<const std::byte> payload{};  // Its tail, which version 1 neither sends nor reads.
  auto fields() {
    return std::tie(incarnation, max_message_size, nic, frame_size, receives, window, side_window, timeout_ms);
  }
};

/// Throws a violation unless its figures are ones that a session can work with.
void check(const hello& greeting);

/// Bits of a hello's feature word. One that a side does not know means nothing to it.
namespace feature {
constexpr std::uint64_t framed_access = 1;  // It takes reads and writes as records.
constexpr std::uint64_t ring = 2;           // The dialler's: it awaits a ring. The acceptor's: it has passed one.
constexpr std::uint64_t ring_only = 4;      // It has no session but on a ring.
constexpr std::uint64_t ring_busy = 8;      // The acceptor's: it lacked the resources for one.
}  // namespace feature

/// Where a dialler awaits a ring, and what its sender must know.
struct ring_invitation {
  std::array<std::uint64_t, 2> name{};
  std::array<std::uint64_t, 2> secret{};
};

struct hello_tail {
  using bytes = std::array<std::byte, 40>;

  std::uint64_t features = 0;
  ring_invitation invitation{};

  [[nodiscard]] bool has(std::uint64_t bit) const noexcept { return (features & bit) != 0; }
  [[nodiscard]] bytes encode() const noexcept;
  /// What is missing reads as zeros, and what is extra is ignored.
  static hello_tail decode(std::span<const std::byte> tail);
};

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
  auto fields() { return std::tie(id, size); }
};

struct grant {
  static constexpr std::uint8_t type = 5;
  std::uint64_t id, key, address;
  std::uint8_t writable;  // Zero: send pieces.
  auto fields() { return std::tie(id, key, address, writable); }
};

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
using withdraw = numbered<8>;  // The sender takes an unfinished message back.
using decline = numbered<9>;   // The receiver is closing and will not grant this offer.
using window = numbered<10>;   // This many bytes of the lane's window are free again.
using fence = numbered<11>;    // Answer once everything before this has been handled.
using fenced = numbered<12>;   // Answers every fence up to this one.
using closing = numbered<13>;  // The sender has reached this stage of the close.

struct atomic_request {
  static constexpr std::uint8_t type = 14;
  std::uint64_t region, offset, operand, expected;
  std::uint8_t kind;  // 0 fetch-add, 1 compare-swap.
  auto fields() { return std::tie(region, offset, operand, expected, kind); }
};

struct atomic_result {
  static constexpr std::uint8_t type = 15;
  std::uint64_t before;
  std::uint8_t applied;
  auto fields() { return std::tie(before, applied); }
};

/// Ends the offer of a ring: 1 moves the session to it, and 0 leaves the session where it is.
using move = numbered<16>;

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

/// Calls `visit(record, lane)` for each record, which must be of one of these types. Put the common ones first.
template <class... Record>
void parse_as(reader in, auto&& visit) {
  while (!in.rest().empty()) {
    std::uint8_t type = 0;
    std::uint8_t lane = 0;
    std::uint16_t length = 0;
    in.get(type, lane, length);
    const reader body(in.take(length));
    if (lane >= lane_count) refuse("a record names a lane that does not exist");
    const bool known = ((type == Record::type && (visit(decode<Record>(body), lane), true)) || ...);
    if (!known) refuse("a record has an unknown type");
  }
}

/// Calls `visit(record, lane)` for each record of a frame.
template <class Visitor>
void parse_records(reader in, Visitor&& visit) {
  parse_as<whole, write_bytes, read_bytes, read_reply, written, piece, window, announce, offer, grant, landed, withdraw,
           decline, fence, fenced, closing, atomic_request, atomic_result, hello, move>(in, visit);
}

}  // namespace cofab::detail::protocol
