#include "link/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <bit>
#include <memory>
#include <span>

#include "support/log.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {

namespace {

unsigned bits_in(const socket_address& mask) noexcept {
  const auto bytes = mask.host_bytes();
  int count = 0;
  for (const std::byte next : std::span(bytes).last(mask.family() == AF_INET ? 4 : 16))
    count += std::popcount(std::to_integer<std::uint8_t>(next));
  return static_cast<unsigned>(count);
}

}  // namespace

void raise_errno(std::string_view what) {
  const int code = errno;
  throw error(classify_errno(code), fmt::format("{}: {}", what, std::generic_category().message(code)));
}

std::vector<interface_address> interface_addresses() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    const int code = errno;
    if (code != EAFNOSUPPORT && code != EPERM && code != EACCES)
      raise_errno("the network interfaces could not be listed");
    raise(errc::not_supported,
          "the network interfaces cannot be listed, since this process may not use netlink sockets ({}): allow "
          "AF_NETLINK, as in systemd's RestrictAddressFamilies",
          std::generic_category().message(code));
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(first, &::freeifaddrs);
  std::vector<interface_address> found;
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    const socket_address address(entry->ifa_addr);
    if (address.valid() && (entry->ifa_flags & IFF_UP) != 0) {
      found.push_back({entry->ifa_name, address, (entry->ifa_flags & IFF_LOOPBACK) != 0,
                       (entry->ifa_flags & IFF_RUNNING) != 0, bits_in(socket_address(entry->ifa_netmask))});
    }
  }
  return found;
}

std::string interface_of(const socket_address& address) {
  // Loopback answers for all of 127/8, and lists only one address.
  for (const interface_address& entry : interface_addresses()) {
    if (entry.address.same_host(address) || (entry.loopback && address.is_loopback())) return entry.name;
  }
  return {};
}

socket_address route_source(const socket_address& peer) {
  const unique_fd probe(::socket(peer.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || ::connect(probe.get(), peer.data(), peer.size()) != 0) raise_errno("no route to " + peer.text());
  return socket_address::local_of(probe.get()).with_port(0);
}

std::error_code classify_errno(int code) noexcept {
  switch (code) {
    case ECONNREFUSED: return errc::connection_refused;
    case ETIMEDOUT: return errc::timed_out;
    case ENETUNREACH:
    case EHOSTUNREACH:
    case ENETDOWN:
    case EHOSTDOWN: return errc::unreachable;
    case EADDRINUSE: return errc::address_in_use;
    case EADDRNOTAVAIL:
    case EAFNOSUPPORT:
    case ENODEV:
    case EACCES: return errc::address_not_available;
    case EMFILE:
    case ENFILE:
    case ENOMEM:
    case ENOBUFS: return errc::out_of_resources;
    default: return errc::fabric_failure;
  }
}

}  // namespace cofab::detail
