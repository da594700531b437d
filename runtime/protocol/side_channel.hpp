// What travels on the TCP socket beside a connectionless link: records as in a frame, on lane 0.
//
// An introduction is "cofs", the token, the packet size, the receive context, the sizes of the fabric's name and of the
// address (1 byte each), those two, and a handshake. Over IP the address is a port (2), and the host is the socket's. A
// `reject` holds a handshake, or nothing.
//
// A rail has a socket of its own, whose introductions carry an attach and an attached, with no token or packet size.
// Its endpoint carries only RMA, and its frames' records follow on the socket.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "protocol/records.hpp"

namespace cofab::detail::protocol {

constexpr std::size_t largest_side_record = 1024;

/// How one end of a link is reached on the fabric. The dialler's is its request, and the acceptor's its answer.
struct introduction {
  std::string fabric;       // Two ends can talk only if theirs are equal.
  std::uint64_t token = 0;  // Random. It names this end of this session, and no other ever.
  std::uint32_t packet_size = 0;
  std::uint8_t receive_context = 0;
  std::vector<std::byte> address;
  std::vector<std::byte> data;  // What a connection manager would have carried.

  [[nodiscard]] std::vector<std::byte> encode() const;
  /// Throws a violation.
  static introduction decode(std::span<const std::byte> bytes);
};

template <std::uint8_t Type>
struct carrying {
  static constexpr std::uint8_t type = Type;
  std::span<const std::byte> payload;
  static auto fields() { return std::tie(); }
};

using introduce = carrying<0xc0>;
using reject = carrying<0xc1>;
using asleep = numbered<0xc2>;  // I have had this many packets, and will not notice the next by myself.
using wake = carrying<0xc3>;    // Answers `asleep`, once there is more.

/// Calls `visit(record, lane)` for each.
template <class Visitor>
void parse_side_records(reader in, Visitor&& visit) {
  parse_as<asleep, wake, introduce, reject>(in, visit);
}

/// Wakes a peer that has no fd to sleep on. Each side asks once, and again only after it has been woken.
class doorbell {
 public:
  /// These two return whether to wake the peer now.
  [[nodiscard]] bool packet_sent() noexcept {
    ++sent_;
    return std::exchange(peer_asleep_, false);
  }
  [[nodiscard]] bool heard(const asleep& notice) noexcept {
    peer_asleep_ = notice.number == sent_;
    return !peer_asleep_;
  }

  void packet_received() noexcept { ++received_; }
  void woken() noexcept { asked_ = false; }

  /// What to send before sleeping, if anything.
  [[nodiscard]] std::optional<asleep> before_sleep() noexcept {
    return std::exchange(asked_, true) ? std::nullopt : std::optional(asleep{received_});
  }

 private:
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  bool peer_asleep_ = false;
  bool asked_ = false;
};

}  // namespace cofab::detail::protocol
