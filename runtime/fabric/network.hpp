// The way into runtime/fabric. It includes nothing of libfabric.
#pragma once

#include "link/transport.hpp"
#include "support/settings.hpp"

namespace cofab::detail::fabric {

/// Opens the domains that `config` selects, for that many runtimes. Throws cofab::error.
std::shared_ptr<network> open_network(const settings& config, std::size_t members);

}  // namespace cofab::detail::fabric
