#include "support/own_network.hpp"

#include <unistd.h>

#include <algorithm>

#include "support/environment.hpp"
#include "support/process.hpp"

bool test::in_own_network() {
  if (emulated() || !variable("COFAB_TEST_OWN_NETWORK").empty()) return true;
  const scoped_variable tools("PATH", variable("PATH") + ":/usr/sbin:/sbin");
  const auto isolated = [](std::initializer_list<std::string> command) {
    std::vector<std::string> whole{"unshare", "--net", "sh", "-c", R"(ip link set lo up && exec "$@")", "sh"};
    if (::getuid() != 0) whole.insert(whole.begin() + 1, "--map-root-user");
    whole.insert(whole.end(), command);
    return run_program(whole);
  };
  if (host() != "127.0.0.1" || isolated({"nft", "list", "ruleset"}).status != 0) {
    skip("needs loopback, ip, nft and the right to make a network namespace");
    return false;
  }
  std::string filter = doctest::getContextOptions()->currentTest->m_name;
  std::ranges::replace(filter, ',', '?');
  const scoped_variable inside("COFAB_TEST_OWN_NETWORK", "1");
  const outcome inner = isolated({process::in_role("").front(), "--test-case=" + filter});
  CHECK_MESSAGE((inner.status == 0 && contains(inner.output, "1 passed, 0 failed, 0 skipped")), inner.output);
  return false;
}
