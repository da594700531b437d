#pragma once

#include <filesystem>

#include "link/interfaces.hpp"

namespace cofab::detail::launcher {

/// Where the kernel describes the interfaces and their routes.
struct host_description {
  std::filesystem::path interfaces = "/sys/class/net";
  std::filesystem::path routes = "/proc/thread-self/net/route";
};

/// Those that the other ranks might dial, likeliest first. Names play no part, since they differ from host to host.
std::vector<interface_address> rank_addresses(std::vector<interface_address> found, bool on_one_host,
                                              const host_description& host = {});

}  // namespace cofab::detail::launcher
