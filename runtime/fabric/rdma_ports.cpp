#include "fabric/rdma_ports.hpp"

#include <rdma/rdma_cma.h>

#include <filesystem>
#include <fstream>

#include "link/interfaces.hpp"

namespace cofab::detail::fabric {
namespace {

// Its files begin with a number, as in "4: ACTIVE".
int number_in(const std::filesystem::path& file) {
  int number = 0;
  std::ifstream(file) >> number;
  return number;
}

}  // namespace

std::set<std::string> active_rdma_devices() {
  using std::filesystem::directory_iterator;
  std::set<std::string> found;
  std::error_code none;
  for (const auto& device : directory_iterator("/sys/class/infiniband", none)) {
    const int type = number_in(device.path() / "node_type");
    if (type != IBV_NODE_CA && type != IBV_NODE_RNIC) continue;
    for (const auto& port : directory_iterator(device.path() / "ports", none)) {
      if (number_in(port.path() / "state") == IBV_PORT_ACTIVE) found.insert(device.path().filename());
    }
  }
  return found;
}

std::string rdma_device_of(const socket_address& local) {
  rdma_cm_id* raw = nullptr;
  if (::rdma_create_id(nullptr, &raw, nullptr, RDMA_PS_TCP) != 0) return {};
  const std::unique_ptr<rdma_cm_id, int (*)(rdma_cm_id*)> id(raw, &::rdma_destroy_id);
  const socket_address any_port = local.with_port(0);
  const bool bound = ::rdma_bind_addr(raw, const_cast<sockaddr*>(any_port.data())) == 0 && raw->verbs != nullptr;
  return bound ? ::ibv_get_device_name(raw->verbs->device) : "";
}

std::set<std::string> rdma_addresses() {
  const std::set<std::string> active = active_rdma_devices();
  std::set<std::string> found;
  if (active.empty()) return found;
  for (const interface_address& next : interface_addresses()) {
    if (next.loopback || next.address.is_link_local()) continue;
    if (const std::string device = rdma_device_of(next.address); active.contains(device))
      found.insert(device + ' ' + next.address.text());
  }
  return found;
}

}  // namespace cofab::detail::fabric
