// This host's network interfaces and routes.
#pragma once

#include <system_error>

#include "link/address.hpp"

namespace cofab::detail {

struct interface_address {
  std::string name;
  socket_address address;
  bool loopback = false;
  bool has_carrier = true;
  unsigned prefix = 0;  // The bits of its subnet.
};

/// Of the interfaces that are up.
std::vector<interface_address> interface_addresses();

/// Empty if no interface has the address.
std::string interface_of(const socket_address& address);

/// The local address that traffic to `peer` would leave from. Nothing is sent. Throws cofab::error.
socket_address route_source(const socket_address& peer);

/// The code for a system or provider error number.
std::error_code classify_errno(int code) noexcept;
/// Throws cofab::error for `errno`.
[[noreturn]] void raise_errno(std::string_view what);

}  // namespace cofab::detail
