#include "protocol/handshake.hpp"

#include <fmt/format.h>
#include <sodium.h>

#include <algorithm>
#include <utility>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {
namespace {

using step = handshake::step;

constexpr std::uint32_t magic = 0x62666f63;  // "cofb"

}  // namespace

std::string version_mismatch(std::uint8_t theirs) {
  return fmt::format(
      "the peer speaks version {} of cofab's protocol, and this side version {}: run the same release at both ends",
      theirs, wire_version);
}

std::string lack_of_secret(std::string_view who) {
  return fmt::format("{} has no secret, and on an RDMA device any peer could guess its keys; {}", who,
                     make_error_code(errc::not_admitted).message());
}

std::optional<secret_key> derive_key(std::string_view secret) {
  if (secret.empty()) return std::nullopt;
  secret_key key{};
  crypto_generichash_blake2b(key.data(), key.size(), reinterpret_cast<const unsigned char*>(secret.data()),
                             secret.size(), nullptr, 0);
  return key;
}

handshake_bytes handshake::encode() const noexcept {
  handshake_bytes bytes{};
  writer(bytes.data())
      .put(magic, static_cast<std::uint8_t>(kind), version, version, static_cast<std::uint8_t>(reason))
      .put_bytes(client)
      .put(server, issued)
      .put_bytes(mac);
  return bytes;
}

proof handshake::mac_with(const secret_key& key) const noexcept {
  const handshake_bytes bytes = encode();
  proof made{};
  crypto_generichash_blake2b(reinterpret_cast<unsigned char*>(made.data()), made.size(),
                             reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size() - made.size(),
                             key.data(), key.size());
  return made;
}

bool handshake::proved(const secret_key& key) const noexcept {
  return sodium_memcmp(mac_with(key).data(), mac.data(), mac.size()) == 0;
}

std::optional<handshake> handshake::decode(std::span<const std::byte> bytes) noexcept {
  if (bytes.size() < handshake_bytes{}.size()) return std::nullopt;
  reader in(bytes);
  handshake message;
  std::uint32_t found_magic = 0;
  std::uint8_t kind = 0;
  std::uint8_t oldest = 0;
  std::uint8_t reason = 0;
  in.get(found_magic, kind, oldest, message.version, reason);
  std::ranges::copy(in.take(message.client.size()), message.client.begin());
  in.get(message.server, message.issued);
  std::ranges::copy(in.take(message.mac.size()), message.mac.begin());
  message.kind = step{kind};
  message.reason = refusal{reason};
  if (found_magic != magic) return std::nullopt;
  return message;
}

client_handshake::client_handshake(const std::optional<secret_key>& key, const nonce& fresh) noexcept : key_(key) {
  sent_.kind = key ? step::probe : step::request;
  if (key) sent_.client = fresh;
}

std::error_code client_handshake::on_rejected(std::span<const std::byte> data) noexcept {
  const auto reply = handshake::decode(data);
  if (!reply) return errc::connection_refused;
  if (reply->version != wire_version) return errc::incompatible_peer;
  if (reply->kind == step::challenge && key_ && (probing() || reply->server != sent_.server)) {
    doubts_server_ = reply->client != sent_.client || !reply->proved(*key_);
    if (doubts_server_) return errc::not_admitted;
    sent_.kind = step::answer;
    sent_.server = reply->server;
    sent_.issued = reply->issued;
    sent_.mac = sent_.mac_with(*key_);
    return {};
  }
  const bool for_secret = reply->reason == refusal::secret || reply->reason == refusal::no_secret_on_device;
  if (reply->kind == step::refuse && for_secret) return errc::not_admitted;
  if (reply->kind == step::refuse && reply->reason == refusal::busy) return errc::peer_busy;
  return errc::incompatible_peer;
}

std::optional<handshake_bytes> client_handshake::take_complaint() noexcept {
  if (!std::exchange(doubts_server_, false)) return std::nullopt;
  return handshake{.kind = step::answer}.encode();
}

std::error_code client_handshake::on_accepted(std::span<const std::byte> data) const noexcept {
  const auto reply = handshake::decode(data);
  if (!reply || reply->kind != step::accept || reply->version != wire_version) return errc::incompatible_peer;
  if (!key_) return {};
  const bool fresh = reply->client == sent_.client && reply->server == sent_.server && reply->issued == sent_.issued;
  if (probing() || !fresh || !reply->proved(*key_)) return errc::not_admitted;
  return {};
}

std::optional<std::uint8_t> foreign_version(std::span<const std::byte> data) noexcept {
  const auto found = handshake::decode(data);
  return found && found->version != wire_version ? std::optional(found->version) : std::nullopt;
}

server_handshake::verdict server_handshake::refuse(refusal reason) noexcept {
  return {false, reason, handshake{.kind = step::refuse, .reason = reason}.encode()};
}

server_handshake::verdict server_handshake::judge(std::span<const std::byte> request, std::chrono::nanoseconds now) {
  const auto asked = handshake::decode(request);
  if (!asked || asked->version != wire_version) return refuse(refusal::version);

  handshake reply{.kind = step::accept, .client = asked->client, .server = asked->server, .issued = asked->issued};
  if (!key_)
    return asked->kind == step::request ? verdict{true, refusal::none, reply.encode()} : refuse(refusal::secret);

  const auto time = static_cast<std::uint64_t>(now.count());
  // An answer to another listener's challenge has come here because the two share a port, or one has replaced the
  // other.
  const bool strayed = asked->kind == step::answer && asked->server != identity_ && asked->proved(*key_);
  if (asked->kind == step::probe || strayed) {
    reply.kind = step::challenge;
    reply.server = identity_;
    reply.issued = time;
  } else if (asked->kind != step::answer || !asked->proved(*key_) || !redeem(*asked, time)) {
    return refuse(refusal::secret);
  }
  reply.mac = reply.mac_with(*key_);
  return {reply.kind == step::accept, refusal::none, reply.encode()};
}

bool server_handshake::redeem(const handshake& answer, std::uint64_t now) {
  const auto expired = [&](std::uint64_t issued) {
    return now - issued > static_cast<std::uint64_t>(patience_.count());
  };
  while (!redeemed_.empty() && expired(redeemed_.begin()->first)) redeemed_.erase(redeemed_.begin());
  return answer.server == identity_ && !expired(answer.issued) && redeemed_.emplace(answer.issued, answer.mac).second;
}

}  // namespace cofab::detail::protocol
