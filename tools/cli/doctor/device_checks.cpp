// Each RDMA device's state, and what keeps cofab from using it.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include <fmt/ranges.h>
#include <cofab/error.hpp>

#include "cli/doctor/checks.hpp"
#include "cli/doctor/kernel_files.hpp"
#include "cli/doctor/rdma_devices.hpp"
#include "cli/doctor/remedies.hpp"
#include "cli/own_secret.hpp"
#include "fabric/unusable_providers.hpp"
#include "link/interfaces.hpp"

namespace cofab::cli::doctor {
namespace {

using detail::fabric::nic_survey;

constexpr const char* access_remedy =
    "as root, `chmod a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm`, as rdma-core's udev rules do; under "
    "Docker, add `--device /dev/infiniband`";

json describe_port(report& out, const rdma_device& device, const rdma_port& port) {
  const unsigned link_mtu = interface_mtu(port.interface);
  out.show(fmt::format("{} port {}", device.name, port.number),
           fmt::format("{}, {}, MTU {} of {}, {}", port.transport, port.state, port.mtu, port.max_mtu,
                       port.interface.empty() ? "no network interface"
                                              : fmt::format("on {} (MTU {})", port.interface, link_mtu)));
  json gids = json::array();
  for (const rdma_gid& gid : port.gids) {
    gids.push_back({{"index", gid.index}, {"gid", gid.value}, {"type", gid.type}});
    out.show("", fmt::format("GID {}: {} ({})", gid.index, gid.value, gid.type));
  }

  std::vector<std::string> raised;
  for (const auto& [name, count] : port.error_counters) {
    if (count != 0) raised.push_back(fmt::format("{} {}", name, count));
  }
  out.show("", port.error_counters.empty()
                   ? "the driver keeps no error counters"
                   : fmt::format("{} error counters, {} above zero", port.error_counters.size(), raised.size()));
  if (!raised.empty()) {
    out.add(severity::warning,
            fmt::format("{} port {} has counted errors: {}", device.name, port.number, fmt::join(raised, ", ")),
            "they add up from the driver's start, so run this again after some traffic; if they grow, check the "
            "cable, the MTU at both ends, and for RoCE the switches' flow control");
  }
  return {{"port", port.number},
          {"transport", port.transport},
          {"state", port.state},
          {"mtu", port.mtu},
          {"max_mtu", port.max_mtu},
          {"interface", port.interface.empty() ? json() : json(port.interface)},
          {"interface_mtu", link_mtu == 0 ? json() : json(link_mtu)},
          {"gids", gids},
          {"error_counters", port.error_counters}};
}

void diagnose_port(report& out, severity level, const std::string& device, const rdma_port& port) {
  const std::string subject = fmt::format("{} port {}", device, port.number);
  if (port.awaits_subnet_manager) {
    out.add(level, subject + " has a link, but no subnet manager has configured it",
            "start one on a switch or a host of this fabric: `systemctl start opensm`");
  } else if (!port.active) {
    out.add(level, fmt::format("{} is {}", subject, port.state),
            fmt::format("as root, `ip link set {} up`; then check the cable and the switch's port",
                        port.interface.empty() ? "INTERFACE" : port.interface));
  } else if (port.interface.empty()) {
    out.add(level, subject + " has no network interface here, and cofab connects by IP address",
            "for InfiniBand, `modprobe ib_ipoib` and give the interface an address; under Docker, `--network host`");
  } else if (!port.has_address) {
    out.add(level, fmt::format("{} has no IP address on {}, and cofab connects by address", subject, port.interface),
            fmt::format("as root, `ip address add ADDRESS/PREFIX dev {0} && ip link set {0} up`", port.interface));
  }
}

void diagnose_device(report& out, severity level, const rdma_device& device) {
  if (!device.listed) {
    out.show(device.name, "known to the kernel only");
    out.add(level, fmt::format("the kernel has the device {}, but rdma-core does not list it", device.name),
            "install its user-space driver (`apt-get install ibverbs-providers`) and `modprobe ib_uverbs`; under "
            "Docker, add `--device /dev/infiniband`");
  } else if (device.failure != 0) {
    const std::string words = std::generic_category().message(device.failure);
    out.show(device.name, fmt::format("cannot be opened ({})", words));
    out.add(level, fmt::format("the device {} cannot be opened ({})", device.name, words),
            device.failure == EMFILE   ? files_remedy
            : device.failure == ENOMEM ? memlock_remedy
                                       : access_remedy);
  }
  for (const rdma_port& port : device.ports) diagnose_port(out, level, device.name, port);
}

// The kernel takes the higher of an interface's value and that of "all". Unlike arp_ignore, arp_filter needs a routing
// rule for each address, so whoever has set it is taken to have made those.
bool answers_for_others(const std::string& interface) {
  const auto setting = [&interface](const char* name) {
    const std::filesystem::path all = "/proc/sys/net/ipv4/conf";
    return std::max(number_in(all / "all" / name), number_in(all / interface / name));
  };
  const std::uint64_t ignore = setting("arp_ignore");
  return ignore != 1 && ignore != 2 && ignore != 8 && setting("arp_filter") == 0;
}

void diagnose_shared_subnets(report& out, const std::set<std::string>& rdma_interfaces) {
  std::vector<detail::interface_address> all = detail::interface_addresses();
  std::erase_if(all, [](const auto& next) { return next.address.family() != AF_INET || next.loopback; });
  // An address with a label, as in "eth0:1", is its interface's.
  for (detail::interface_address& next : all) next.name = next.name.substr(0, next.name.find(':'));
  std::map<std::string, std::set<std::string>> answered_for;
  for (const detail::interface_address& one : all) {
    for (const detail::interface_address& other : all) {
      if (one.name != other.name && rdma_interfaces.contains(other.name) &&
          one.address.same_subnet(other.address, one.prefix) && answers_for_others(one.name)) {
        answered_for[one.name].insert(other.name);
      }
    }
  }
  for (const auto& [name, others] : answered_for) {
    out.add(
        severity::warning,
        fmt::format("{} is on one subnet with {}, and answers ARP for its address, so rails can land on the wrong NIC",
                    name, fmt::join(others, " and ")),
        "as root, `sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`; or give each NIC a "
        "subnet of its own");
  }
}

void name_hiding_variables(report& out, const rdma_device& unused) {
  for (const auto& [name, value] : detail::fabric::hiding_variables("verbs")) {
    out.add(severity::warning,
            fmt::format("{} is not in use, and {}={:?} limits the devices that verbs offers", unused.name, name, value),
            fmt::format("`unset {}`, and choose NICs with COFAB_NICS", name));
  }
}

// A wheel starts without these, and loads them if it can.
void diagnose_libraries(report& out, severity level) {
  for (const char* name : {"libibverbs.so.1", "librdmacm.so.1"}) {
    if (::dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) continue;
    out.add(level, fmt::format("this host has an RDMA device, but no {}", name),
            "install rdma-core's libraries and drivers: `apt-get install librdmacm1 ibverbs-providers`");
  }
}

void diagnose_connection_manager(report& out, severity level) {
  if (::access("/dev/infiniband/rdma_cm", R_OK | W_OK) == 0) return;
  const int code = errno;
  out.add(
      level,
      fmt::format("/dev/infiniband/rdma_cm, through which every connection is made, cannot be opened ({})",
                  std::generic_category().message(code)),
      code == ENOENT ? "as root, `modprobe rdma_ucm`; under Docker, add `--device /dev/infiniband`" : access_remedy);
}

}  // namespace

void check_devices(report& out, const detail::settings& config, const nic_list& in_use) {
  json& facts = out.section("devices", "RDMA devices") = json::array();
  if (lacks_secret(config) && std::ranges::any_of(in_use, &nic_survey::is_device)) {
    out.add(severity::warning, "there is no secret, so a program's sessions on the RDMA devices would be refused",
            remedy_for(errc::not_admitted));
  }
  const std::vector<rdma_device> devices = rdma_devices();
  if (devices.empty()) {
    out.show("none", "neither rdma-core nor the kernel lists one");
    out.add(config.provider == "verbs" ? severity::problem : severity::note,
            "this host has no RDMA device, so verbs cannot be used",
            "tcp needs none; for RDMA, load the NIC's driver, or as root make a software device: `modprobe rdma_rxe && "
            "rdma link add rxe0 type rxe netdev INTERFACE`");
    return;
  }

  // A spare port without a cable is common. It is a problem when RDMA is wanted and none is left.
  const bool rdma_wanted = config.provider == "verbs" || (config.provider.empty() && config.nics.empty());
  const bool rdma_in_use = std::ranges::any_of(in_use, &nic_survey::is_device);
  const severity level = rdma_wanted && !rdma_in_use ? severity::problem : severity::warning;
  const std::size_t findings_before = out.count(level);
  diagnose_libraries(out, level);
  std::set<std::string> interfaces;
  for (const rdma_device& device : devices) {
    json ports = json::array();
    for (const rdma_port& port : device.ports) {
      ports.push_back(describe_port(out, device, port));
      interfaces.insert(port.interface);
    }
    const bool used =
        std::ranges::any_of(in_use, [&](const nic_survey& nic) { return nic.opened->traits().name == device.name; });
    facts.push_back({{"name", device.name}, {"in_use", used}, {"ports", ports}});
    diagnose_device(out, level, device);
    if (!used && rdma_in_use && config.nics.empty()) name_hiding_variables(out, device);
  }
  diagnose_connection_manager(out, level);
  if (level == severity::problem && out.count(level) == findings_before && !in_use.empty()) {
    std::vector<std::string> steps;
    for (const auto& [name, value] : detail::fabric::hiding_variables("verbs"))
      steps.push_back(fmt::format("`unset {}`", name));
    if (steps.empty()) steps.emplace_back("`FI_LOG_LEVEL=info fi_info -p verbs` gives the provider's own reason");
    out.add(level,
            "the RDMA devices look sound, yet all traffic takes tcp. verbs cannot be used, as " +
                detail::fabric::why_unusable("verbs"),
            fmt::format("{}", fmt::join(steps, "; ")));
  }
  diagnose_shared_subnets(out, interfaces);
}

}  // namespace cofab::cli::doctor
