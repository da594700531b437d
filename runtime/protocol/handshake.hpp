// What travels as the connection manager's private data: the protocol version, and admission.
//
// A connected endpoint can already use keys, so a secret must be proved before there is one. That takes two
// connections. The first is always rejected, and the rejection carries a challenge and the server's proof; the second
// carries the client's proof, which is good once.
//
// Without a secret, the client sends a request and gets an accept, whose nonce, challenge and proof are zeros. With
// one, the steps are probe, challenge, answer and accept, and the last three carry proofs. A refusal is the data of a
// rejection. A proved answer to another listener's challenge gets a new challenge, since listeners can share a port.
//
//   bytes  field
//   4      "cofb"
//   1      the step
//   1, 1   the version, twice; a refusal's reader reports the second
//   1      the reason for a refusal
//   12     the client's nonce
//   8, 8   the challenge: the listener's random identity, and the time on its clock
//   16     the proof: BLAKE2b of the 36 bytes before it, keyed with the 32-byte BLAKE2b of the secret
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include <cofab/error.hpp>

namespace cofab::detail::protocol {

/// The one version that this build speaks. An addition that a peer may do without gets a feature bit instead.
constexpr std::uint8_t wire_version = 3;

/// Says in words that the peer speaks `theirs`.
std::string version_mismatch(std::uint8_t theirs);

constexpr std::size_t most_rails = 32;

/// verbs carries at most 55 bytes.
using handshake_bytes = std::array<std::byte, 52>;
using nonce = std::array<std::byte, 12>;
using proof = std::array<std::byte, 16>;
using secret_key = std::array<unsigned char, 32>;

/// Nothing for an empty secret.
std::optional<secret_key> derive_key(std::string_view secret);

enum class refusal : std::uint8_t { none, version, secret, busy, no_secret_on_device };

/// Says in words that `who` cannot have a session on an RDMA device, and what to do.
std::string lack_of_secret(std::string_view who);

struct handshake {
  enum class step : std::uint8_t { request = 1, probe, challenge, answer, accept, refuse, attach, attached };

  step kind{};
  std::uint8_t version = wire_version;
  refusal reason = refusal::none;
  nonce client{};
  std::uint64_t server = 0;  // With `issued`, the challenge.
  std::uint64_t issued = 0;
  proof mac{};

  [[nodiscard]] handshake_bytes encode() const noexcept;
  /// Covers every other field, the step included, so one side's proof never serves as the other's.
  [[nodiscard]] proof mac_with(const secret_key& key) const noexcept;
  [[nodiscard]] bool proved(const secret_key& key) const noexcept;
  /// Ignores the padding that providers add.
  static std::optional<handshake> decode(std::span<const std::byte> bytes) noexcept;
};

/// The version that these bytes name, if they are a handshake of another than ours.
std::optional<std::uint8_t> foreign_version(std::span<const std::byte> data) noexcept;

class client_handshake {
 public:
  client_handshake(const std::optional<secret_key>& key, const nonce& fresh) noexcept;

  /// What the next connection carries.
  [[nodiscard]] handshake_bytes request() const noexcept { return sent_.encode(); }
  /// The server is unproved as yet, so this connection must be able to reach no memory.
  [[nodiscard]] bool probing() const noexcept { return sent_.kind == handshake::step::probe; }

  /// No error means: connect again, with the new `request()`.
  [[nodiscard]] std::error_code on_rejected(std::span<const std::byte> data) noexcept;
  [[nodiscard]] std::error_code on_accepted(std::span<const std::byte> data) const noexcept;
  /// After a challenge that did not prove the secret, once: a request that proves nothing either, so that the server
  /// refuses it and its operator hears of the mismatch.
  [[nodiscard]] std::optional<handshake_bytes> take_complaint() noexcept;

 private:
  std::optional<secret_key> key_;
  handshake sent_;
  bool doubts_server_ = false;
};

class server_handshake {
 public:
  struct verdict {
    bool admitted = false;
    refusal reason = refusal::none;  // None, when not admitted, means challenged.
    handshake_bytes reply{};
  };

  /// `identity` is random. A challenge is good for `patience`.
  server_handshake(const std::optional<secret_key>& key, std::uint64_t identity, std::chrono::nanoseconds patience)
      : key_(key), identity_(identity), patience_(patience) {}

  verdict judge(std::span<const std::byte> request, std::chrono::nanoseconds now);
  static verdict refuse(refusal reason) noexcept;

  [[nodiscard]] const std::optional<secret_key>& key() const noexcept { return key_; }
  void replace_key(const std::optional<secret_key>& key) noexcept { key_ = key; }

 private:
  bool redeem(const handshake& answer, std::uint64_t now);

  std::optional<secret_key> key_;
  std::uint64_t identity_;
  std::chrono::nanoseconds patience_;
  std::set<std::pair<std::uint64_t, proof>> redeemed_;  // Only holders of the secret can add to it.
};

}  // namespace cofab::detail::protocol
