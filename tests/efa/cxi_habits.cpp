#include "cxi_habits.hpp"

#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

test::cxi_habits& test::cxi_habits::of_process() {
  static cxi_habits only;
  return only;
}

namespace {

constexpr const char* shown_name = "cxi";
constexpr const char* real_name = "tcp;ofi_rxm";

test::cxi_habits& habits() { return test::cxi_habits::of_process(); }

template <class Function>
Function& real(const char* name) {
  return *reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

struct info_deleter {
  void operator()(fi_info* info) const { real<decltype(fi_freeinfo)>("fi_freeinfo")(info); }
};

// fi_freeinfo frees these with free().
void set_provider(fi_info& info, const char* name) {
  std::free(std::exchange(info.fabric_attr->prov_name, ::strdup(name)));
}

std::unique_ptr<fi_info, info_deleter> as_real(const fi_info& shown) {
  std::unique_ptr<fi_info, info_deleter> copy(real<decltype(fi_dupinfo)>("fi_dupinfo")(&shown));
  set_provider(*copy, real_name);
  std::free(std::exchange(copy->domain_attr->auth_key, nullptr));
  copy->domain_attr->auth_key_size = 0;
  return copy;
}

/// The provider's own table of operations; it has one of each kind.
template <class Table>
Table original{};

/// Points an object at a copy of its table, to be changed.
template <class Table>
Table& take_over(Table*& table) {
  static Table changed = original<Table> = *table;
  return *(table = &changed);
}

std::map<const fid*, fid*> queue_of_endpoint;
std::multimap<const fid*, void*> failed_sends;  // By queue.

ssize_t send_message(fid_ep* endpoint, const fi_msg* message, std::uint64_t flags) {
  if (!habits().other_vni) return original<fi_ops_msg>.sendmsg(endpoint, message, flags);
  failed_sends.emplace(queue_of_endpoint.at(&endpoint->fid), message->context);
  return 0;
}

ssize_t read_queue(fid_cq* queue, void* entries, std::size_t count) {
  if (habits().queues_fail) return -FI_EIO;
  return failed_sends.contains(&queue->fid) ? -FI_EAVAIL : original<fi_ops_cq>.read(queue, entries, count);
}

ssize_t read_error(fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t flags) {
  const auto failed = failed_sends.extract(&queue->fid);
  if (!failed) return original<fi_ops_cq>.readerr(queue, entry, flags);
  entry->op_context = failed.mapped();
  entry->err = FI_EIO;
  return 1;
}

int bind_endpoint(fid* endpoint, fid* other, std::uint64_t flags) {
  if (other->fclass == FI_CLASS_CQ) queue_of_endpoint[endpoint] = other;
  return original<fi_ops>.bind(endpoint, other, flags);
}

int close_endpoint(fid* endpoint) {
  using namespace std::chrono;
  ++habits().closes_blocked;
  for (const auto end = steady_clock::now() + 3s; habits().closing_blocks && steady_clock::now() < end;)
    std::this_thread::sleep_for(1ms);
  --habits().closes_blocked;
  return original<fi_ops>.close(endpoint);
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** made, void* context) {
  if (const int status = original<fi_ops_domain>.endpoint(domain, as_real(*info).get(), made, context)) return status;
  take_over((*made)->msg).sendmsg = send_message;
  fi_ops& base = take_over((*made)->fid.ops);
  base.bind = bind_endpoint;
  base.close = close_endpoint;
  return 0;
}

int open_queue(fid_domain* domain, fi_cq_attr* wanted, fid_cq** made, void* context) {
  if (const int status = original<fi_ops_domain>.cq_open(domain, wanted, made, context)) return status;
  fi_ops_cq& table = take_over((*made)->ops);
  table.read = read_queue;
  table.readerr = read_error;
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** made, void* context) {
  const char* const cached = std::getenv("FI_MR_CACHE_MAX_COUNT");
  if (cached && std::string_view(cached) == "0" && std::getenv("FI_MR_CACHE_MONITOR")) return -FI_ENOSPC;
  const auto key = std::as_bytes(std::span(info->domain_attr->auth_key, info->domain_attr->auth_key_size));
  habits().auth_key.assign(key.begin(), key.end());
  if (const int status = original<fi_ops_fabric>.domain(fabric, as_real(*info).get(), made, context)) return status;
  fi_ops_domain& table = take_over((*made)->ops);
  table.endpoint = open_endpoint;
  table.cq_open = open_queue;
  return 0;
}

bool is_shown(const fi_fabric_attr& fabric) {
  return fabric.prov_name && std::string_view(fabric.prov_name) == shown_name;
}

}  // namespace

int fi_getinfo(std::uint32_t version, const char* node, const char* service, std::uint64_t flags, const fi_info* hints,
               fi_info** info) {
  auto& ask = real<decltype(fi_getinfo)>("fi_getinfo");
  if (!hints || !is_shown(*hints->fabric_attr)) return ask(version, node, service, flags, hints, info);
  if (hints->ep_attr->type != FI_EP_RDM) return -FI_ENODATA;
  if (const int status = ask(version, node, service, flags, as_real(*hints).get(), info)) return status;
  for (fi_info* next = *info; next; next = next->next) set_provider(*next, shown_name);
  return 0;
}

int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric, void* context) {
  auto& open = real<decltype(fi_fabric)>("fi_fabric");
  if (!is_shown(*attr)) return open(attr, fabric, context);
  std::string name = real_name;
  fi_fabric_attr renamed = *attr;
  renamed.prov_name = name.data();
  if (const int status = open(&renamed, fabric, context)) return status;
  take_over((*fabric)->ops).domain = open_domain;
  return 0;
}
