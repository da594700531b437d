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

/// With the provider's own explanation, where it has one.
std::string describe_error(const nic& on, fid_cq& queue, const fi_cq_err_entry& failed);

/// Takes the errors that belong to no post, where the provider needs somewhere to put them. They name no peer, and a
/// session that one has hurt ends by its silence, so they are only logged.
class stray_errors {
 public:
  explicit stray_errors(const nic& on);

  void bind(fid_ep& endpoint);
  /// Call after reading the endpoint's completions, which is when they arise.
  void drain(fid_cq& completions) {
    if (queue_) read_all(completions);
  }

 private:
  void read_all(fid_cq& completions);

  const nic& on_;
  owned<fid_eq> queue_;
  bool warned_ = false;
};

/// For an endpoint with this many entries in its two queues. Each pool is rounded up, by less than an entry.
inline std::size_t pinned_by_provider(const quirks& row, std::size_t entries) noexcept {
  return (entries + 2) * row.pinned_per_entry;
}

/// An offer that was asked for anew, with what cofab had set in the `chosen` one.
info_ptr like_chosen(info_ptr offer, const candidate& chosen);

owned<fid_av> open_address_table(const nic& on, int context_bits);
owned<fid_ep> open_plain_endpoint(const nic& on, fi_info& info, fid_av& addresses, fid_cq& queue, stray_errors& errors);

/// What a peer is told. On IP that is only the port, so that it cannot send our traffic to a third host.
std::vector<std::byte> told_address(const nic& on, fid_ep& endpoint);
/// The provider's form of what a peer at `host` has told.
std::string native_address(const nic& on, fid_ep& ours, std::span<const std::byte> told, const socket_address& host);
fi_addr_t insert_address(fid_av& addresses, const std::string& native);

}  // namespace cofab::detail::fabric
