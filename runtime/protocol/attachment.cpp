#include "protocol/attachment.hpp"

#include <sodium.h>

namespace cofab::detail::protocol {

attach_handshake::attach_handshake(const session_token& token, const std::optional<secret_key>& key) noexcept
    : id_(token.id) {
  const secret_key shared = key.value_or(secret_key{});
  crypto_generichash_blake2b(key_.data(), key_.size(), reinterpret_cast<const unsigned char*>(token.secret.data()),
                             sizeof token.secret, shared.data(), shared.size());
}

std::optional<std::uint64_t> attach_handshake::session_named(std::span<const std::byte> request) noexcept {
  const auto asked = handshake::decode(request);
  return asked && asked->version == wire_version && asked->kind == handshake::step::attach
             ? std::optional(asked->server)
             : std::nullopt;
}

handshake attach_handshake::sign(handshake::step kind, attachment which) const noexcept {
  handshake made{.kind = kind, .server = id_, .issued = which.epoch};
  made.client[0] = static_cast<std::byte>(which.purpose);
  made.mac = made.mac_with(key_);
  return made;
}

std::optional<attachment> attach_handshake::verify(std::span<const std::byte> data,
                                                   handshake::step kind) const noexcept {
  const auto found = handshake::decode(data);
  if (!found || found->kind != kind || !found->proved(key_) || found->client[0] > std::byte{2}) return std::nullopt;
  return attachment{found->issued, static_cast<attachment::use>(found->client[0])};
}

handshake_bytes attach_handshake::request(attachment which) const noexcept {
  return sign(handshake::step::attach, which).encode();
}

handshake_bytes attach_handshake::reply(attachment which) const noexcept {
  return sign(handshake::step::attached, which).encode();
}

bool attach_handshake::is_reply(std::span<const std::byte> data, attachment which) const noexcept {
  const auto found = verify(data, handshake::step::attached);
  return found && found->epoch == which.epoch;
}

std::optional<attachment> attach_handshake::admit(std::span<const std::byte> request) noexcept {
  constexpr std::uint64_t remembered = 64;
  const auto asked = verify(request, handshake::step::attach);
  if (!asked) return std::nullopt;
  if (asked->epoch > newest_) {
    admitted_ = asked->epoch - newest_ < remembered ? admitted_ << (asked->epoch - newest_) : 0;
    newest_ = asked->epoch;
  }
  const std::uint64_t age = newest_ - asked->epoch;
  if (age >= remembered || ((admitted_ >> age) & 1U) != 0) return std::nullopt;
  admitted_ |= std::uint64_t{1} << age;
  return asked;
}

}  // namespace cofab::detail::protocol
