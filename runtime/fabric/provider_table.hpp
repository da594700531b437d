// Every way in which providers differ that fi_info does not tell. Nothing else in cofab tests a provider's name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace cofab::detail::fabric {

/// The defaults are what is safe for a provider that nobody has measured.
struct quirks {
  /// A domain is bound to a device. Otherwise it is only software, and one serves every interface.
  bool domain_per_device = false;
  /// How many links share a completion queue. With 1, it is never read again once its link has closed.
  std::size_t links_per_queue = 32;
  /// The runtimes of a group may share a domain without disturbing each other.
  bool threads_share_domain = true;

  /// The target's loop moves the data of an RMA, which gives it no completion to stay awake for.
  bool target_moves_data = true;
  /// Posting a write takes as long as copying it.
  bool posting_copies = true;
  /// Replies to reads are sent before the target's own posts.
  bool replies_go_first = true;
  bool write_needs_fence = true;
  /// A write's completion is the target NIC's acknowledgement, which may come before the bytes are in memory.
  bool write_needs_flush = false;
  bool revocation_needs_fence = true;
  bool read_sink_is_writable = false;
  bool native_atomics = false;
  /// Whoever may write a region may use the device's atomics on it too, and those read. A copy takes that right away.
  bool writers_get_atomics = false;
  /// It registers memory through rdma-core and treats it no further, so a copy can put a GPU's dmabuf in its place.
  bool takes_dmabufs = false;
  /// A lost packet is sent again only after `ack_timeout`, and until then the path is silent.
  bool resends_late = false;
  /// A registration cache may be on, which would defeat revocation and access rights.
  bool caches_registrations = false;

  /// A runtime's first queue takes this many links and is opened with FI_WAIT_POLLFD, so that it is read with poll().
  std::size_t links_without_epoll = 0;
  /// It writes a byte to the first socket pair that a queue opens for each completion, and reads it back next time.
  bool signals_each_completion = false;
  /// Connections arrive on a kernel socket that the provider reads with blocking calls and never times out.
  bool guard_accepts = false;
  /// An endpoint must not be closed in the middle of a read's reply.
  bool break_socket_before_close = false;
  /// The event queue's fd fires on data, and the completion queue's on events: wait for the latter alone.
  bool events_follow_data = false;
  /// A failed connect names no endpoint, so each needs an event queue to itself.
  bool event_queue_per_dial = false;
  /// fi_close can queue an FI_SHUTDOWN that names the endpoint which it then frees.
  bool shutdown_outlives_endpoint = false;
  /// fi_reject does not destroy the request's identifier.
  bool rejection_leaks = false;
  /// fi_endpoint waits for the peer's address to resolve.
  bool endpoint_resolves = false;
  /// Listening takes the kernel's TCP port on the device's interface.
  bool takes_tcp_port = false;
  /// A queue fails to open if the kernel happens to map it at one particular offset, so that offset must be kept taken.
  bool has_bad_queue_offset = false;

  // The rest are for connectionless endpoints.

  /// Its connected endpoints cannot be slept on.
  bool connectionless_only = false;
  /// It opens sockets whenever it is polled, so only a copy can keep them from the programs that this one starts.
  bool opens_sockets_unseen = false;
  /// It is safe only with this variable at 1, as it is in a copy.
  const char* needed_switch = nullptr;
  /// The largest message that the provider sends without asking the receiver first.
  std::size_t packet_size = std::size_t{16} << 10U;
  /// How many packets a runtime may have in flight to one peer.
  std::size_t most_sends_per_peer = 32;
  /// It may have scalable endpoints, so addresses leave room for a receive context.
  bool scalable = false;
  /// It reaches peers on this host through shm, where one that stops can hang us, unless this variable is 0.
  const char* shm_switch = nullptr;
  /// A fabric of the provider's that is passed over.
  std::string_view unusable_fabric;
  /// Whether the device checks keys on every packet, so that rails may use RMA. efa says so of each endpoint, and
  /// at first gave every registration every right.
  enum class checks_keys : std::uint8_t { no, yes, unless_efa_emulates, but_not_rights };
  checks_keys device_checks_keys = checks_keys::no;
  /// A fabric of the provider's on which a write's completion proves nothing, so that it has no rails.
  std::string_view fabric_without_rails;
  /// Anyone who finds an endpoint's port can try keys on it, so only a runtime that admits anyone has rails.
  bool endpoints_admit_anyone = true;
  /// What to do if fi_enable says that an argument is invalid.
  std::string_view remedy_for_enable;
  /// What to check if a peer's packets do not arrive.
  std::string_view remedy_for_silence;
  /// Closing an endpoint with sends outstanding waits for them.
  bool closing_blocks = false;
  /// That wait has no end while a frozen peer has no receive for one of them.
  bool closing_may_never_end = false;
  /// Two endpoints number their messages and deliver them in turn, so once one is lost, or either forgets the other,
  /// none arrives again.
  bool loss_is_final = false;
  /// The prov_errno of a send to an endpoint that has closed, whose loss does not matter.
  int no_such_endpoint = 0;
  /// An error that belongs to no post aborts the process, unless the endpoint has an event queue.
  bool aborts_without_event_queue = false;
  /// fi_cq_strerror has more to say of an error than its code does.
  bool explains_errors = false;
  /// A completion queue may give an fd that only fi_cq_sread can sleep on.
  bool wait_fd_misleads = false;
  /// It pins a packet of this size for each entry of an endpoint's queues.
  std::size_t pinned_per_entry = 0;
  /// Each span of an RMA takes an entry, and a post that runs out of them is refused after some have gone.
  bool refuses_posts_half_way = false;
};

enum class link_form : std::uint8_t { connected, iwarp, connectionless };

/// `library` is fi_version().
quirks quirks_of(std::string_view provider, std::uint32_t library, link_form form) noexcept;

/// Whether the provider runs in cofab's own copy of libfabric. Others may need the registration cache, and two of those
/// in a process would each miss the unmappings that the other hears of.
bool runs_in_a_copy(std::string_view provider) noexcept;

/// Whether a plug-in's file holds such a provider, or a layer over one. They are named as in "libverbs-1.12-fi.so".
bool plug_in_serves_a_copy(std::string_view file) noexcept;

/// Why a provider must not be used at all; empty if it may.
std::string_view objection_to(std::string_view provider) noexcept;

}  // namespace cofab::detail::fabric
