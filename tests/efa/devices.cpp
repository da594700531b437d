// The list of devices, and what each says of itself. EFA_STAND_IN_DEVICES is how many there are.
#include "devices.hpp"

#include <infiniband/efadv.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "completion_queue.hpp"
#include "queue_pair.hpp"

namespace efa_stand_in {
namespace {

unsigned number_in(const char* variable, unsigned otherwise) noexcept {
  const char* const text = std::getenv(variable);
  return text ? static_cast<unsigned>(std::strtoul(text, nullptr, 10)) : otherwise;
}

// The provider reads these, under SYSFS_PATH. Other processes may be making the same ones.
std::filesystem::path make_sysfs_entry(unsigned device) {
  const std::filesystem::path root = directory();
  const std::filesystem::path slot = root / "pci" / ("0000:00:0" + std::to_string(device) + ".0");
  std::filesystem::path entry = root / "class/infiniband" / ("efa_" + std::to_string(device));
  for (const auto& next : {slot, entry, root / "drivers/efa", root / "class/infiniband_verbs"})
    std::filesystem::create_directories(next);
  std::error_code exists;
  std::filesystem::create_directory_symlink(slot, entry / "device", exists);
  std::filesystem::create_directory_symlink(root / "drivers/efa", slot / "driver", exists);
  const std::filesystem::path version = root / "class/infiniband_verbs/abi_version";
  std::ofstream(version, std::ios::app).close();
  std::ofstream(version, std::ios::in) << "6\n";
  return entry;
}

struct device_list {
  device_list() {
    for (unsigned index = 0; index < count; ++index) {
      ibv_device& next = devices[index];
      const std::filesystem::path entry = make_sysfs_entry(index);
      next.node_type = IBV_NODE_UNSPECIFIED;
      next.transport_type = IBV_TRANSPORT_UNSPECIFIED;
      entry.filename().string().copy(next.name, sizeof next.name - 1);
      entry.string().copy(next.ibdev_path, sizeof next.ibdev_path - 1);
      pointers[index] = &next;
    }
  }

  static device_list& get() {
    static device_list only;
    return only;
  }

  unsigned count = std::min(number_in("EFA_STAND_IN_DEVICES", 2), most_devices);
  std::array<ibv_device, most_devices> devices{};
  std::array<ibv_device*, most_devices + 1> pointers{};
};

int describe_port(ibv_context* /*context*/, std::uint8_t /*port*/, ibv_port_attr* out, std::size_t size) {
  ibv_port_attr port{};
  port.state = IBV_PORT_ACTIVE;
  port.max_mtu = port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = port.pkey_tbl_len = 1;
  port.max_msg_sz = largest_packet;
  port.active_width = 2;   // Four lanes,
  port.active_speed = 32;  // of 25 Gb/s.
  std::memcpy(out, &port, std::min(size, sizeof port));
  return 0;
}

}  // namespace

unsigned device_of(const ibv_context& context) noexcept {
  return static_cast<unsigned>(context.device - device_list::get().devices.data());
}

ibv_gid gid_of(unsigned device) noexcept {
  return {.raw = {0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x0e, 0xfa, static_cast<std::uint8_t>(device)}};
}

std::optional<unsigned> device_at(const ibv_gid& gid) noexcept {
  const unsigned device = gid.raw[15];
  return device < most_devices && std::ranges::equal(gid.raw, gid_of(device).raw) ? std::optional(device)
                                                                                  : std::nullopt;
}

bool has_rdma() noexcept {
  static const bool has = number_in("EFA_STAND_IN_RDMA", 1) != 0;
  return has;
}

}  // namespace efa_stand_in

using namespace efa_stand_in;

ibv_device** ibv_get_device_list(int* num_devices) {
  ibv_device** found = nullptr;
  locked([&](host& /*here*/) {
    found = device_list::get().pointers.data();
    if (num_devices) *num_devices = static_cast<int>(device_list::get().count);
  });
  return found;
}

void ibv_free_device_list(ibv_device** /*list*/) {}
const char* ibv_get_device_name(ibv_device* device) { return device->name; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

ibv_context* ibv_open_device(ibv_device* device) {
  auto made = std::make_unique<verbs_context>();
  made->sz = sizeof(verbs_context);
  made->query_port = describe_port;
  ibv_context& context = made->context;
  context.device = device;
  context.cmd_fd = context.async_fd = -1;
  context.num_comp_vectors = 4;  // With one, the provider takes it to have no interrupts.
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  context.ops.post_send = queue_pair::post_sends;
  context.ops.post_recv = queue_pair::post_receives;
  context.ops.req_notify_cq = completion_queue::arm;
  return &made.release()->context;
}

int ibv_close_device(ibv_context* context) {
  const std::unique_ptr<verbs_context> closed(verbs_get_ctx(context));
  return 0;
}

int ibv_query_device(ibv_context* /*context*/, ibv_device_attr* device_attr) {
  ibv_device_attr& out = *device_attr = {};
  out.vendor_id = 0x1d0f;
  out.vendor_part_id = has_rdma() ? 0xefa2 : 0xefa0;  // The provider infers RDMA from the generation.
  out.max_mr_size = std::uint64_t{1} << 40U;
  out.page_size_cap = 4096;
  out.max_qp = out.max_cq = out.max_pd = most_queue_pairs;
  out.max_qp_wr = most_sends;
  out.max_sge = most_ranges;
  out.max_sge_rd = 1;
  out.max_cqe = out.max_mr = out.max_ah = 1 << 18;
  out.max_pkeys = out.phys_port_cnt = 1;
  return 0;
}

int ibv_query_gid(ibv_context* context, std::uint8_t /*port_num*/, int /*index*/, ibv_gid* gid) {
  *gid = gid_of(device_of(*context));
  return 0;
}

int efadv_query_device(ibv_context* /*ibvctx*/, efadv_device_attr* attr, std::uint32_t inlen) {
  constexpr std::uint32_t rdma_write = 1U << 3U;  // Newer than Debian 12's header.
  efadv_device_attr ours{};
  ours.max_sq_wr = most_sends;
  ours.max_rq_wr = most_receives;
  ours.max_sq_sge = ours.max_rq_sge = most_ranges;
  ours.inline_buf_size = largest_inline;
  ours.device_caps = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID;
  if (has_rdma()) ours.device_caps |= EFADV_DEVICE_ATTR_CAPS_RDMA_READ | rdma_write;
  ours.max_rdma_size = has_rdma() ? largest_transfer : 0;
  std::memset(attr, 0, inlen);
  std::memcpy(attr, &ours, std::min<std::size_t>(inlen, sizeof ours));
  return 0;
}
