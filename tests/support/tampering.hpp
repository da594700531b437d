// A runtime on the real provider, with a layer beneath its sessions that a test controls.
#pragma once

#include "memory/domain.hpp"
#include "support/stage.hpp"

namespace test {

enum class post : std::uint8_t { receive, send, inject, write, read, atomic };

struct tampering {
  /// Answers EAGAIN in place of the provider. Only connected links make posts.
  std::function<bool(post)> refuse = [](post) { return false; };
  /// Makes a registration fail as it does at the memlock limit.
  std::function<bool(std::size_t size)> fail_registration = [](std::size_t) { return false; };
  /// Sees, and may change, what goes to the peer's connection manager.
  std::function<void(std::vector<std::byte>&)> on_handshake = [](auto&) {};
  /// Sends nothing at all once connected.
  bool mute = false;
};

/// `controls` must outlive the io_context.
cofab::runtime tampered_runtime(asio::io_context& io, tampering& controls, const cofab::options& settings = {});

/// Puts these bytes in a frame, as if they were records.
void send_records(const cofab::session& peer, std::span<const std::byte> records);

/// Of the domain that the session's reads and writes are on.
const cofab::detail::domain_traits& traits_of(const cofab::session& peer);

/// Otherwise everything that the session moves goes in frames.
bool has_rma(const cofab::session& peer);

/// As it would be on a NIC that gave its keys to `successor`.
cofab::remote_region with_keys_of(const cofab::remote_region& stale, const cofab::remote_region& successor);

/// A descriptor that claims every right and any size, so that only the target can refuse.
cofab::remote_region forged(const cofab::remote_region& honest, std::size_t size);

}  // namespace test
