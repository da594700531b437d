#include "fabric/provider_table.hpp"

#include <rdma/fabric.h>

namespace cofab::detail::fabric {
namespace {

// On verbs and efa, each post and each read of a queue then takes the domain's one mutex, even if it finds nothing.
bool locks_whole_domain(std::uint32_t library) noexcept { return library >= FI_VERSION(1, 19); }

// Tests: "a write in flight cannot land after async_revoke", "a refused write never reports success",
// "half a handshake stalls nobody".
quirks tcp() noexcept {
  quirks row;
  row.write_needs_fence = false;  // FI_DELIVERY_COMPLETE waits for the target to have accepted the bytes.
  row.guard_accepts = true;       // fi_eq_read blocks on a client that withholds its connection data.
  return row;
}

// Tests: "a read that times out half received leaves memory and queues intact", "with no spin, no wake-up is lost".
quirks tcp_before_1_18() noexcept {
  quirks row = tcp();
  // Each read visits every endpoint of the queue, and each queue costs 400 KiB.
  row.links_per_queue = 32;
  row.links_without_epoll = 4;  // epoll adds a fifth to a round trip, and poll() as much for every 30 sockets.
  row.signals_each_completion = true;
  row.break_socket_before_close = true;  // Otherwise the reply's record is freed twice, which corrupts the queue.
  return row;
}

// Tests: "an idle runtime sleeps" and "with no spin, no wake-up is lost", on libfabric 2.
quirks tcp_from_1_18() noexcept {
  quirks row = tcp();
  // Every queue of a domain watches all of its sockets, so a second queue would wake for the first one's traffic.
  row.links_per_queue = SIZE_MAX;
  row.threads_share_domain = false;
  row.events_follow_data = true;
  return row;
}

// Tests, in the Soft-RoCE guest: "two devices ...", "the device itself refuses ...", "atomics ...",
// "threads: a revocation on one thread ...", "a rejected request ...", "a path that is silent ...", "what needs a copy
// ...".
quirks verbs(std::uint32_t library) noexcept {
  quirks row;
  row.domain_per_device = true;
  row.target_moves_data = row.posting_copies = row.replies_go_first = false;
  row.write_needs_fence = false;       // The completion is the target NIC's acknowledgement,
  row.write_needs_flush = true;        // and only this queue pair's later operations are ordered behind the bytes.
  row.revocation_needs_fence = false;  // Deregistering stops the NIC.
  row.caches_registrations = row.writers_get_atomics = row.resends_late = true;
  row.takes_dmabufs = true;  // "direct: ...", in tests/gpu.
  row.rejection_leaks = library < FI_VERSION(1, 21);
  row.threads_share_domain = !locks_whole_domain(library);
  row.endpoint_resolves = library < FI_VERSION(1, 21);  // rdma_resolve_addr, for up to 2 s.
  row.shutdown_outlives_endpoint = true;                // 2.6 removes its events, and only then meets its failed posts.
  row.native_atomics = library >= FI_VERSION(2, 2);     // Before that it sends the operand's address.
  return row;
}

// Tests, in the Soft-iWARP guest: "a refused write never reports success", "a read-only region ...",
// "connecting to a closed port ...", "a wildcard listener ...", "a peer cut off silently ...", "ten thousand sessions
// ...".
quirks verbs_on_iwarp(std::uint32_t library) noexcept {
  quirks row = verbs(library);
  row.write_needs_fence = true;  // A write completes once it is handed to TCP, even with a bad key.
  row.write_needs_flush = false;
  row.read_sink_is_writable = true;  // A read's reply is a write, so the provider adds that right.
  row.native_atomics = false;        // Advertised, but refused with EAGAIN for ever.
  row.event_queue_per_dial = true;   // A refusal is a bare -ECONNREFUSED from fi_eq_read.
  row.takes_tcp_port = true;
  row.resends_late = row.takes_dmabufs = false;
  row.links_per_queue = 1;  // Closing an endpoint in the middle of a send corrupts its queue, and with it the others'.
  row.has_bad_queue_offset = true;  // Soft-iWARP's library takes offset 0x90000 for an error, and fi_enable fails.
  return row;
}

// Tests: the suite with COFAB_ENDPOINTS=connectionless, on both versions, and "half a request to the endpoint ...".
quirks tcp_connectionless(bool layered, std::uint32_t library) noexcept {
  quirks row;
  row.threads_share_domain = library < FI_VERSION(1, 18);
  row.guard_accepts = row.opens_sockets_unseen = true;
  if (!layered) row.packet_size = std::size_t{64} << 10U;
  return row;
}

quirks with_rails(quirks::checks_keys when) noexcept {
  quirks row;
  row.domain_per_device = row.caches_registrations = true;
  row.device_checks_keys = when;
  row.target_moves_data = row.posting_copies = row.replies_go_first = false;
  row.write_needs_fence = row.revocation_needs_fence = false;
  return row;
}

// Tests: the suite with COFAB_PROVIDER="verbs;ofi_rxm", in the Soft-RoCE guest.
quirks verbs_connectionless(std::uint32_t library) noexcept {
  quirks row = with_rails(quirks::checks_keys::yes);
  row.threads_share_domain = !locks_whole_domain(library);
  row.writers_get_atomics = row.resends_late = row.takes_dmabufs = true;
  row.needed_switch = "FI_OFI_RXM_USE_SRX";
  row.fabric_without_rails = "Ethernet-iWARP";
  row.write_needs_flush = true;
  row.remedy_for_enable =
      "the completion queue is sized for more peers than the device allows; set FI_UNIVERSE_SIZE to the number of "
      "peers, such as 16";
  return row;
}

// Tests: "a scalable endpoint ...".
quirks sockets() noexcept {
  quirks row;
  row.connectionless_only = true;  // It gives an fd only with a thread of its own that spins.
  row.scalable = row.opens_sockets_unseen = true;
  // It peeks for a whole header. If TCP's window closes in the middle of one, the unread part can keep it closed for
  // ever. A send completes once it has been read, so one at a time never fills the window.
  // Test: "many sessions stuck on a stopped peer hold up no other on a scalable endpoint".
  row.most_sends_per_peer = 1;
  return row;
}

// From other providers' manuals, and not tested.
quirks untested_device() noexcept {
  quirks row;
  row.domain_per_device = row.scalable = true;
  return row;
}

// Tests, on a stand-in for the device: the suite, and tests/efa/provider_test.cpp, which has one for each of these.
quirks efa(std::uint32_t library) noexcept {
  const bool before_2_5 = library < FI_VERSION(2, 5);
  quirks row = with_rails(before_2_5 ? quirks::checks_keys::but_not_rights : quirks::checks_keys::unless_efa_emulates);
  // One datagram. A message of several can fail once for each, and holds a receive for ever if its sender dies.
  row.packet_size = std::size_t{8} << 10U;
  row.pinned_per_entry = std::size_t{9} << 10U;
  row.aborts_without_event_queue = row.explains_errors = true;
  row.wait_fd_misleads = true;  // From 2.5.
  row.refuses_posts_half_way = row.loss_is_final = true;
  row.no_such_endpoint = 9;
  row.closing_blocks = row.closing_may_never_end = before_2_5;
  row.threads_share_domain = !locks_whole_domain(library);
  row.endpoints_admit_anyone = false;  // A packet must carry the endpoint's random Q_Key.
  row.shm_switch = "FI_EFA_ENABLE_SHM_TRANSFER";
  row.unusable_fabric = "efa-direct";  // It has no buffers for a message that finds no receive.
  return row;
}

// From fi_cxi(7) and its source. Tests, on a stand-in: "on a provider with cxi's name and habits ...".
quirks cxi() noexcept {
  quirks row = untested_device();
  row.scalable = false;       // It names receive contexts, yet allows no bits for them.
  row.closing_blocks = true;  // For up to 3 s.
  row.remedy_for_silence =
      "on Slingshot both ends must be on one VNI, and a launcher gives each job its own: give both the same "
      "options::auth_key or COFAB_AUTH_KEY";
  return row;
}

}  // namespace

quirks quirks_of(std::string_view provider, std::uint32_t library, link_form form) noexcept {
  if (provider == "sockets") return sockets();
  if (form == link_form::connectionless) {
    if (provider.starts_with("tcp")) return tcp_connectionless(provider != "tcp", library);
    if (provider.starts_with("verbs")) return verbs_connectionless(library);
    return provider == "efa" ? efa(library) : provider == "cxi" ? cxi() : untested_device();
  }
  if (provider == "tcp") return library < FI_VERSION(1, 18) ? tcp_before_1_18() : tcp_from_1_18();
  if (provider == "verbs") return form == link_form::iwarp ? verbs_on_iwarp(library) : verbs(library);
  return {};
}

bool runs_in_a_copy(std::string_view provider) noexcept {
  return provider.starts_with("tcp") || provider.starts_with("verbs") || provider == "sockets";
}

bool plug_in_serves_a_copy(std::string_view file) noexcept {
  if (file.starts_with("lib")) file.remove_prefix(3);
  const std::string_view provider = file.substr(0, file.find('-'));
  return provider == "rxm" || runs_in_a_copy(provider);
}

std::string_view objection_to(std::string_view provider) noexcept {
  if (provider == "net" || provider.starts_with("net;"))
    return "its file descriptors stay readable while idle, and it can report one read twice";
  if (provider == "udp" || provider.ends_with("ofi_rxd"))
    return "it resends lost datagrams only while it is polled, so a runtime could never sleep";
  return {};
}

}  // namespace cofab::detail::fabric
