// The descriptor decoder refuses what it is given, or gives something that encodes back to the same bytes.
#include <sodium.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include <cofab/error.hpp>
#include <cofab/remote_region.hpp>

namespace {

void check(std::span<const std::byte> bytes) {
  try {
    const auto decoded = cofab::remote_region::decode(bytes);
    if (!std::ranges::equal(decoded.encode(), bytes)) std::abort();
    const auto half = decoded.slice(decoded.size() / 2, decoded.size() / 2);
    if (cofab::remote_region::decode(half.encode()).size() != half.size()) std::abort();
  } catch (const cofab::error& refusal) {
    if (refusal.code() != cofab::errc::invalid_descriptor) std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  check(std::as_bytes(std::span(data, size)));
  // Again with a good checksum, which a forger can compute, to reach the checks behind it.
  std::vector<unsigned char> sealed(data, data + size);
  sealed.resize(size + crypto_shorthash_siphash24_BYTES);
  constexpr std::array<unsigned char, crypto_shorthash_siphash24_KEYBYTES> key{};
  crypto_shorthash_siphash24(&sealed[size], sealed.data(), size, key.data());
  check(std::as_bytes(std::span(sealed)));
  return 0;
}
