// Rendezvous hashing, as docs/wire-format.md states it: a key goes to the server that gives it the highest score.
#pragma once

#include <sodium.h>

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace cofab::rpc::detail {

class key_score {
 public:
  explicit key_score(std::string_view server) noexcept {
    crypto_generichash_blake2b(seed_.data(), seed_.size(), bytes_in(server), server.size(), nullptr, 0);
  }

  std::uint64_t operator()(std::string_view key) const noexcept {
    std::array<unsigned char, crypto_shorthash_siphash24_BYTES> score{};
    crypto_shorthash_siphash24(score.data(), bytes_in(key), key.size(), seed_.data());
    return std::bit_cast<std::uint64_t>(score);
  }

 private:
  static const unsigned char* bytes_in(std::string_view text) noexcept {
    return reinterpret_cast<const unsigned char*>(text.data());
  }

  std::array<unsigned char, crypto_shorthash_siphash24_KEYBYTES> seed_{};
};

}  // namespace cofab::rpc::detail
