#include "fabric/rdma_ports.hpp"

#include <rdma/rdma_cma.h>

#include <filesystem>
#include <fstream>
#include <span>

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

atomic_scope atomic_scope_of(std::string_view device) {
  int count = 0;
  const std::unique_ptr<ibv_context*, void (*)(ibv_context**)> all(::rdma_get_devices(&count), &::rdma_free_devices);
  for (ibv_context* const next : std::span(all.get(), static_cast<std::size_t>(count))) {
    ibv_device_attr about{};
    if (device != ::ibv_get_device_name(next->device) || ::ibv_query_device(next, &about) != 0) continue;
    if (about.atomic_cap == IBV_ATOMIC_NONE) return atomic_scope::none;
    return about.atomic_cap == IBV_ATOMIC_GLOB ? atomic_scope::host : atomic_scope::device;
  }
  return atomic_scope::device;  // It promises nothing, and may still let a writer read.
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
