// The records by which a peer reaches GPU memory that no NIC can. The owner lends it a place in host memory for each
// portion, and copies between that and the GPU.
//
// Portions count from 1, and each is ended once, even if it was refused.
//
//   asker                                  owner
//     | ---- ask: the pieces --------------> | for a read, loads them
//     | <--- lend: a descriptor ------------ | or an answer, which refuses
//     | ==== an ordinary read or write ===== |
//     | ---- end --------------------------> | for a write, stores them
//     | <--- answer ------------------------ | only after a store
#pragma once

#include <tuple>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

constexpr std::size_t largest_portion = std::size_t{1} << 20U;
constexpr std::size_t max_portion_pieces = 256;
/// That have been asked for, and not ended or not answered.
constexpr std::size_t max_portions = 64;

struct portion_piece {
  static constexpr std::size_t encoded_size = 20;
  std::uint64_t region, offset;
  std::uint32_t size;
};

struct portion_ask {
  static constexpr std::uint8_t type = 36;
  std::uint64_t id, loan;
  std::uint8_t reads;
  std::span<const std::byte> payload{};  // The pieces, which lie end to end in the place.
  auto fields() { return std::tie(id, loan, reads); }
};

struct portion_lent {
  static constexpr std::uint8_t type = 37;
  std::uint64_t id;
  std::span<const std::byte> payload{};  // The place's descriptor.
  auto fields() { return std::tie(id); }
};

/// The asker has done with the place. A second one gives up on a store, which is over before the next record is read.
struct portion_end {
  static constexpr std::uint8_t type = 38;
  std::uint64_t id;
  std::uint8_t stores;
  auto fields() { return std::tie(id, stores); }
};

enum class portion_outcome : std::uint8_t { stored, denied, gpu_failed, no_memory };

struct portion_answer {
  static constexpr std::uint8_t type = 39;
  std::uint64_t id;
  std::uint8_t outcome;
  auto fields() { return std::tie(id, outcome); }
};

}  // namespace cofab::detail::protocol
