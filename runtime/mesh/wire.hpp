// The messages on a mesh's lane. docs/wire-format.md gives their layout.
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
