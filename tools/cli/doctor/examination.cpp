#include "cli/doctor/examination.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <cofab/error.hpp>

#include "cli/doctor/checks.hpp"
#include "cli/doctor/promises.hpp"
#include "cli/doctor/remedies.hpp"
#include "cli/doctor/self_test.hpp"
#include "cli/own_secret.hpp"
#include "cuda/gpus.hpp"

namespace cofab::cli::doctor {
namespace {

/// A check that fails is one more problem, and the rest still run.
void guarded(report& out, const std::function<void()>& check) {
  try {
    check();
  } catch (const interrupted&) {
    throw;
  } catch (const std::exception& failure) {
    out.add_failure(failure);
  }
}

/// Loopback and one address of each device, so that nothing leaves this host.
std::vector<std::string> own_addresses(const nic_list& nics) {
  const auto rank = [](const detail::socket_address& address) {
    return address.family() == AF_INET ? 0 : address.text().starts_with("[fe80:") ? 2 : 1;
  };
  std::vector<std::string> addresses;
  for (const detail::fabric::nic_survey& nic : nics) {
    if (nic.serves_loopback) {
      addresses.emplace_back("127.0.0.1:0");
    } else if (!nic.addresses.empty()) {
      addresses.push_back(std::ranges::min(nic.addresses, {}, rank).with_port(0).text());
    }
  }
  return addresses;
}

std::string remedy_for_test(const test_result& result, bool local) {
  if (result.damaged) {
    return "trust no data on this path: check that both hosts and every switch have the same MTU, look for growing "
           "error counters, and compare with `--provider tcp` to tell the NIC from the network";
  }
  if (local && result.code == errc::peer_busy) return remedy_for(errc::limit_reached);
  if (local && result.code == errc::unreachable) return "a host reaches itself through loopback: `ip link set lo up`";
  constexpr std::size_t smallest_mtu = 256;
  const bool stalled = result.code == std::errc::timed_out || result.code == std::errc::connection_reset;
  if (stalled && result.failed_size >= smallest_mtu) {
    return "smaller sizes passed, so unless the peer stopped, the path drops large packets: give both hosts and every "
           "switch the same MTU (`ip link set INTERFACE mtu BYTES`), and check it with `ping -M do -s BYTES-28 HOST`";
  }
  return remedy_for(result.code);
}

// A transfer falls back to frames, so passing says nothing of the rails.
void describe_rails(report& out, json& facts, const std::vector<rail_status>& rails) {
  constexpr std::array names{"idle", "connecting", "open", "failed", "refused"};
  facts = json::array();
  for (const rail_status& next : rails) {
    const char* const state = names.at(static_cast<std::size_t>(next.state));
    facts.push_back({{"local", next.local_address},
                     {"peer", next.peer_address},
                     {"state", state},
                     {"bytes", next.bytes},
                     {"reason", next.reason}});
    const std::string pair = next.local_address.empty()
                                 ? "to " + next.peer_address
                                 : fmt::format("from {} to {}", next.local_address, next.peer_address);
    const std::string detail = next.reason.empty() ? bytes_text(next.bytes) + " moved" : next.reason;
    out.show("rail", fmt::format("{}: {}, {}", pair, state, detail));
    if (next.state != rail_status::state_type::failed) continue;
    out.add(severity::warning, fmt::format("the rail {} failed: {}", pair, next.reason),
            "check the link, and that a firewall lets further connections reach the listener's port at that address");
  }
}

void describe(report& out, json& facts, const test_result& result, bool local) {
  const bool passed = result.failure.empty();
  facts.push_back({{"address", result.address},
                   {"provider", result.provider.empty() ? json() : json(result.provider)},
                   {"passed", passed},
                   {"sizes", result.sizes}});
  const std::string address = fmt::format("{:?}", result.address.substr(0, 300));
  const std::string_view label = std::string_view(address).substr(1, address.size() - 2);
  if (!passed) {
    out.show(label, painted("failed", tone::bad));
    out.add(severity::problem, fmt::format("the self-test with {} failed while {}", address, result.failure),
            remedy_for_test(result, local));
    return;
  }
  out.show(label, fmt::format("{} on {}: messages, reads and writes of {} sizes arrived intact",
                              painted("passed", tone::good), result.provider, result.sizes.size()));
  describe_rails(out, facts.back()["rails"], result.rails);
}

struct host_state {
  bool can_test;
  std::vector<std::string> addresses;
};

host_state check_host(report& out, const options& given) {
  const detail::settings config = check_settings(out, given);
  bool can_test = out.count(severity::problem) == 0;
  check_files(out);
  can_test = check_event_loop(out, config) && can_test;
  guarded(out, [&] { check_providers(out, config); });

  nic_list nics;
  bool memory_works = false;
  guarded(out, [&] { nics = check_nics(out, config); });
  guarded(out, [&] { check_devices(out, config, nics); });
  guarded(out, [&] { memory_works = check_memory(out, config, nics); });
  return {can_test && memory_works, own_addresses(nics)};
}

void qualify_path(report& out, const options& chosen, const std::string& address, bool local, std::optional<int> gpu) {
  const options given = local ? with_own_secret(chosen) : admitting_anyone(chosen);
  const std::unique_ptr<local_server> server = local ? std::make_unique<local_server>(given, address) : nullptr;
  const std::string peer = local ? server->address() : address;
  const test_result sizes = test_against(given, peer);
  json& facts = out.section("check", fmt::format("Promises with {:?}{}", peer.substr(0, 300),
                                                 sizes.provider.empty() ? "" : ", on " + sizes.provider));
  facts = {{"peer", peer}, {"provider", sizes.provider}, {"promises", json::array()}, {"peer_host", json()}};
  if (sizes.provider.empty())
    return out.add(severity::problem, "it failed while " + sizes.failure, remedy_for_test(sizes, local));
  add_row(out, facts["promises"], "sizes",
          fmt::format("messages, reads and writes of {} sizes arrived intact", sizes.sizes.size()), sizes.failure);
  json peer_host = try_promises(out, facts["promises"], with_test_limits(given), peer, gpu);
  facts["peer_host"] = std::move(peer_host);
}

}  // namespace

bool qualify(const console& to, const options& given, const std::optional<std::string>& peer, std::optional<int> gpu) {
  if (gpu) detail::cuda::open_gpu(*gpu);  // A GPU that is missing says nothing of the fabric.
  report out(to);
  out.set_quiet(true);
  const host_state host = check_host(out, given);
  guarded(out, [&] { out.section("host", "") = describe_host(); });
  out.set_quiet(false);
  if (host.can_test && !peer && host.addresses.empty()) {
    out.add(severity::problem, "COFAB_NICS names neither loopback nor an RDMA device", "add lo to it, or name a peer");
  } else if (host.can_test) {
    guarded(out, [&] { qualify_path(out, given, peer ? *peer : host.addresses.front(), !peer, gpu); });
  }
  out.finish();
  return out.count(severity::problem) == 0;
}

bool examine(const console& to, const options& given, const std::optional<std::string>& peer) {
  report out(to);
  const host_state host = check_host(out, given);
  const std::vector<std::string>& addresses = host.addresses;
  if (host.can_test) guarded(out, [&] { check_gpus(out, given); });

  json& facts = out.section("self_tests", "Self-test") = json::array();
  if (!host.can_test) {
    out.show("not run", "the problems below come first");
  } else if (!peer && addresses.empty()) {
    out.show("not run", "there is no address to test on");
    out.add(severity::warning, "the self-test did not run: COFAB_NICS names neither loopback nor an RDMA device",
            "add lo to COFAB_NICS, or name a peer that runs `cofab doctor --listen HOST:PORT`");
  } else {
    guarded(out, [&] {
      if (peer) return describe(out, facts, test_against(admitting_anyone(given), *peer), false);
      for (const test_result& result : test_locally(with_own_secret(given), addresses))
        describe(out, facts, result, true);
    });
    if (facts.empty()) out.show("not run", "a runtime cannot start");
  }
  out.finish();
  return out.count(severity::problem) == 0;
}

void listen(const console& to, const options& given, const std::string& address) {
  const auto listening = [&to](const std::string& bound) {
    print_line(to.json ? json_text({{"listening", bound}}) : fmt::format("listening on {} until Ctrl-C", bound));
  };
  const auto served = [&to](const std::string& client, const std::string& failure) {
    if (to.json)
      return print_line(json_text({{"client", client}, {"failure", failure.empty() ? json() : json(failure)}}));
    print_line(fmt::format("{}: {}", client, failure.empty() ? "all that it sent arrived intact" : failure));
  };
  serve_tests(admitting_anyone(given), address, {listening, served});
}

}  // namespace cofab::cli::doctor
