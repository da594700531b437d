// The messages on a mesh's lane. The first byte is the kind. Any that is malformed or out of turn ends the session.
//
//   1 hello         "mesh", size (4), the sender's and the receiver's ranks (4, 4), incarnation (8), digest (16)
//   2 keep
//   3 contribution  epoch (8), view (8), the kind of round (1), the value
//   4 new epoch     epoch (8), the cause as a text
//   5 goodbye       settled (1)
//   6 place         epoch (8), a descriptor
//   7 landed        epoch (8), offset (8), size (8)
//
// The digest is the BLAKE2b of the addresses, each followed by a line feed. A text is its length (2) and printable
// ASCII. The rounds are 0 a barrier, 1 an all-gather, 2 a broadcast's terms and 3 its end. The fields of
// `broadcast_terms` travel in order.
//
// The dialler sends a hello, and the acceptor answers with its own. If the pair has no session yet, its lower rank
// sends keep, and otherwise closes this one. A live rank is replaced only if another incarnation answers at its listed
// address.
//
// A broadcast ends with its terms if a member refuses, if they differ, or if the root enclosed the bytes and nobody has
// GPU memory. Otherwise each member sends its parent places for the bytes in order. The parent writes into them, and
// sends landed after each piece. A member contributes to the end once it and its children have every byte, and it has
// revoked its places. A place or landed of another epoch is ignored. A member that fails announces the first cause that
// it knew of, so one that hears only at second hand still names the one at fault.
#pragma once

#include <array>
#include <string>
#include <variant>
#include <vector>

#include <cofab/detail/mesh_operations.hpp>

#include "protocol/bytes.hpp"

namespace cofab::detail::mesh_wire {

constexpr unsigned lane = 3;
constexpr std::size_t max_members = 16'384;
constexpr std::size_t max_value_size = 8192;
constexpr std::size_t max_text_size = 1024;
/// The most bytes of a broadcast that travel in its root's terms.
constexpr std::size_t max_enclosed_size = 8000;
/// The most places that a member may have offered and not yet had filled.
constexpr std::size_t max_open_places = 1024;

using bytes = std::vector<std::byte>;
using list_digest = std::array<std::byte, 16>;

struct hello {
  std::uint32_t size = 0;
  std::uint32_t from = 0;
  std::uint32_t to = 0;
  std::uint64_t incarnation = 0;
  list_digest list{};
};

/// From the lower rank: this session is the pair's.
struct keep {};

struct contribution {
  std::uint64_t epoch = 0;
  round_kind kind = round_kind::barrier;
  bytes value;
  std::uint64_t view = 0;  // The exclusive or of every member's incarnation, as the sender knew them.
};

/// The sender contributes nothing more to earlier epochs.
struct new_epoch {
  std::uint64_t epoch = 0;
  std::string cause{};
};

struct goodbye {
  bool settled = false;  // It left no collective unfinished.
};

/// To the member that passes a broadcast on to the sender: where the next bytes go.
struct place {
  std::uint64_t epoch = 0;
  remote_region memory;
};

/// These bytes of the broadcast are in their places.
struct landed {
  std::uint64_t epoch = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

using any = std::variant<hello, keep, contribution, new_epoch, goodbye, place, landed>;

/// The value of a contribution to the first round of a broadcast.
struct broadcast_terms {
  std::uint32_t root = 0;
  std::uint64_t size = 0;
  bool on_gpu = false;
  std::uint8_t refusal = 0;  // An `errc`, if the sender cannot take part.
  std::string reason{};      // For that.
  bytes enclosed{};
};

bytes encode(const any& message);
/// Throws protocol::violation.
any decode(std::span<const std::byte> message);

bytes encode_terms(const broadcast_terms& terms);
/// Throws protocol::violation.
broadcast_terms decode_terms(std::span<const std::byte> value);

list_digest digest_of(const std::vector<std::string>& addresses);

/// Why the sender of `theirs` is not a fellow member of the sender of `ours`; empty if it is.
std::string objection(const hello& ours, const hello& theirs);

}  // namespace cofab::detail::mesh_wire
