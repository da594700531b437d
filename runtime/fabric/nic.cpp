#include "fabric/nic.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <mutex>

#include "fabric/rdma_ports.hpp"
#include "link/rail_link.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail::fabric {
namespace {

struct open_registration final : registration {
  std::shared_ptr<nic> on;
  owned<fid_mr> region;
};

// For `quirks::has_bad_queue_offset`. A process has one context for each device, which hands out the offsets of its
// queues lowest first. So a first queue is made large enough to cover the bad offset, and is never used or closed.
void occupy_first_queue_offsets(const candidate& chosen) {
  struct anchor {
    std::unique_ptr<nic> on;
    owned<fid_cq> queue;
  };
  static std::mutex mutex;
  static auto& anchors = *new std::map<std::string, anchor>;
  const std::scoped_lock lock(mutex);
  anchor& held = anchors[chosen.info->domain_attr->name];
  if (held.queue) return;
  held.on = std::make_unique<nic>(chosen);
  fi_cq_attr attributes{};
  attributes.size = 32'768;
  attributes.format = FI_CQ_FORMAT_MSG;
  held.queue =
      open<fid_cq>("fi_cq_open", [&](auto out) { return fi_cq_open(held.on->handle(), &attributes, out, nullptr); });
}

}  // namespace

std::shared_ptr<nic> nic::open(const candidate& chosen) {
  if (chosen.row.has_bad_queue_offset) occupy_first_queue_offsets(chosen);
  auto opened = std::make_shared<nic>(chosen);
  if (chosen.row.caches_registrations && opened->cache_is_on()) {
    opened->traits_.exposure_hazard =
        "libfabric's registration cache is on, and with it a revoked or read-only region stays writable; start the "
        "process with FI_MR_CACHE_MAX_COUNT=0";
  }
  if (chosen.row.writers_get_atomics) opened->learn_atomics();
  opened->learn_gpu_reach();
  return opened;
}

void nic::learn_gpu_reach() {
  if (!row().takes_dmabufs) {
    traits_.gpu_obstacle =
        fmt::format("cofab registers GPU memory only on InfiniBand and RoCE, and this is {}", traits_.provider);
  } else if (const std::string cause = why_no_copy(); !cause.empty()) {
    traits_.gpu_obstacle = fmt::format("that takes a copy of libfabric, and none can be made, as {}", cause);
  } else {
    traits_.gpu_obstacle.clear();
    std::error_code not_on_the_bus;
    traits_.pci_path =
        std::filesystem::canonical(fmt::format("/sys/class/infiniband/{}/device", traits_.name), not_on_the_bus);
  }
}

void nic::learn_atomics() {
  const atomic_scope scope = atomic_scope_of(traits_.name);
  if (scope == atomic_scope::none) return;
  traits_.native_atomics = row().native_atomics && (info().caps & FI_ATOMIC) != 0;
  traits_.atomics_exclude_all = scope == atomic_scope::host;
  if (const std::string cause = why_no_copy(); !cause.empty()) {
    traits_.write_only_hazard = fmt::format(
        "peers could read it with atomics, which takes a copy of libfabric to prevent, and none can be made, as {}: "
        "mend that, or expose it with access::remote_read_write",
        cause);
  }
}

nic::nic(const candidate& chosen) : about_{duplicate(*chosen.info), chosen.row, chosen.addresses, chosen.interfaces} {
  fi_info& info = *about_.info;
  fabric_ = open_fabric(info);
  domain_ = fabric::open<fid_domain>("fi_domain", [&](auto out) { return fi_domain(fabric(), &info, out, nullptr); });

  traits_.provider = info.fabric_attr->prov_name;
  traits_.name = row().domain_per_device ? info.domain_attr->name : traits_.provider;
  traits_.inject_size = info.tx_attr->inject_size;
  traits_.max_transfer = info.ep_attr->max_msg_size;
  traits_.local_spans = std::clamp<std::size_t>(info.tx_attr->iov_limit, 1, rma_post::max_spans);
  traits_.remote_spans = std::clamp<std::size_t>(info.tx_attr->rma_iov_limit, 1, rma_post::max_spans);
  traits_.registers_local_memory = (info.domain_attr->mr_mode & FI_MR_LOCAL) != 0;
  traits_.keys_recycle = (info.domain_attr->mr_mode & FI_MR_PROV_KEY) != 0;
  traits_.registration_pins = traits_.registers_local_memory;
  if (rlimit limit{}; traits_.registration_pins && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0)
    traits_.most_locked = limit.rlim_cur;
  traits_.only_for_rails = about_.connectionless();
  traits_.target_moves_data = row().target_moves_data;
  traits_.posting_copies = row().posting_copies;
  traits_.replies_go_first = row().replies_go_first;
  traits_.write_needs_fence = row().write_needs_fence;
  traits_.write_needs_flush = row().write_needs_flush;
  traits_.revocation_needs_fence = row().revocation_needs_fence;
  traits_.read_sink_is_writable = row().read_sink_is_writable;
  traits_.survives_fork = !row().domain_per_device;
  if (row().resends_late) traits_.resend_delay = ack_timeout();
}

std::unique_ptr<registration> nic::register_memory(std::span<const std::byte> memory, usage purpose) {
  // ofi_rxm lets peers read whatever may be sent, and a connectionless rail never sends.
  const std::uint64_t rights = (about_.connectionless() ? 0 : FI_SEND) | FI_WRITE | (purpose.receive ? FI_RECV : 0) |
                               (purpose.read_sink ? FI_READ : 0) | (purpose.remote_read ? FI_REMOTE_READ : 0) |
                               (purpose.remote_write ? FI_REMOTE_WRITE : 0);
  const std::size_t key_bits = 8 * std::clamp<std::size_t>(info().domain_attr->mr_key_size, 1, 8);
  const scoped_dmabuf in_its_place(purpose.exported);
  fid_mr* raw = nullptr;
  int status = -FI_ENOKEY;
  // A key is good for the whole domain, so it is random wherever we may choose it.
  for (int attempt = 0; status == -FI_ENOKEY && attempt < 16; ++attempt) {
    const std::uint64_t key = random_value<std::uint64_t>() >> (64 - key_bits);
    status = fi_mr_reg(handle(), memory.data(), memory.size(), rights, 0, key, 0, &raw, nullptr);
  }
  if (status != 0) throw std::system_error(-status, std::generic_category());
  owned<fid_mr> region(raw);

  auto made = std::make_unique<open_registration>();
  made->local_key = fi_mr_desc(raw);
  made->key = fi_mr_key(raw);
  if ((info().domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0)
    made->base = reinterpret_cast<std::uintptr_t>(memory.data());
  made->on = shared_from_this();
  made->region = std::move(region);
  return made;
}

// A cache answers the second registration of a buffer with the first.
bool nic::cache_is_on() {
  const auto buffer = std::make_unique<std::array<std::byte, 64>>();
  try {
    const auto first = register_memory(*buffer, {});
    const auto second = register_memory(*buffer, {});
    return second->local_key == first->local_key || (first->key != 0 && second->key == first->key);
  } catch (const std::system_error&) {
    return false;  // Not even a page can be registered; the first real registration explains that.
  }
}

std::string nic::wire_name() const {
  const fi_ep_attr& endpoint = *info().ep_attr;
  return fmt::format("{} protocol {}.{}", traits_.provider, endpoint.protocol, endpoint.protocol_version);
}

}  // namespace cofab::detail::fabric
