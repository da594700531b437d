// RDMA devices as the kernel has them now, whatever libfabric found when it started.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "link/address.hpp"

namespace cofab::detail::fabric {

/// The InfiniBand, RoCE and iWARP devices that have an active port.
std::set<std::string> active_rdma_devices();

/// The device that a local address is on; empty if there is none.
std::string rdma_device_of(const socket_address& local);

/// What a device's atomics exclude: its own, or also the CPU's and other devices'.
enum class atomic_scope : std::uint8_t { none, device, host };
atomic_scope atomic_scope_of(std::string_view device);

/// Every address that is on an active device, with that device's name.
std::set<std::string> rdma_addresses();

}  // namespace cofab::detail::fabric
