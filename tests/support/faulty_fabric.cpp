// Preloaded in front of libfabric, it breaks the provider in the way that COFAB_TEST_FAULT names. A queue's fault
// begins when the process calls `begin_fault`.
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

namespace {

std::atomic<bool> begun = false;
fid* last_connected = nullptr;

bool fault_is(std::string_view name) {
  const char* const chosen = std::getenv("COFAB_TEST_FAULT");
  return chosen && chosen == name;
}

/// The provider's own table of each kind.
template <class Table>
Table real;

/// Gives an object a copy of its table, which the caller then changes.
template <class Table>
Table& take_over(Table*& of_object) {
  static Table ours = real<Table> = *of_object;
  of_object = &ours;
  return ours;
}

ssize_t read_event(fid_eq* queue, std::uint32_t* event, void* entry, std::size_t size, std::uint64_t flags) {
  if (begun && fault_is("events_fail")) return -FI_EACCES;
  if (begun && fault_is("address_changes") && last_connected && queue->fid.context == last_connected) return -FI_EAVAIL;
  const ssize_t status = real<fi_ops_eq>.read(queue, event, entry, size, flags);
  // libfabric itself reads with no place for the event, to peek and to take errors.
  if (status > 0 && event && *event == FI_CONNECTED)
    queue->fid.context = last_connected = static_cast<fi_eq_cm_entry*>(entry)->fid;
  return status;
}

ssize_t read_event_error(fid_eq* queue, fi_eq_err_entry* entry, std::uint64_t flags) {
  if (!begun || !fault_is("address_changes") || !last_connected) return real<fi_ops_eq>.readerr(queue, entry, flags);
  *entry = {};
  entry->fid = std::exchange(last_connected, nullptr);
  entry->err = FI_EADDRNOTAVAIL;
  return sizeof *entry;
}

ssize_t read_completions(fid_cq* queue, void* entries, std::size_t count) {
  return begun && fault_is("completions_fail") ? -FI_EIO : real<fi_ops_cq>.read(queue, entries, count);
}

int try_wait(fid_fabric* fabric, fid** queues, int count) {
  const int status = real<fi_ops_fabric>.trywait(fabric, queues, count);
  const bool events = queues[0]->fclass == FI_CLASS_EQ;
  const bool has_news = begun && (events ? fault_is("events_fail") || (fault_is("address_changes") && last_connected)
                                         : fault_is("completions_fail"));
  return has_news || fault_is("never_sleeps") ? -FI_EAGAIN : status;
}

ssize_t write_short(fid_ep* endpoint, const fi_msg_rma* whole, std::uint64_t flags) {
  std::vector<iovec> here(whole->msg_iov, whole->msg_iov + whole->iov_count);
  std::vector<fi_rma_iov> there(whole->rma_iov, whole->rma_iov + whole->rma_iov_count);
  fi_msg_rma shorter = *whole;
  if (here.back().iov_len > 1 && there.back().len > 1) {
    --here.back().iov_len;
    --there.back().len;
  }
  shorter.msg_iov = here.data();
  shorter.rma_iov = there.data();
  return real<fi_ops_rma>.writemsg(endpoint, &shorter, flags);
}

int register_for_good(fid* domain, const void* memory, std::size_t size, std::uint64_t rights, std::uint64_t offset,
                      std::uint64_t key, std::uint64_t flags, fid_mr** made, void* context) {
  const int status = real<fi_ops_mr>.reg(domain, memory, size, rights, offset, key, flags, made, context);
  if (status == 0) take_over((*made)->fid.ops).close = [](fid* /*region*/) { return 0; };
  return status;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** made, void* context) {
  const int status = real<fi_ops_domain>.endpoint(domain, info, made, context);
  if (status == 0 && fault_is("writes_fall_short")) take_over((*made)->rma).writemsg = &write_short;
  return status;
}

int open_completions(fid_domain* domain, fi_cq_attr* attributes, fid_cq** made, void* context) {
  const int status = real<fi_ops_domain>.cq_open(domain, attributes, made, context);
  if (status == 0 && fault_is("completions_fail")) take_over((*made)->ops).read = &read_completions;
  return status;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** made, void* context) {
  const int status = real<fi_ops_fabric>.domain(fabric, info, made, context);
  if (status != 0) return status;
  fi_ops_domain& table = take_over((*made)->ops);
  table.cq_open = &open_completions;
  table.endpoint = &open_endpoint;
  if (fault_is("keys_stay_valid")) take_over((*made)->mr).reg = &register_for_good;
  return 0;
}

int open_events(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** made, void* context) {
  const int status = real<fi_ops_fabric>.eq_open(fabric, attributes, made, context);
  if (status != 0) return status;
  fi_ops_eq& table = take_over((*made)->ops);
  table.read = &read_event;
  table.readerr = &read_event_error;
  return 0;
}

}  // namespace

extern "C" void begin_fault() { begun = true; }

/// Under a plug-in's name it is one, which has no provider to offer.
extern "C" void* fi_prov_ini() {
  std::puts("plug-in started");
  return nullptr;
}

int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric, void* context) {
  const int status = reinterpret_cast<decltype(&fi_fabric)>(::dlsym(::dlopen("libfabric.so.1", RTLD_NOW), "fi_fabric"))(
      attr, fabric, context);
  if (status != 0 || std::strcmp(attr->prov_name, "tcp") != 0) return status;
  fi_ops_fabric& table = take_over((*fabric)->ops);
  table.domain = &open_domain;
  table.eq_open = &open_events;
  table.trywait = &try_wait;
  return 0;
}
