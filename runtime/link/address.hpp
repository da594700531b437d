#pragma once

#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cofab::detail {

/// An IPv4 or IPv6 address with its port.
class socket_address {
 public:
  socket_address() = default;
  /// Any other family gives an address that is not `valid`.
  explicit socket_address(const void* raw) noexcept;

  /// From the 16 bytes of an IPv6 address, or of an IPv4 one in its mapped form.
  static socket_address from_bytes(const std::array<std::byte, 16>& host) noexcept;
  [[nodiscard]] std::array<std::byte, 16> host_bytes() const noexcept;

  static socket_address local_of(int socket) noexcept;
  static socket_address peer_of(int socket) noexcept;

  [[nodiscard]] bool valid() const noexcept { return family() != AF_UNSPEC; }
  [[nodiscard]] int family() const noexcept { return storage_.any.sa_family; }
  [[nodiscard]] const sockaddr* data() const noexcept { return &storage_.any; }
  [[nodiscard]] socklen_t size() const noexcept {
    return family() == AF_INET ? sizeof storage_.v4 : sizeof storage_.v6;
  }

  [[nodiscard]] std::uint16_t port() const noexcept { return ntohs(storage_.v4.sin_port); }
  [[nodiscard]] socket_address with_port(std::uint16_t port) const noexcept;
  /// The IPv4 address, if this is one in its IPv6-mapped form.
  [[nodiscard]] socket_address unmapped() const noexcept;
  [[nodiscard]] bool is_wildcard() const noexcept;
  [[nodiscard]] bool is_loopback() const noexcept {
    const in6_addr host = as_v6();
    return IN6_IS_ADDR_LOOPBACK(&host) || (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET);
  }
  [[nodiscard]] bool is_link_local() const noexcept {
    return family() == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&storage_.v6.sin6_addr);
  }
  /// An IPv4 address and its IPv6-mapped form are the same host.
  [[nodiscard]] bool same_host(const socket_address& other) const noexcept;
  /// Whether the hosts agree in their first `prefix` bits.
  [[nodiscard]] bool same_subnet(const socket_address& other, unsigned prefix) const noexcept;
  bool operator==(const socket_address& other) const noexcept { return same_host(other) && port() == other.port(); }

  /// "host:port" or "[v6]:port".
  [[nodiscard]] std::string text() const;
  /// Empty unless it is valid.
  [[nodiscard]] std::string host() const;

 private:
  [[nodiscard]] in6_addr as_v6() const noexcept;

  union {
    sockaddr_in6 v6;
    sockaddr_in v4;
    sockaddr any;
  } storage_{};
};

struct host_and_port {
  std::string host;
  std::uint16_t port = 0;
};

/// Throws errc::invalid_address.
host_and_port split_address(std::string_view address);

/// Never blocks.
std::optional<socket_address> numeric_address(const host_and_port& address);

/// May block on the name service. Throws errc::host_not_found.
std::vector<socket_address> resolve_address(const host_and_port& address);

}  // namespace cofab::detail

template <>
struct fmt::formatter<cofab::detail::socket_address> : formatter<std::string_view> {
  auto format(const cofab::detail::socket_address& address, format_context& out) const {
    return formatter<std::string_view>::format(address.text(), out);
  }
};
