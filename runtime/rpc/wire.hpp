// RPC's messages, as docs/rpc.md describes them. No I/O and no Asio.
#pragma once

#include <cofab/remote_region.hpp>
#include <cofab/rpc/codec.hpp>

#include "protocol/bytes.hpp"

namespace cofab::rpc::detail::wire {

using protocol::violation;

constexpr std::uint8_t version = 1;
constexpr unsigned control_lane = 2;
constexpr std::size_t header_size = 16;
constexpr std::size_t max_name = 255;
constexpr std::size_t max_error_text = 4096;
constexpr std::size_t max_pieces = std::size_t{1} << 20U;

enum class kind : std::uint8_t { call = 1, reply, cancel, released };
enum class status : std::uint8_t {
  ok,
  failed,
  unknown_method,
  invalid_argument,
  draining,
  result_too_large,
  rest_refused
};

struct call {
  std::uint64_t id = 0;
  std::string_view method;
  std::vector<remote_region> pieces;
  std::span<const std::byte> argument;
};

struct reply {
  std::uint64_t id;
  status outcome;
};

/// Throws errc::invalid_argument.
void check_name(std::string_view method);

/// Adds one region's pieces to an encoded loan.
void append_group(std::vector<std::byte>& groups, const remote_region& pool, std::span<const std::size_t> offsets,
                  std::size_t piece_size);

/// The argument follows. The id is left for `set_id`, as calls are numbered in the order they are sent.
output begin_call(std::string_view method, std::size_t group_count, std::span<const std::byte> groups);
void set_id(output& message, std::uint64_t id) noexcept;
/// The result follows.
output begin_reply(std::uint64_t id);
output failure(std::uint64_t id, status outcome, std::string_view text);
/// `cancel` or `released`.
output notice(kind what, std::uint64_t id);

/// These throw a violation. The call's views point into `bytes`; a reply's result or text follows its header.
call parse_call(std::span<const std::byte> bytes);
reply parse_reply(std::span<const std::byte> bytes);
std::uint64_t parse_notice(kind expected, std::span<const std::byte> bytes);

/// What the caller gets for a reply that is not `ok`. The peer's text is quoted and escaped.
error error_of(status outcome, std::string_view text);

}  // namespace cofab::rpc::detail::wire
