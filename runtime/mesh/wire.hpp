// The messages on a mesh's lane. docs/wire-format.md gives their layout.
#pragma once

#include <array>
#include <string>
#include <variant>
#include <vector>

#include "protocol/bytes.hpp"

namespace cofab::detail::mesh_wire {

constexpr unsigned lane = 3;
constexpr std::size_t max_members = 16'384;
constexpr std::size_t max_value_size = 8192;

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
  bool gathers = false;
  bytes value;
  std::uint64_t view = 0;  // The exclusive or of every member's incarnation, as the sender knew them.
};

/// The sender contributes nothing more to earlier epochs.
struct new_epoch {
  std::uint64_t epoch = 0;
};

struct goodbye {
  bool settled = false;  // It left no collective unfinished.
};

using any = std::variant<hello, keep, contribution, new_epoch, goodbye>;

bytes encode(const any& message);
/// Throws protocol::violation.
any decode(std::span<const std::byte> message);

list_digest digest_of(const std::vector<std::string>& addresses);

/// Why the sender of `theirs` is not a fellow member of the sender of `ours`; empty if it is.
std::string objection(const hello& ours, const hello& theirs);

}  // namespace cofab::detail::mesh_wire
