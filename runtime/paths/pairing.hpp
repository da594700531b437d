// Which of two hosts' addresses may carry a rail between them. No I/O.
#pragma once

#include "link/transport.hpp"

namespace cofab::detail {

/// A pair of addresses, with what is known of it.
struct path {
  socket_address local;  // Not valid if none pairs with `remote`.
  socket_address remote;
  bool routed = false;   // It is the session's first, and is dialled as that was.
  bool refused = false;  // For `reason`.
  bool has_carrier = true;
  std::string reason{};

  unsigned rails = 0;  // Attempts at one included.
  unsigned recent_failures = 0;
  time_point not_before{};  // For the next rail.
  bool has_worked = false;
  bool needs_proof = false;       // It has failed since it last showed that it carries full packets.
  unsigned tries_for_frames = 0;  // Since the frame link last answered.
  bool refused_frames = false;    // At the last of those.
  bool had_turn = false;          // At being the frame link's path, in this round of them all.
  std::uint64_t bytes = 0;
  std::uint64_t failures = 0;
};

/// `first`, and then one address of its family from each other interface. Empty if `first` is not among `all`.
std::vector<nic_address> one_for_each_interface(std::span<const nic_address> all, const socket_address& first);

/// The paths beside `first`, best first, and a refused one for each of `theirs` that pairs with none of `ours`. With
/// `named`, the user has chosen our NICs, and they may dial beyond their subnets.
std::vector<path> pair_up(const path& first, std::span<const nic_address> ours, std::span<const socket_address> theirs,
                          bool named);

}  // namespace cofab::detail
