// Frames and the records in them. docs/wire-format.md is the reference.
#pragma once

#include <algorithm>
#include <tuple>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

constexpr std::size_t frame_header_size = 4;   // The credits returned.
constexpr std::size_t record_header_size = 4;  // Type, lane, length.
constexpr unsigned lane_count = 4;

/// Messages of one lane that may be announced and not yet finished, and atomics that may await their results.
constexpr std::size_t max_unfinished = 64;
constexpr std::size_t max_atomics = 64;

/// The first record each way.
struct hello {
  static constexpr std::uint8_t type = 1;
  std::uint64_t incarnation, max_message_size;
  std::uint32_t nic, frame_size, receives, window, side_window, timeout_ms;
  auto fields() {
    return std::tie(incarnation, max_message_size, nic, frame_size, receives, window, side_window, timeout_ms);
  }
};

/// Throws a violation unless its figures are ones that a session can work with.
void check(const hello& greeting);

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
  } else if (!body.rest().empty() && !std::same_as<Record, hello>) {  // A later version may lengthen its hello.
    throw violation("a record is longer than its type allows");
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
    if (lane >= lane_count) throw violation("a record names a lane that does not exist");
    const bool known = ((type == Record::type && (visit(decode<Record>(body), lane), true)) || ...);
    if (!known) throw violation("a record has an unknown type");
  }
}

/// Calls `visit(record, lane)` for each record after a frame's header.
template <class Visitor>
void parse_records(reader in, Visitor&& visit) {
  parse_as<whole, piece, window, announce, offer, grant, landed, withdraw, decline, fence, fenced, closing,
           atomic_request, atomic_result, hello>(in, visit);
}

}  // namespace cofab::detail::protocol
