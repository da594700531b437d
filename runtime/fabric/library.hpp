// libfabric is loaded by the first runtime, and not with the program. It reads its settings once for a whole process,
// and some that cofab needs would harm its other users there. So where a provider allows it, cofab runs on a copy of
// the library that has settings of its own.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "memory/gpu.hpp"

namespace cofab::detail::fabric {

/// All that libfabric exports. The rest of it is reached through its objects.
struct library {
  decltype(&::fi_getinfo) getinfo;
  decltype(&::fi_fabric) fabric;
  decltype(&::fi_dupinfo) dupinfo;
  decltype(&::fi_freeinfo) freeinfo;
  decltype(&::fi_strerror) strerror;
  decltype(&::fi_tostr) tostr;
  std::uint32_t version;
};

/// These two throw errc::provider_unavailable. The first is the process's own, and does for all but the first two
/// calls.
const library& libfabric();
const library& libfabric_for(std::string_view provider);

/// Why the providers that would run in a copy are on the process's libfabric. Empty if they are not, or none is open.
std::string why_no_copy();

/// How long a queue pair of verbs waits before it sends a packet again.
std::chrono::nanoseconds ack_timeout();

/// Whether a copy has taken bytes from a socket on this thread since the last call. A peer's RMA leaves no other sign.
bool a_copy_has_received() noexcept;

/// libfabric lists RDMA devices and their addresses only once, so this takes a new copy if there are more by now.
void look_for_new_devices();

/// Whether libfabric was loaded before a fork, so that the devices that rdma-core has open are the parent's.
[[nodiscard]] bool devices_are_inherited();

/// Has the verbs provider of a copy register a dmabuf, in place of the addresses that this thread gives it meanwhile.
/// That needs neither a libfabric that was built for CUDA nor a recent one.
class scoped_dmabuf {
 public:
  explicit scoped_dmabuf(const gpu_export* exported) noexcept;
  scoped_dmabuf(const scoped_dmabuf&) = delete;
  scoped_dmabuf& operator=(const scoped_dmabuf&) = delete;
  ~scoped_dmabuf();
};

/// What a completion queue of a copy wakes other threads with. None waits for it, so a signal that is raised while we
/// read the queue is put off. The provider then raises no other until `fi_trywait`, which saves two system calls for
/// each completion.
struct queue_signal {
  /// While this lives, the first socket pair that the thread has a copy open is the signal.
  struct opening {
    explicit opening(queue_signal* of) noexcept;
    opening(const opening&) = delete;
    opening& operator=(const opening&) = delete;
    ~opening();
  };
  struct reading {
    explicit reading(queue_signal& of) noexcept;
    reading(const reading&) = delete;
    reading& operator=(const reading&) = delete;
    ~reading();
  };

  /// Must succeed before `fi_trywait`, which would wait for the byte.
  [[nodiscard]] bool settle() noexcept;

  int fd = -1;  // The provider's.
  bool is_owed = false;
};

/// Gives SO_REUSEPORT to the sockets that this thread has a copy open while it lives.
class scoped_port_sharing {
 public:
  scoped_port_sharing() noexcept;
  scoped_port_sharing(const scoped_port_sharing&) = delete;
  scoped_port_sharing& operator=(const scoped_port_sharing&) = delete;
  ~scoped_port_sharing();
};

/// Sets the traffic class of the endpoints that this thread makes while it lives.
class scoped_traffic_class {
 public:
  explicit scoped_traffic_class(std::optional<std::uint8_t> value) noexcept;
  scoped_traffic_class(const scoped_traffic_class&) = delete;
  scoped_traffic_class& operator=(const scoped_traffic_class&) = delete;
  ~scoped_traffic_class();
};

}  // namespace cofab::detail::fabric
