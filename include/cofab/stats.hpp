#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace cofab {

/// What one session has done. All but `operations_in_flight` and `pinned_bytes` only grow.
struct session_stats {
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_sent = 0;      ///< In messages.
  std::uint64_t bytes_received = 0;  ///< In messages.
  std::uint64_t bytes_written = 0;   ///< By this side's remote writes.
  std::uint64_t bytes_read = 0;      ///< By this side's remote reads.
  std::uint64_t frames_sent = 0;     ///< Posts that carried messages or control traffic; small messages share one.
  std::uint64_t operations_in_flight = 0;
  std::uint64_t refused_posts = 0;  ///< Times the provider answered EAGAIN.
  std::uint64_t credit_stalls = 0;  ///< Times sending had to wait for the peer.
  std::uint64_t errors = 0;         ///< Operations that failed, other than by cancellation or an orderly close.
  std::uint64_t pinned_bytes = 0;   ///< Held now: a session's frames and large messages; a runtime's regions too.
  std::uint64_t rails_opened = 0;
  std::uint64_t rails_lost = 0;  ///< Rails that broke or fell silent; not those closed on purpose.
  std::uint64_t failovers = 0;   ///< Times the frames moved to another link.
};

/// A pair of addresses between which a session has, or could have, a rail.
struct rail_status {
  enum class state_type : std::uint8_t {
    idle,        ///< No rail is needed on it now.
    connecting,  ///< A rail is being opened.
    open,
    failed,   ///< It is down, or its last rail failed. It will be tried again.
    refused,  ///< It is never used.
  };

  std::string local_address;  ///< A numeric host; empty if none pairs with the peer's.
  std::string peer_address;   ///< A numeric host.
  state_type state = state_type::idle;
  std::uint64_t bytes = 0;  ///< That this side's reads, writes and large messages have moved on it.
  std::uint64_t failures = 0;
  std::string reason;  ///< Why it is refused, or last failed.
};

/// The sums over every session that a runtime has had, and what belongs to the runtime alone.
struct runtime_stats : session_stats {
  std::uint64_t sessions = 0;                ///< Open now, handshakes included.
  std::uint64_t sessions_opened = 0;         ///< Established so far.
  std::uint64_t sessions_lost = 0;           ///< Ended by a failure so far.
  std::uint64_t domains = 0;                 ///< libfabric domains in use: one a NIC, or a few in a group.
  std::uint64_t registrations = 0;           ///< Made so far for regions: one a region and domain.
  std::uint64_t internal_registrations = 0;  ///< Made so far for frames and large messages.
  std::uint64_t receive_memory = 0;          ///< Bytes counted against `options::max_received_bytes` now.
  std::uint64_t sleeps = 0;                  ///< Times the loop stopped polling.
  std::string_view event_loop;               ///< "io_uring" or "epoll".
  std::uint64_t clients_refused = 0;         ///< By its listeners so far: for a secret, a version or a limit.
};

}  // namespace cofab
