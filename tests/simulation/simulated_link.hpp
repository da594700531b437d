// A link that moves real bytes, in fragments and late, and behaves as badly as real providers do.
// Its peer's port is a number that both ends of a connection share.
#pragma once

#include "simulation/machine.hpp"

namespace simulation {

std::unique_ptr<cofab::detail::link> dial_link(std::shared_ptr<machine> from, std::size_t node, std::uint16_t port);
std::unique_ptr<cofab::detail::link> accept_link(std::unique_ptr<cofab::detail::connection_request> incoming);

}  // namespace simulation
