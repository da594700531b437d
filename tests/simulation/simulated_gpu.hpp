// A GPU whose streams and copies finish late. Its addresses are those of ordinary memory with a bit set, so the CPU
// faults on them and a workload can still look at the bytes.
#pragma once

#include <cofab/runtime.hpp>

#include "simulation/world.hpp"

namespace simulation {

[[nodiscard]] bool is_gpu_address(const std::byte* address);
/// Where the bytes of either kind of address are.
[[nodiscard]] std::byte* behind(const std::byte* address);
[[nodiscard]] inline std::span<std::byte> behind(std::span<const std::byte> bytes) {
  return {behind(bytes.data()), bytes.size()};
}

/// As `register_memory`, and on the GPU if asked.
cofab::region register_in(const cofab::runtime& with, bool on_gpu, std::span<std::byte> memory,
                          cofab::access rights = cofab::access::local, std::shared_ptr<void> owner = {});
/// Queues work on the default stream.
void launch(std::function<void()> kernel);
/// Of several NICs, the first is further from the GPU than the rest.
std::string pci_path_of_nic(std::size_t nic);

}  // namespace simulation
