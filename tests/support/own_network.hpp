#pragma once

#include <string>
#include <vector>

namespace test {

/// For a test that changes the firewall or needs a fixed port. Returns true inside the guest, or inside a network
/// namespace made for the test. Anywhere else it runs the test again in such a namespace, or skips it, and returns
/// false.
bool in_own_network();

/// The same, on the near host of tools/two-hosts.
bool on_two_hosts(std::vector<std::string> rates);

}  // namespace test
