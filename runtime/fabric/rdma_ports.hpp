// RDMA devices as the kernel has them now, whatever libfabric found when it started.
#pragma once

#include <set>
#include <string>

#include "link/address.hpp"

namespace cofab::detail::fabric {

/// The InfiniBand, RoCE and iWARP devices that have an active port.
std::set<std::string> active_rdma_devices();

/// The device that a local address is on; empty if there is none.
std::string rdma_device_of(const socket_address& local);

/// Every address that is on an active device, with that device's name.
std::set<std::string> rdma_addresses();

}  // namespace cofab::detail::fabric
