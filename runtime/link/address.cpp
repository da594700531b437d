#include "link/address.hpp"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <memory>

#include "support/log.hpp"
#include "support/text.hpp"

namespace cofab::detail {
namespace {

socket_address name_of(int socket, int (*query)(int, sockaddr*, socklen_t*)) noexcept {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  return query(socket, reinterpret_cast<sockaddr*>(&storage), &size) == 0 ? socket_address(&storage) : socket_address();
}

int look_up(const host_and_port& address, int flags, std::vector<socket_address>& found) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int problem = ::getaddrinfo(address.host.c_str(), nullptr, &hints, &first)) return problem;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(first, &::freeaddrinfo);
  for (const addrinfo* entry = first; entry; entry = entry->ai_next) {
    const socket_address candidate = socket_address(entry->ai_addr).with_port(address.port);
    if (std::ranges::find(found, candidate) == found.end()) found.push_back(candidate);
  }
  return 0;
}

}  // namespace

socket_address::socket_address(const void* raw) noexcept {
  if (!raw) return;
  const int family = static_cast<const sockaddr*>(raw)->sa_family;
  if (family == AF_INET) std::memcpy(&storage_, raw, sizeof storage_.v4);
  if (family == AF_INET6) std::memcpy(&storage_, raw, sizeof storage_.v6);
}

socket_address socket_address::local_of(int socket) noexcept { return name_of(socket, &::getsockname); }
socket_address socket_address::peer_of(int socket) noexcept { return name_of(socket, &::getpeername); }

socket_address socket_address::with_port(std::uint16_t port) const noexcept {
  socket_address copy = *this;
  copy.storage_.v4.sin_port = htons(port);  // Both families keep it in the same place.
  return copy;
}

socket_address socket_address::unmapped() const noexcept {
  if (family() != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&storage_.v6.sin6_addr)) return *this;
  const sockaddr_in plain{AF_INET, storage_.v6.sin6_port, {storage_.v6.sin6_addr.s6_addr32[3]}, {}};
  return socket_address(&plain);
}

in6_addr socket_address::as_v6() const noexcept {
  if (family() != AF_INET) return storage_.v6.sin6_addr;
  in6_addr mapped{};
  mapped.s6_addr16[5] = 0xffff;
  mapped.s6_addr32[3] = storage_.v4.sin_addr.s_addr;
  return mapped;
}

bool socket_address::is_wildcard() const noexcept {
  return family() == AF_INET ? storage_.v4.sin_addr.s_addr == 0 : IN6_IS_ADDR_UNSPECIFIED(&storage_.v6.sin6_addr);
}

bool socket_address::same_host(const socket_address& other) const noexcept {
  const in6_addr ours = as_v6();
  const in6_addr theirs = other.as_v6();
  return valid() && other.valid() && IN6_ARE_ADDR_EQUAL(&ours, &theirs);
}

socket_address socket_address::from_bytes(const std::array<std::byte, 16>& host) noexcept {
  const sockaddr_in6 raw{AF_INET6, 0, 0, std::bit_cast<in6_addr>(host), 0};
  return socket_address(&raw).unmapped();
}

std::array<std::byte, 16> socket_address::host_bytes() const noexcept {
  return std::bit_cast<std::array<std::byte, 16>>(as_v6());
}

bool socket_address::same_subnet(const socket_address& other, unsigned prefix) const noexcept {
  const auto ours = host_bytes();
  const auto theirs = other.host_bytes();
  const auto [here, there] = std::ranges::mismatch(ours, theirs);
  if (here == ours.end()) return true;
  const auto equal_bits = (8 * (here - ours.begin())) + std::countl_zero(std::to_integer<std::uint8_t>(*here ^ *there));
  return equal_bits >= prefix + (family() == AF_INET ? 96 : 0);
}

std::string socket_address::host() const {
  std::array<char, NI_MAXHOST> name{};
  return ::getnameinfo(data(), size(), name.data(), name.size(), nullptr, 0, NI_NUMERICHOST) == 0 ? name.data() : "";
}

std::string socket_address::text() const {
  if (!valid()) return "unknown";
  return family() == AF_INET ? fmt::format("{}:{}", host(), port()) : fmt::format("[{}]:{}", host(), port());
}

host_and_port split_address(std::string_view address) {
  const auto refuse = [address](std::string_view cause) {
    raise(errc::invalid_address, R"(the address {:?} {}: write host:port or [v6]:port, as in "127.0.0.1:7471")",
          address.substr(0, 300), cause);
  };
  const std::string_view text = trimmed(address);
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) refuse("has no port");

  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (host.empty() || host == "*") refuse("has no host (the wildcards are 0.0.0.0 and [::])");
  if (host.size() > 255) refuse("has a host name longer than 255 characters");
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view(".-_:%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!std::ranges::all_of(host, allowed)) refuse("has a character that no host name has");
  if (!bracketed && host.find(':') != std::string_view::npos) refuse("has an IPv6 host without brackets");

  host_and_port parts{std::string(host)};
  const std::string_view port = text.substr(colon + 1);
  const auto [end, problem] = std::from_chars(port.data(), port.data() + port.size(), parts.port);
  if (problem != std::errc{} || end != port.data() + port.size()) refuse("has a port that is not a number up to 65535");
  const std::optional<socket_address> numeric = bracketed ? numeric_address(parts) : std::nullopt;
  if (bracketed && !numeric) refuse("has brackets around what is not an IPv6 address");
  if (numeric && numeric->is_link_local() && parts.host.find('%') == std::string::npos)
    refuse("is link-local, and names no interface as [fe80::1%eth0]:7471 does");
  return parts;
}

std::optional<socket_address> numeric_address(const host_and_port& address) {
  std::vector<socket_address> found;
  if (look_up(address, AI_NUMERICHOST, found) != 0) return std::nullopt;
  return found.front();
}

std::vector<socket_address> resolve_address(const host_and_port& address) {
  std::vector<socket_address> found;
  if (const int problem = look_up(address, 0, found)) {
    raise(errc::host_not_found, "the host {:?} did not resolve ({}): check the name, or use a numeric address",
          address.host, ::gai_strerror(problem));
  }
  return found;
}

}  // namespace cofab::detail
