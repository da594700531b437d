// How two ends that have met over the network find out that they share a host, and come to share memory.
//
// The dialler listens on a Unix socket with a random, abstract name, and puts that and a secret in its hello. An
// acceptor that can connect to it is a neighbour. It sends the secret and the file before its own hello, so neither
// side ever waits.
//
// The socket's name is `cofab-` and 32 hex digits. The file is a sealed memfd with two rings, of which the dialler
// writes the first. The dialler answers with a `move` on the first connection. If that takes the memory, the acceptor
// closes the connection, and confirms with the same record in the ring. Any later byte on the socket is a wake-up.
#pragma once

#include "protocol/records.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {

struct passed_ring {
  unique_fd socket;
  unique_fd file;
};

/// The dialler's half. Everything here throws cofab::error.
class ring_invitation {
 public:
  ring_invitation();

  [[nodiscard]] const protocol::ring_invitation& terms() const noexcept { return terms_; }
  /// Once the acceptor has said that it passed a ring.
  passed_ring collect();

 private:
  protocol::ring_invitation terms_;
  unique_fd listener_;
};

/// The acceptor's half. There is no socket if the dialler is no neighbour.
unique_fd call_neighbour(const protocol::ring_invitation& terms);
void pass_ring(int socket, const unique_fd& file, const protocol::ring_invitation& terms);

}  // namespace cofab::detail
