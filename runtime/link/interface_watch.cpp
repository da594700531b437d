#include "link/interface_watch.hpp"

#include <linux/netlink.h>
#include <linux/rtnetlink.h>

#include "support/log.hpp"

namespace cofab::detail {

interface_watch::interface_watch(loop& owner)
    : poller(owner, {}), socket_(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE)) {
  const sockaddr_nl groups{AF_NETLINK, 0, 0, RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
  if (!socket_ || ::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0)
    raise_errno("the network interfaces cannot be watched");
  watch(socket_.get());
}

// The reports are only a signal, so it does not matter if some overflowed.
bool interface_watch::poll() {
  bool changed = false;
  while (::recv(socket_.get(), nullptr, 0, MSG_TRUNC) >= 0 || errno == ENOBUFS) changed = true;
  if (!changed) return false;
  try {
    const std::vector<interface_address> now = interface_addresses();
    for (observer& next : observers_) next.on_interfaces(now);
  } catch (const std::exception& failure) {
    log(log_level::debug, "a change to the interfaces was missed: {}", failure.what());
  }
  return true;
}

}  // namespace cofab::detail
