#include "support/own_network.hpp"

#include <unistd.h>

#include <algorithm>

#include "programs.hpp"
#include "support/environment.hpp"
#include "support/process.hpp"

namespace test {
namespace {

bool run_again_under(const std::vector<std::string>& wrapper) {
  if (!variable("COFAB_TEST_OWN_NETWORK").empty()) return true;
  const scoped_variable tools("PATH", variable("PATH") + ":/usr/sbin:/sbin");
  const auto isolated = [&wrapper](std::initializer_list<std::string> command) {
    std::vector<std::string> whole = wrapper;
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

}  // namespace

bool in_own_network() {
  std::vector<std::string> wrapper{"unshare", "--net", "sh", "-c", R"(ip link set lo up && exec "$@")", "sh"};
  if (::getuid() != 0) wrapper.insert(wrapper.begin() + 1, "--map-root-user");
  return emulated() || run_again_under(wrapper);
}

bool on_two_hosts(std::vector<std::string> rates) {
  rates.insert(rates.begin(), TWO_HOSTS_TOOL);
  rates.emplace_back("--");
  return run_again_under(rates);
}

}  // namespace test
