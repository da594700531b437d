// Each statistic is listed once, as X(field, kind, name in Prometheus, meaning). Its field is a std::uint64_t. A
// counter only grows, and a gauge is the present value.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#define COFAB_SESSION_STATISTICS(X)                                                                              \
  X(messages_sent, counter, "messages_sent", "Messages sent")                                                    \
  X(messages_received, counter, "messages_received", "Messages received")                                        \
  X(bytes_sent, counter, "sent_bytes", "Bytes sent in messages")                                                 \
  X(bytes_received, counter, "received_bytes", "Bytes received in messages")                                     \
  X(bytes_written, counter, "written_bytes", "Bytes written into peers' memory")                                 \
  X(bytes_read, counter, "read_bytes", "Bytes read from peers' memory")                                          \
  X(frames_sent, counter, "frames_sent", "Posts of messages or control traffic; small messages share one")       \
  X(operations_in_flight, gauge, "operations_in_flight", "Operations pending")                                   \
  X(refused_posts, counter, "refused_posts", "Times that the provider answered EAGAIN")                          \
  X(credit_stalls, counter, "credit_stalls", "Times that sending waited for the peer")                           \
  X(errors, counter, "errors", "Operations that failed, other than by cancellation or an orderly close")         \
  X(pinned_bytes, gauge, "pinned_bytes", "Memory registered for frames, large messages and a runtime's regions") \
  X(rails_opened, counter, "rails_opened", "Rails opened")                                                       \
  X(rails_lost, counter, "rails_lost", "Rails that broke or fell silent")                                        \
  X(failovers, counter, "failovers", "Times that a session's frames moved to another link")                      \
  X(gpu_bytes_staged, counter, "gpu_staged_bytes", "Bytes of GPU memory that were copied through the host's")    \
  X(gpu_bytes_direct, counter, "gpu_direct_bytes", "Bytes of this side's operations that a NIC moved in GPU memory")

#define COFAB_RUNTIME_STATISTICS(X)                                                                                \
  X(sessions, gauge, "sessions", "Sessions open, handshakes included")                                             \
  X(sessions_opened, counter, "sessions_opened", "Sessions established")                                           \
  X(sessions_lost, counter, "sessions_lost", "Sessions ended by a failure")                                        \
  X(domains, gauge, "domains", "libfabric domains in use: one a NIC, or a few in a group")                         \
  X(registrations, counter, "registrations", "Registrations made for regions: one a region and domain")            \
  X(internal_registrations, counter, "internal_registrations", "Registrations made for frames and large messages") \
  X(receive_memory, gauge, "receive_reserved_bytes", "Memory counted against max_received_bytes")                  \
  X(staging_bytes, gauge, "staging_bytes", "Memory counted against max_staging_bytes")                             \
  X(sleeps, counter, "sleeps", "Times that the loop stopped polling")                                              \
  X(clients_refused, counter, "clients_refused", "Clients that a listener refused for a secret, a version or a limit")

#define COFAB_STATISTIC_FIELD(field, kind, metric, meaning) std::uint64_t field = 0;
#define COFAB_STATISTIC_ROW(field, kind, metric, meaning) \
  statistic<Stats>{&Stats::field, #field, statistic_kind::kind, metric, meaning},

namespace cofab {

/// What one session has done.
struct session_stats {
  COFAB_SESSION_STATISTICS(COFAB_STATISTIC_FIELD)
};

/// The sums over every session that a runtime has had, and what belongs to the runtime alone.
struct runtime_stats : session_stats {
  COFAB_RUNTIME_STATISTICS(COFAB_STATISTIC_FIELD)
  std::string_view event_loop;  ///< "io_uring" or "epoll".
};

/// How one of this process's GPUs meets a NIC, as its latest region found.
struct gpu_path {
  int gpu = 0;          ///< As CUDA numbers them.
  bool direct = false;  ///< Otherwise its bytes are staged through host memory.
  std::string reason;   ///< Why they are.
};

/// A pair of addresses between which a session has, or could have, a rail.
struct rail_status {
  /// Whether the pair is in use.
  enum class state_type : std::uint8_t {
    idle,        ///< No rail is needed on it now.
    connecting,  ///< A rail is being opened.
    open,        ///< It has a rail.
    failed,      ///< It is down, or its last rail failed. It will be tried again.
    refused,     ///< It is never used.
  };

  std::string local_address;            ///< A numeric host; empty if none pairs with the peer's.
  std::string peer_address;             ///< A numeric host.
  state_type state = state_type::idle;  ///< At the time of the call.
  std::uint64_t bytes = 0;              ///< That this side's reads, writes and large messages have moved on it.
  std::uint64_t failures = 0;           ///< Times that a rail on it has failed.
  std::string reason;                   ///< Why it is refused, or last failed.
  std::vector<gpu_path> gpus{};         ///< For each GPU that the runtime has had a region on.
};

namespace detail {

enum class statistic_kind : std::uint8_t { counter, gauge };

template <class Stats>
struct statistic {
  std::uint64_t Stats::* field;
  const char* name;
  statistic_kind kind;
  const char* metric;
  const char* meaning;
};

/// The rows of a struct's list.
template <std::same_as<session_stats> Stats>
constexpr auto statistics_of(const Stats& /*any*/) {
  return std::array{COFAB_SESSION_STATISTICS(COFAB_STATISTIC_ROW)};
}
template <std::same_as<runtime_stats> Stats>
constexpr auto statistics_of(const Stats& /*any*/) {
  return std::array{COFAB_SESSION_STATISTICS(COFAB_STATISTIC_ROW) COFAB_RUNTIME_STATISTICS(COFAB_STATISTIC_ROW)};
}

}  // namespace detail
}  // namespace cofab
