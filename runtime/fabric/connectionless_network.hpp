#pragma once

#include "fabric/discovery.hpp"
#include "link/transport.hpp"

namespace cofab::detail::fabric {

/// Links over FI_EP_RDM. Throws cofab::error, in particular if scalable endpoints were asked for and cannot be had.
std::shared_ptr<network> open_connectionless(const settings& config, std::vector<candidate> found, std::size_t members);

}  // namespace cofab::detail::fabric
