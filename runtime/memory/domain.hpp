// A NIC, as the layers above the fabric see it. A domain may be used from any thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace cofab::detail {

struct gpu_export;

struct domain_traits {
  std::string provider;
  std::string name;
  std::size_t inject_size = 0;
  std::size_t max_transfer = SIZE_MAX;  // Bytes in one post.
  std::size_t most_locked = SIZE_MAX;   // By the process, where registering locks pages.
  std::size_t local_spans = 1;          // In one post.
  std::size_t remote_spans = 1;

  bool only_for_rails = false;          // Memory that it cannot register does without it, and travels in frames.
  bool target_moves_data = false;       // The target's loop carries out an RMA, so a record does as well.
  bool posting_copies = false;          // Posting a write takes as long as copying it.
  bool replies_go_first = false;        // Replies to reads overtake the target's own frames.
  bool registers_local_memory = false;  // Every local buffer needs a local key.
  bool registration_pins = false;       // Registering locks pages: it is slow, and there is little room for it.
  bool write_needs_fence = false;       // A write's completion does not prove that it landed.
  bool write_needs_flush = false;       // It proves that the NIC has the bytes, which reach memory before a later read.
  bool revocation_needs_fence = false;  // Closing a registration does not stop a transfer that has begun.
  bool read_sink_is_writable = false;   // Whoever has the key of memory that we read into can write it.
  bool keys_recycle = false;            // A closed registration's key may be given to a later one.
  bool native_atomics = false;
  bool atomics_exclude_all = false;  // They are atomic with the CPU's and other NICs' too.
  bool survives_fork = false;        // It is only memory and sockets, so a child can go on with it.

  /// Why memory cannot be exposed safely; empty if it can.
  std::string exposure_hazard;
  /// The same for a region that peers may write and not read.
  std::string write_only_hazard{};
  /// How long one lost packet can silence a path, where that is longer than on TCP.
  std::chrono::nanoseconds resend_delay{};
  /// Why it cannot register GPU memory; empty if it may be able to.
  std::string gpu_obstacle = "this provider cannot register GPU memory";
  std::string pci_path{};  // In sysfs; empty if it is not on that bus.
};

/// What a registration is for, besides being the source of our own sends and writes.
struct usage {
  bool receive = false;
  bool read_sink = false;
  bool remote_read = false;
  bool remote_write = false;
  const gpu_export* exported = nullptr;  // For GPU memory, and only during the call.
};

/// Destroying it closes it.
struct registration {
  virtual ~registration() = default;

  void* local_key = nullptr;  // What our own posts name it by.
  std::uint64_t key = 0;
  std::uint64_t base = 0;  // What peers call the first byte.
};

class domain {
 public:
  virtual ~domain() = default;

  [[nodiscard]] const domain_traits& traits() const noexcept { return traits_; }

  /// Throws std::system_error with the provider's errno.
  virtual std::unique_ptr<registration> register_memory(std::span<const std::byte> memory, usage purpose) = 0;

 protected:
  domain_traits traits_;
};

}  // namespace cofab::detail
