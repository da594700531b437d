#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include <cofab/detail/list.hpp>

#include "fabric/connectionless_parts.hpp"
#include "memory/mapping.hpp"
#include "memory/registry.hpp"

namespace cofab::detail {
class loop;
}

namespace cofab::detail::fabric {

class packet_port;
class shared_path;
struct peer_line;

/// Memory for one packet. The provider may hold it until the endpoint closes, so the endpoint owns it.
struct packet_buffer : list_node {
  /// What a post gives the provider, and gets back with its completion.
  struct posted {
    fi_context2 scratch{};  // The provider's, and first, as FI_CONTEXT2 requires.
    packet_buffer* of = nullptr;
  } context;

  std::byte* data = nullptr;
  void* mr_desc = nullptr;
  std::size_t size = 0;
  shared_path* sender = nullptr;  // Null once its session has ended.
  peer_line* line = nullptr;
  bool receives = false;
};

/// How many runtimes an endpoint serves. More than one takes a scalable endpoint.
struct endpoint_shape {
  bool scalable = false;
  std::size_t senders = 1;
  std::size_t receivers = 1;  // As many, or one that they all read.
};

/// A connectionless endpoint that many sessions use. It only sends and receives: no key of it is ever given out.
/// Any thread may call it.
class shared_endpoint {
 public:
  /// What one runtime posts to and reads.
  struct contexts {
    fid_ep* transmit;
    fid_ep* receive;
    fid_cq* queue;
    fid_cq* shared_queue;  // Null unless all the runtimes receive through one context.
    int wait_fd;           // Negative if it cannot sleep on the provider.
    std::uint8_t receive_context;
  };

  /// Throws cofab::error.
  shared_endpoint(std::shared_ptr<nic> on, fi_info& info, endpoint_shape shape, std::shared_ptr<registry> memory);
  shared_endpoint(const shared_endpoint&) = delete;
  shared_endpoint& operator=(const shared_endpoint&) = delete;
  ~shared_endpoint();

  [[nodiscard]] const nic& on() const noexcept { return *nic_; }
  [[nodiscard]] contexts contexts_of(std::size_t member) const noexcept;
  /// With the token that each packet starts with.
  [[nodiscard]] std::size_t buffer_size() const noexcept { return buffer_size_; }
  [[nodiscard]] std::size_t transmit_size() const noexcept { return transmit_size_; }

  /// How many sends one runtime may have in flight to one peer, however many sessions they are for.
  [[nodiscard]] std::size_t sends_per_peer() const noexcept {
    return std::min(std::max<std::size_t>(transmit_size_ / 16 / shape_.senders, 2), nic_->row().most_sends_per_peer);
  }
  /// How many buffers to add at a time, for sending.
  [[nodiscard]] std::size_t slab_size() const noexcept {
    return nic_->row().pinned_per_entry != 0 ? sends_per_peer() : 32;
  }
  void log_stray_errors(fid_cq& completions) { errors_.drain(completions); }

  /// These three throw cofab::error.
  std::span<packet_buffer> add_buffers(std::size_t count);
  [[nodiscard]] std::vector<std::byte> address() const { return told_address(*nic_, *endpoint_); }
  /// `address` is the peer's `address()`, and `host` where its socket is. Undo it with `release`.
  fi_addr_t insert(std::span<const std::byte> address, const socket_address& host);
  void release(fi_addr_t peer) noexcept;
  [[nodiscard]] fi_addr_t destination(fi_addr_t peer, std::uint8_t receive_context) const noexcept;

  /// Whether it knows more peers than it should, and cannot forget any.
  [[nodiscard]] bool crowded() const noexcept { return crowded_; }

  /// Tells of the sends that a runtime leaves in flight as it goes.
  void abandon(std::size_t sends) noexcept { abandoned_ += sends; }
  /// Takes the last handle. Where closing might never end, the endpoint is kept until a later call finds it settled.
  static void close(std::shared_ptr<shared_endpoint> last);

  /// Returns whether the provider took it.
  static bool post_receive(fid_ep* context, packet_buffer& buffer, std::size_t size) noexcept;

  /// Where a runtime that reads the shared context sends the packets of another.
  void set_home(std::size_t member, std::shared_ptr<loop> owner, std::weak_ptr<packet_port> port);
  void forward(std::size_t member, std::span<const std::byte> packet);

 private:
  struct slab {
    budget::ticket share;
    mapping memory;
    std::vector<packet_buffer> buffers;
    owned<fid_mr> region;
  };
  struct known_peer {
    std::string address;
    std::size_t users = 0;
    std::list<fi_addr_t>::iterator idle_place;
  };

  void shrink_providers_pools(fi_info& info);
  bool settle();
  fid_cq* open_queue(bool may_wait);
  void open_scalable(fi_info& info);

  std::shared_ptr<nic> nic_;
  std::shared_ptr<registry> memory_;
  endpoint_shape shape_;
  std::size_t buffer_size_;
  std::size_t transmit_size_;
  int context_bits_;
  std::atomic<std::size_t> abandoned_ = 0;
  std::atomic<bool> crowded_ = false;
  process_origin made_in_;

  // Closed from the last to the first.
  budget::ticket providers_packets_;
  std::list<slab> slabs_;
  stray_errors errors_;
  owned<fid_av> addresses_;
  std::vector<waitable_queue> queues_;
  owned<fid_ep> endpoint_;
  std::vector<owned<fid_ep>> transmit_;
  std::vector<owned<fid_ep>> receive_;

  std::mutex mutex_;
  std::map<std::string, fi_addr_t> by_address_;
  std::map<fi_addr_t, known_peer> peers_;
  std::list<fi_addr_t> idle_;  // Oldest first.
  std::vector<std::pair<std::shared_ptr<loop>, std::weak_ptr<packet_port>>> homes_;
};

}  // namespace cofab::detail::fabric
