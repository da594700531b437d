// What a shared endpoint and a rail's own have in common.
#pragma once

#include "fabric/nic.hpp"

namespace cofab::detail::fabric {

/// Everything here throws cofab::error.
struct waitable_queue {
  waitable_queue(const nic& on, std::size_t size, bool may_wait);

  owned<fid_cq> queue;
  int wait_fd = -1;  // Negative if it cannot be slept on.
};

owned<fid_av> open_address_table(const nic& on, int context_bits);
owned<fid_ep> open_plain_endpoint(const nic& on, fi_info& info, fid_av& addresses, fid_cq& queue);

/// What a peer is told. On IP that is only the port, so that it cannot send our traffic to a third host.
std::vector<std::byte> told_address(const nic& on, fid_ep& endpoint);
/// The provider's form of what a peer at `host` has told.
std::string native_address(const nic& on, fid_ep& ours, std::span<const std::byte> told, const socket_address& host);
fi_addr_t insert_address(fid_av& addresses, const std::string& native);

}  // namespace cofab::detail::fabric
