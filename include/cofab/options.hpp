#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace cofab {

/// Which kind of libfabric endpoint carries sessions. `connected` talks only to `connected`, and the other three to
/// each other.
enum class endpoint_kind : std::uint8_t {
  connected,       ///< FI_EP_MSG.
  connectionless,  ///< FI_EP_RDM.
  scalable,        ///< One connectionless endpoint for a group, with a transmit and a receive context a thread.
  scalable_shared_receive,  ///< The same, with one receive context for all the threads.
};

/// How the loop waits for libfabric. The program's own sockets and timers stay on Asio's epoll with either.
enum class event_loop_kind : std::uint8_t {
  io_uring,  ///< On a small io_uring of its own.
  epoll,     ///< On Asio's epoll, which also works where io_uring is denied.
};

/// A runtime's settings. A field left unset is read from the environment, as in `COFAB_PEER_TIMEOUT=2s` or
/// `COFAB_MAX_MESSAGE_SIZE=64MiB`, and otherwise has the default given here. A bare time there is in milliseconds, or
/// for `spin` in microseconds.
///
/// A `COFAB_` variable that names no setting is errc::invalid_option. Those that Kubernetes makes for a service are let
/// be, as are `COFAB_ROOT`, `COFAB_DIR`, `COFAB_HOME` and `COFAB_VERSION`.
struct options {
  /// A libfabric provider ("tcp", "verbs", "efa", ...), or "shm" for shared memory and nothing else. Default: verbs for
  /// an address on an RDMA NIC, else tcp.
  std::optional<std::string> provider{};
  /// RDMA devices or network interfaces to use. Default: every active one.
  std::optional<std::vector<std::string>> nics{};
  /// Default: connected where cofab can use that, else connectionless. tcp, verbs, efa and cxi have no scalable
  /// endpoints, and only the sockets provider's have been tested.
  std::optional<endpoint_kind> endpoints{};
  /// How long to poll after activity before sleeping; 0 never spins. Up to 250 us, which is the default, the loop
  /// stops spinning for as long as that costs more than it saves. A longer spin is always spun in full.
  std::optional<std::chrono::microseconds> spin{};
  /// Bounds name resolution, connection and handshake together. Default: 5 s.
  std::optional<std::chrono::milliseconds> connect_timeout{};
  /// How long a silent peer is taken to be alive. Blocking your loop this long loses its sessions. Default: 10 s.
  std::optional<std::chrono::milliseconds> peer_timeout{};
  /// How long a cancelled operation that the fabric holds may take before it is cut off. Default: 100 ms.
  std::optional<std::chrono::milliseconds> cancel_grace{};
  /// The largest message, in bytes. A session's limit is the lower of its two ends'. Default: 1 GiB.
  std::optional<std::size_t> max_message_size{};

  /// Sessions open at once. Default: 16,384.
  std::optional<std::size_t> max_sessions{};
  /// Clients that one listener lets be half way through connecting. Default: 1,024.
  std::optional<std::size_t> max_handshakes{};
  /// Bytes in regions, frames and large messages on the move. Default: 4 TiB.
  std::optional<std::size_t> max_pinned_bytes{};
  /// Bytes received and not yet handed to the application; each session reserves 608 KiB. Default: 32 GiB.
  std::optional<std::size_t> max_received_bytes{};

  /// Only peers that hold the same secret get a session. COFAB_SECRET_FILE may name a file that holds it.
  /// Default: none, which admits everyone on tcp and shared memory, and nobody on an RDMA device.
  std::optional<std::string> secret{};
  /// Allows sessions on RDMA devices without a secret. Keys there can be guessed, so whoever can connect can then reach
  /// every exposed region. Default: false.
  std::optional<bool> trust_network{};
  /// Whether the NIC carries out atomics on this runtime's regions. With true, they may be atomic only among those that
  /// come through one NIC, and not with the CPU's. Default: where every device reports that they are atomic with all
  /// others. Always off if you turn `same_host` on beside a named provider.
  std::optional<bool> native_atomics{};
  /// Moves a session with a peer on this host to shared memory. Default: true unless a provider is named.
  std::optional<bool> same_host{};
  /// Rails that a session may have at once, up to 32; with 0 everything is copied through frames. A session's limit is
  /// the lower of its two ends'. Default: one for each usable NIC.
  std::optional<std::size_t> max_rails{};
  /// The IP traffic class of connected endpoints, up to 255: four times the DSCP, and the ECN bits. A RoCE network
  /// usually keeps one class lossless. It is refused on connectionless endpoints and on providers other than tcp and
  /// verbs, and has been tested only on tcp. Default: the kernel's.
  std::optional<std::size_t> traffic_class{};
  /// libfabric's authorization key for the domain, which on Slingshot chooses the VNI. COFAB_AUTH_KEY is in
  /// hexadecimal. Default: the provider's.
  std::optional<std::vector<std::byte>> auth_key{};
  /// How the loop waits, which the runtimes of one io_context share. Default: io_uring, or epoll where the kernel
  /// refuses that.
  std::optional<event_loop_kind> event_loop{};
  /// Pinned host memory through which GPU memory is copied, whatever the number of sessions and transfers. It is taken
  /// as it is needed, and is at least 2 MiB. A group shares it. Default: 256 MiB.
  ///
  /// Half is for the runtime's own operations, and half for its peers'. A session takes at most 16 MiB of each half,
  /// and less as that fills. When it is full, sessions wait in turn. A frozen peer holds its share until
  /// `peer_timeout`, so about 18 at once, or one with the least budget, can make the others wait that long.
  std::optional<std::size_t> max_staging_bytes{};
  /// Lets the NICs that can reach a GPU's memory do so. With false, all of it is staged. Default: true.
  std::optional<bool> gpu_direct{};
};

}  // namespace cofab
