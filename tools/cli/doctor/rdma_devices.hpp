// This host's RDMA devices, as rdma-core and the kernel describe them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace cofab::cli::doctor {

struct rdma_gid {
  std::uint32_t index = 0;
  std::string value;
  std::string type;
};

struct rdma_port {
  unsigned number = 0;
  std::string transport;  // InfiniBand, RoCE or iWARP.
  std::string state;
  bool active = false;
  bool awaits_subnet_manager = false;
  unsigned mtu = 0;
  unsigned max_mtu = 0;
  std::string interface;  // Empty if it has none.
  bool has_address = false;
  std::vector<rdma_gid> gids;
  std::map<std::string, std::uint64_t> error_counters;
};

struct rdma_device {
  std::string name;
  bool listed = false;  // By rdma-core; otherwise only the kernel knows it.
  int failure = 0;      // The errno of opening or querying it.
  std::vector<rdma_port> ports;
};

std::vector<rdma_device> rdma_devices();

/// 0 if there is no such interface.
unsigned interface_mtu(const std::string& name);

}  // namespace cofab::cli::doctor
