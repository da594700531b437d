// The handshake of a link that joins an open session. It proves the session, so it needs no probe.
//
// The steps are attach and attached. The nonce's first byte is the link's use, and the challenge's two fields hold the
// session's id and the link's epoch. The proof's key is the BLAKE2b of the session's secret, keyed with the runtimes'
// key or with zeros.
#pragma once

#include "protocol/handshake.hpp"

namespace cofab::detail::protocol {

/// What the acceptor's hello gives the dialler. Both parts are random.
struct session_token {
  std::uint64_t id = 0;
  std::array<std::uint64_t, 2> secret{};
};

struct attachment {
  /// A proving rail is on a path that has failed, and opens only once large frames have crossed it both ways.
  enum class use : std::uint8_t { rail, frames, proving_rail };

  std::uint64_t epoch = 0;  // The dialler counts its links from 1.
  use purpose = use::rail;
};

class attach_handshake {
 public:
  /// With the runtimes' `key`, having seen the hello is not enough to attach.
  attach_handshake(const session_token& token, const std::optional<secret_key>& key) noexcept;

  /// The id of the session that a request wants to join, if it is such a request. It proves nothing.
  static std::optional<std::uint64_t> session_named(std::span<const std::byte> request) noexcept;

  [[nodiscard]] handshake_bytes request(attachment which) const noexcept;
  [[nodiscard]] handshake_bytes reply(attachment which) const noexcept;
  [[nodiscard]] bool is_reply(std::span<const std::byte> data, attachment which) const noexcept;
  /// Each epoch is admitted once.
  [[nodiscard]] std::optional<attachment> admit(std::span<const std::byte> request) noexcept;

 private:
  [[nodiscard]] handshake sign(handshake::step kind, attachment which) const noexcept;
  [[nodiscard]] std::optional<attachment> verify(std::span<const std::byte> data, handshake::step kind) const noexcept;

  std::uint64_t id_;
  secret_key key_{};
  std::uint64_t newest_ = 0;
  std::uint64_t admitted_ = 1;  // A bit for each epoch, counted back from the newest: requests overtake each other.
};

}  // namespace cofab::detail::protocol
