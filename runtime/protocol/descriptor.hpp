// What a remote_region knows, and its stored form. docs/wire-format.md is the reference.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace cofab::detail::protocol {

constexpr std::size_t max_keys = UINT8_MAX;

/// Where a NIC recycles keys, a region has a slot through which it is claimed: a word that is set while the region is
/// exposed, and then a byte for each seat. Its key is under the NIC's number with this bit.
constexpr std::uint32_t claim_bit = 1U << 31U;
constexpr std::size_t claim_slot_size = 256;
constexpr std::size_t claim_seats = claim_slot_size - sizeof(std::uint64_t);

/// Peers can read other regions' slots, so the word must not give the id away.
std::uint64_t claim_word(std::uint64_t region) noexcept;

struct nic_key {
  std::uint32_t nic;
  std::uint64_t key;
  std::uint64_t base;  // The address of the registration's first byte, as that NIC counts.
};

struct descriptor {
  std::uint64_t incarnation = 0;  // Of the owner.
  std::uint64_t region = 0;       // Random: names the region to its owner, for atomics.
  std::uint64_t size = 0;         // Of the whole registration.
  bool readable = false;
  bool writable = false;
  bool native_atomics = false;
  std::uint8_t misalignment = 0;  // The first byte's address modulo 8.
  std::vector<nic_key> keys;
  bool on_gpu = false;  // It then has keys only for the NICs that reach it, and is otherwise reached in portions.

  [[nodiscard]] bool has_only_portions() const noexcept { return on_gpu && keys.empty(); }

  [[nodiscard]] const nic_key* key_for(std::uint32_t nic) const noexcept {
    for (const nic_key& entry : keys) {
      if (entry.nic == nic) return &entry;
    }
    return nullptr;
  }
};

struct descriptor_slice {
  descriptor whole;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

std::vector<std::byte> encode_descriptor(const descriptor& whole, std::uint64_t offset, std::uint64_t size);

/// Throws a violation.
descriptor_slice decode_descriptor(std::span<const std::byte> bytes);

}  // namespace cofab::detail::protocol
