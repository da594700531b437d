// Links that move real bytes, late, and behave as badly as real providers do.
#pragma once

#include "link/packet/packet_path.hpp"
#include "simulation/connection.hpp"

namespace simulation {

/// A connected provider: in order, and in fragments.
std::unique_ptr<detail::queue_pair> pair_over(std::unique_ptr<connection> made);

/// A connectionless one that, like EFA, delivers packets in any order.
std::shared_ptr<detail::packet_path> path_over(std::unique_ptr<connection> made);

}  // namespace simulation
