#include "protocol/descriptor.hpp"

#include <fmt/format.h>
#include <sodium.h>

#include <array>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {
namespace {

constexpr std::uint32_t descriptor_magic = 0x72726663;  // "cfrr"
constexpr std::uint8_t version = 1;
constexpr std::size_t descriptor_fixed_size = 48;
constexpr std::size_t key_size = 20;
constexpr std::size_t checksum_size = 8;

constexpr unsigned readable_bit = 1;
constexpr unsigned writable_bit = 2;
constexpr unsigned native_atomics_bit = 4;
constexpr unsigned on_gpu_bit = 8;

// Catches damage, not forgery: the owner checks every access itself.
std::uint64_t checksum(std::span<const std::byte> bytes) noexcept {
  constexpr std::array<unsigned char, crypto_shorthash_siphash24_KEYBYTES> zero_key{};
  std::array<unsigned char, checksum_size> sum{};
  crypto_shorthash_siphash24(sum.data(), reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
                             zero_key.data());
  return std::bit_cast<std::uint64_t>(sum);
}

}  // namespace

std::uint64_t claim_word(std::uint64_t region) noexcept {
  std::array<std::uint64_t, 2> hash{};
  crypto_generichash_blake2b(reinterpret_cast<unsigned char*>(hash.data()), sizeof hash,
                             reinterpret_cast<const unsigned char*>(&region), sizeof region, nullptr, 0);
  return hash[0] | 1U;
}

std::vector<std::byte> encode_descriptor(const descriptor& whole, std::uint64_t offset, std::uint64_t size) {
  std::vector<std::byte> bytes(descriptor_fixed_size + (whole.keys.size() * key_size) + checksum_size);
  const auto flags =
      static_cast<std::uint8_t>((whole.readable ? readable_bit : 0) | (whole.writable ? writable_bit : 0) |
                                (whole.native_atomics ? native_atomics_bit : 0) | (whole.on_gpu ? on_gpu_bit : 0));
  writer out(bytes.data());
  out.put(descriptor_magic, version, flags, whole.misalignment, static_cast<std::uint8_t>(whole.keys.size()));
  out.put(whole.incarnation, whole.region, whole.size, offset, size);
  for (const nic_key& entry : whole.keys) out.put(entry.nic, entry.key, entry.base);
  out.put(checksum(std::span(bytes).first(bytes.size() - checksum_size)));
  return bytes;
}

descriptor_slice decode_descriptor(std::span<const std::byte> bytes) {
  reader in(bytes);
  descriptor_slice slice;
  descriptor& whole = slice.whole;
  std::uint32_t found_magic = 0;
  std::uint8_t found_version = 0;
  std::uint8_t flags = 0;
  std::uint8_t key_count = 0;
  in.get(found_magic, found_version);
  if (found_magic != descriptor_magic) throw violation("it does not begin as one does");
  if (found_version != version) {
    throw violation(fmt::format("it claims format version {}, and this cofab reads up to {}", found_version, version));
  }
  in.get(flags, whole.misalignment, key_count, whole.incarnation, whole.region, whole.size, slice.offset, slice.size);
  whole.keys.resize(key_count);
  for (nic_key& entry : whole.keys) in.get(entry.nic, entry.key, entry.base);
  std::uint64_t sum = 0;
  in.get(sum);
  if (!in.rest().empty()) throw violation(fmt::format("{} bytes follow its end", in.rest().size()));
  if (sum != checksum(bytes.first(bytes.size() - checksum_size))) throw violation("its checksum is wrong");
  if (flags > 15 || whole.misalignment > 7) throw violation("it has flags that do not exist");
  if (slice.offset > whole.size || slice.size > whole.size - slice.offset) throw violation("it exceeds its own region");
  whole.readable = (flags & readable_bit) != 0;
  whole.writable = (flags & writable_bit) != 0;
  whole.native_atomics = (flags & native_atomics_bit) != 0;
  whole.on_gpu = (flags & on_gpu_bit) != 0;
  return slice;
}

}  // namespace cofab::detail::protocol
