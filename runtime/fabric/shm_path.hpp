#pragma once

#include "fabric/nic.hpp"
#include "staging/socket_path.hpp"

namespace cofab::detail::fabric {

/// A path with a shared-memory endpoint to itself, so that a peer can block no queue but its own. Throws cofab::error.
std::shared_ptr<socket_path> make_shm_path(loop& owner, duration spin, std::shared_ptr<nic> on, std::uint32_t index,
                                           const socket_address& peer);

}  // namespace cofab::detail::fabric
