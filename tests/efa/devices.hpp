#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>

namespace efa_stand_in {

constexpr std::uint32_t most_sends = 4096;
constexpr std::uint32_t most_receives = 16'384;  // Ranges, so half as many requests.
constexpr std::uint16_t most_ranges = 2;
constexpr std::uint16_t largest_inline = 32;

unsigned device_of(const ibv_context& context) noexcept;
ibv_gid gid_of(unsigned device) noexcept;
std::optional<unsigned> device_at(const ibv_gid& gid) noexcept;

/// Whether the devices read and write by themselves, which EFA_STAND_IN_RDMA=0 turns off.
bool has_rdma() noexcept;

}  // namespace efa_stand_in
