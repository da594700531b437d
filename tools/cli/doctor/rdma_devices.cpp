#include "cli/doctor/rdma_devices.hpp"

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>

#include <fmt/ranges.h>

#include "cli/doctor/kernel_files.hpp"
#include "link/interfaces.hpp"
#include "support/unique_fd.hpp"

namespace cofab::cli::doctor {
namespace {

namespace fs = std::filesystem;

// Each driver names its own counters, and nothing marks those that count faults.
bool counts_errors(std::string_view counter) {
  constexpr std::array words{"err", "discard", "drop",     "downed",  "out_of", "duplicate",
                             "rnr", "retrans", "exceeded", "timeout", "nak"};
  return std::ranges::any_of(words, [counter](const char* word) { return counter.find(word) != counter.npos; });
}

std::map<std::string, std::uint64_t> error_counters(const fs::path& port) {
  std::map<std::string, std::uint64_t> found;
  for (const char* group : {"counters", "hw_counters"}) {
    for (const std::string& name : names_in(port / group)) {
      if (counts_errors(name)) found[name] = number_in(port / group / name);
    }
  }
  return found;
}

// An iWARP GID starts with its interface's MAC address, and older kernels give no other link between the two.
void add_interfaces_with_mac(const ibv_gid& gid, std::vector<std::string>& interfaces) {
  const std::string mac = fmt::format("{:02x}", fmt::join(std::span(gid.raw).first<6>(), ":"));
  for (const std::string& name : names_in("/sys/class/net")) {
    if (name != "lo" && line_of(fs::path("/sys/class/net") / name / "address") == mac) interfaces.push_back(name);
  }
}

/// Returns the interfaces that the GIDs belong to.
std::vector<std::string> read_gids(ibv_context& device, int table_size, rdma_port& port) {
  std::vector<std::string> interfaces;
  for (int index = 0; index < table_size; ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(&device, port.number, static_cast<std::uint32_t>(index), &entry, 0) != 0) continue;
    std::array<char, INET6_ADDRSTRLEN> text{};
    ::inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
    const bool roce = port.transport == "RoCE";
    const char* const version = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? " v2" : " v1";
    port.gids.push_back({entry.gid_index, text.data(), port.transport + (roce ? version : "")});
    std::array<char, IF_NAMESIZE> name{};
    if (::if_indextoname(entry.ndev_ifindex, name.data())) interfaces.emplace_back(name.data());
    if (port.transport == "iWARP") add_interfaces_with_mac(entry.gid, interfaces);
  }
  return interfaces;
}

// An InfiniBand GID names no interface, and a RoCE port that is down has no GID.
void add_interfaces_beside(const fs::path& device, unsigned port, std::vector<std::string>& interfaces) {
  for (const std::string& name : names_in(device / "device/net")) {
    if (number_in(device / "device/net" / name / "dev_port") + 1 == port) interfaces.push_back(name);
  }
  if (std::string parent = line_of(device / "parent"); !parent.empty()) interfaces.push_back(std::move(parent));
}

// The kernel gives every interface a link-local address, which no user would name.
bool has_address(const std::string& interface) {
  return std::ranges::any_of(detail::interface_addresses(), [&](const detail::interface_address& entry) {
    return entry.name == interface && !entry.address.text().starts_with("[fe80:");
  });
}

rdma_port describe_port(ibv_context& device, unsigned number, const ibv_port_attr& seen) {
  const auto bytes = [](ibv_mtu mtu) { return 128U << static_cast<unsigned>(mtu); };
  const fs::path home = device.device->ibdev_path;
  rdma_port port;
  port.number = number;
  port.transport = device.device->transport_type == IBV_TRANSPORT_IWARP ? "iWARP"
                   : device.device->transport_type != IBV_TRANSPORT_IB  ? "other"
                   : seen.link_layer == IBV_LINK_LAYER_ETHERNET         ? "RoCE"
                                                                        : "InfiniBand";
  port.state = ibv_port_state_str(seen.state);
  port.active = seen.state == IBV_PORT_ACTIVE;
  port.awaits_subnet_manager = port.transport == "InfiniBand" && seen.state == IBV_PORT_INIT;
  port.mtu = bytes(seen.active_mtu);
  port.max_mtu = bytes(seen.max_mtu);
  std::vector<std::string> interfaces = read_gids(device, seen.gid_tbl_len, port);
  add_interfaces_beside(home, number, interfaces);
  // With VLANs there are several, and the address may be on any.
  const auto addressed = std::ranges::find_if(interfaces, has_address);
  port.has_address = addressed != interfaces.end();
  if (!interfaces.empty()) port.interface = port.has_address ? *addressed : interfaces.front();
  port.error_counters = error_counters(home / "ports" / std::to_string(number));
  return port;
}

/// Returns 0 or an errno.
int read_ports(ibv_device& device, std::vector<rdma_port>& ports) {
  const std::unique_ptr<ibv_context, int (*)(ibv_context*)> opened(ibv_open_device(&device), &ibv_close_device);
  if (!opened) return errno != 0 ? errno : EIO;
  ibv_device_attr about{};
  if (const int failure = ibv_query_device(opened.get(), &about)) return failure;
  for (unsigned number = 1; number <= about.phys_port_cnt; ++number) {
    ibv_port_attr seen{};
    if (const int failure = ibv_query_port(opened.get(), static_cast<std::uint8_t>(number), &seen)) return failure;
    ports.push_back(describe_port(*opened, number, seen));
  }
  return 0;
}

}  // namespace

std::vector<rdma_device> rdma_devices() {
  std::map<std::string, rdma_device> found;
  for (const std::string& name : names_in("/sys/class/infiniband")) found[name].name = name;

  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count), &ibv_free_device_list);
  for (int index = 0; list && index < count; ++index) {
    ibv_device& listed = *list.get()[index];
    rdma_device& device = found[listed.name];
    device.name = listed.name;
    device.listed = true;
    device.failure = read_ports(listed, device.ports);
  }

  std::vector<rdma_device> devices;
  devices.reserve(found.size());
  for (auto& [name, device] : found) devices.push_back(std::move(device));
  return devices;
}

unsigned interface_mtu(const std::string& name) {
  const detail::unique_fd any_socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  name.copy(request.ifr_name, IF_NAMESIZE - 1);
  return ::ioctl(any_socket.get(), SIOCGIFMTU, &request) == 0 ? static_cast<unsigned>(request.ifr_mtu) : 0;
}

}  // namespace cofab::cli::doctor
