// RPC's messages. No I/O and no Asio. Each starts with a `header`, whose fields travel in order, and are 0 where they
// do not apply. Calls are numbered upwards from 1, perhaps with gaps, and each gets exactly one reply or release.
//
//   kind      from    after the header
//   call      client  the name, the loan groups, the argument, the terms
//   reply     server  the result, or the text of an error
//   ask       client  the name, the size of a large call (8), and its timing if it has one
//   item      server  the item
//   the rest  either  nothing: the client sends cancel and more, and the server released and room
//
// A loan group is the descriptor's size (4), the number of pieces (4, not 0), the size of each (8), the descriptor, and
// each piece's offset in it (8 each).
//
// The terms come in the order of their flags, and are read from the end. Metadata is, for each entry, the sizes of its
// key and value (2 each) and both texts, and then the size of all that (4). Each of the types is the start of the
// 16-byte BLAKE2b of a description, with the lowest bit set. A description reads like `{name: bytes, numbers: [i32],
// tag: [u8; 3], owner: u64 or none}`.
//
// A coded failure holds whether it was an rpc::status (1), the length of its category's name (1), the code (4), the
// name and the text. A server that closes sends `rest_refused` with the number after the last call that it had: neither
// that call nor a later one will be taken.
//
// The client withdraws a large call's offer if its ask is answered. `room` refills a call window: 1 for small calls
// that lend or stream, and 0 for all else. `more` refills a stream's. An item may be sent while any of that is left,
// and only when the stream's last item has landed.
//
// Anything else is a violation. The side that sees it logs the cause at level `info`, and aborts that session only.
#pragma once

#include <cofab/detail/rpc_signature.hpp>
#include <cofab/remote_region.hpp>
#include <cofab/rpc/call_options.hpp>

#include "protocol/records.hpp"

namespace cofab::rpc::detail::wire {

using protocol::violation;

constexpr unsigned main_lane = 0;
constexpr unsigned side_lane = protocol::reply_lane;
constexpr unsigned call_lane = protocol::call_lane;
constexpr std::size_t header_size = 16;
constexpr std::size_t max_name = 255;
constexpr std::size_t max_error_text = 4096;
constexpr std::size_t max_pieces = std::size_t{1} << 20U;
constexpr std::size_t max_metadata = 8192;

/// A larger reply or item goes on the side lane. A larger call is offered on the call lane, and an ask takes its place
/// on the main one.
constexpr std::size_t largest_small = std::size_t{128} << 10U;
/// What a client may have waiting at its server, and a handler may have unread at its caller. Calls that lend or stream
/// have a second window, since they may wait for long.
constexpr std::size_t call_window = std::size_t{512} << 10U;
constexpr std::size_t item_window = std::size_t{1} << 20U;
constexpr std::size_t call_cost(std::size_t size) noexcept { return size + 512; }
constexpr std::size_t item_cost(std::size_t size) noexcept { return std::min(size + 256, item_window); }

enum class kind : std::uint8_t { call = 1, reply, cancel, released, ask, item, room, more };
enum class status : std::uint8_t {
  ok,
  failed,
  unknown_method,
  invalid_argument,
  draining,
  result_too_large,
  rest_refused,
  expired,
  coded,
  stopped,
  other_types,
  call_too_large,
};

/// A call's flags. All but the first say that a term follows the argument.
namespace flag {
constexpr std::uint8_t stream = 1;
constexpr std::uint8_t metadata = 2;
constexpr std::uint8_t types = 4;
constexpr std::uint8_t timing = 8;
}  // namespace flag

/// In nanoseconds.
struct timing {
  std::uint64_t sent_at = 0;  // On the caller's clock.
  std::uint64_t waited = 0;   // Before it was sent.
  std::uint64_t left = 0;
};

/// The hashes of a caller's descriptions, each 0 if anything will do.
struct types {
  std::uint32_t argument = 0;
  std::uint32_t result = 0;
  std::uint32_t item = 0;
};

struct header {
  kind what{};
  std::uint8_t flags = 0;   // A call's.
  std::uint16_t word = 0;   // A call's length of name, a reply's status, or a window's number.
  std::uint32_t count = 0;  // A call's number of loan groups, or the bytes that `room` and `more` return.
  std::uint64_t id = 0;
};

/// A call, or the ask that stands for one.
struct call {
  std::uint8_t flags = 0;
  std::uint64_t id = 0;
  std::string_view method;
  std::vector<remote_region> pieces;
  std::span<const std::byte> argument;
  std::span<const std::byte> metadata;
  wire::types types;
  wire::timing timing;
  std::uint64_t asked_size = 0;
};

/// What a reply with status `coded` carries.
struct coded_error {
  bool is_status = false;
  std::int32_t value = 0;
  std::string_view category;
  std::string_view text;
};

/// As `==`, which costs two calls for what is usually a few bytes.
inline bool is_same_name(std::string_view one, std::string_view other) noexcept {
  return one.size() == other.size() && std::memcmp(one.data(), other.data(), one.size()) == 0;
}

/// Throws errc::invalid_argument.
void check_name(std::string_view method);

/// Adds one region's pieces to an encoded loan.
void append_group(std::vector<std::byte>& groups, const remote_region& pool, std::span<const std::size_t> offsets,
                  std::size_t piece_size);

/// The argument follows, and then the terms.
output begin_call(std::string_view method, std::size_t group_count, std::span<const std::byte> groups);
[[nodiscard]] std::string_view method_of(const output& call) noexcept;
/// Adds the terms that are given, and returns their flags. Throws errc::invalid_argument for too much metadata.
std::uint8_t append_terms(output& call, const rpc::metadata* entries, const signature& described, bool timed);
/// These two are left until a message is sent, since a call may wait, and a channel may send it twice.
void address(output& message, std::uint64_t id, std::uint8_t flags = 0) noexcept;
void set_timing(output& call, const timing& now) noexcept;
/// With `timed`, it repeats the timing that the call has been given.
output ask(const output& call, bool timed = false);
[[nodiscard]] std::size_t size_of_ask(const output& call, bool timed) noexcept;

/// The result, or the item, follows.
output begin_reply(std::uint64_t id);
output begin_item();
output failure(std::uint64_t id, status outcome, std::string_view text);
output failure(std::uint64_t id, const coded_error& what);
output room(std::size_t window, std::size_t bytes);
/// A message that is only a header.
output notice(kind what, std::uint64_t id, std::uint32_t count = 0);

/// These throw a violation, and their views point into `bytes`. The first two check all but a call's contents.
void check_header(const header& fields, std::size_t body_size);
[[gnu::always_inline]] inline header parse_header(std::span<const std::byte> bytes) {
  protocol::reader in(bytes);
  header fields;
  std::uint8_t number = 0;
  in.get(number, fields.flags, fields.word, fields.count, fields.id);
  fields.what = kind{number};
  const bool is_call = fields.what == kind::call && fields.flags < 2 * flag::timing;
  const bool is_result = fields.what == kind::reply && fields.flags == 0 && fields.word == 0 && fields.count == 0;
  if (fields.id == 0 || (!is_call && !is_result)) check_header(fields, in.rest().size());
  return fields;
}
call parse_call(const header& fields, std::span<const std::byte> bytes);
coded_error parse_coded(std::span<const std::byte> bytes);
rpc::metadata parse_metadata(std::span<const std::byte> bytes);

}  // namespace cofab::rpc::detail::wire
