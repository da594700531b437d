#include "fabric/connectionless_parts.hpp"

#include <array>

#include "fabric/accept_guard.hpp"
#include "protocol/bytes.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

bool is_ip(const nic& on) noexcept { return socket_address_of(on.info()).valid(); }

void keep_off_shm(fid_ep& endpoint, const char* variable) {
  constexpr int shared_memory_permitted = 11;  // FI_OPT_SHARED_MEMORY_PERMITTED, which 1.17's headers lack.
  const bool permitted = false;
  if (fi_setopt(&endpoint.fid, FI_OPT_ENDPOINT, shared_memory_permitted, &permitted, sizeof permitted) == 0) return;
  const char* const value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): only read
  if (value && std::string_view(value) == "0") return;
  raise(errc::not_supported,
        "this provider reaches peers on the same host through shm, where one that stops can hang this process: start "
        "it with {}=0",
        variable);
}

}  // namespace

waitable_queue::waitable_queue(const nic& on, std::size_t size, bool may_wait) {
  fi_cq_attr attributes{};
  attributes.size = size;
  attributes.format = FI_CQ_FORMAT_MSG;
  attributes.wait_obj = FI_WAIT_FD;
  fid_cq* raw = nullptr;
  if (may_wait && !on.row().wait_fd_misleads && fi_cq_open(on.handle(), &attributes, &raw, nullptr) == 0)
    queue.reset(raw);
  if (queue && fi_control(&queue->fid, FI_GETWAIT, &wait_fd) == 0) return;
  wait_fd = -1;
  attributes.wait_obj = FI_WAIT_NONE;
  queue = open<fid_cq>("fi_cq_open", [&](auto out) { return fi_cq_open(on.handle(), &attributes, out, nullptr); });
}

std::string describe_error(const nic& on, fid_cq& queue, const fi_cq_err_entry& failed) {
  std::string code = describe_failure(failed.err != 0 ? failed.err : FI_EOTHER);
  if (!on.row().explains_errors || failed.prov_errno == 0) return code;
  std::array<char, 512> room{};
  const char* const text = fi_cq_strerror(&queue, failed.prov_errno, failed.err_data, room.data(), room.size());
  return fmt::format("{}, its own error {}: {}", code, failed.prov_errno, text ? text : "unknown");
}

stray_errors::stray_errors(const nic& on) : on_(on) {
  if (!on.row().aborts_without_event_queue) return;
  fi_eq_attr attributes{};
  attributes.wait_obj = FI_WAIT_NONE;
  queue_ = open<fid_eq>("fi_eq_open", [&](auto out) { return fi_eq_open(on.fabric(), &attributes, out, nullptr); });
}

void stray_errors::bind(fid_ep& endpoint) {
  if (queue_) check(fi_ep_bind(&endpoint, &queue_->fid, 0), "fi_ep_bind");
}

// Any peer can cause them, so only the first is a warning.
void stray_errors::read_all(fid_cq& completions) {
  for (fi_eq_err_entry stray{}; fi_eq_readerr(queue_.get(), &stray, 0) > 0; stray = {}) {
    fi_cq_err_entry same{};  // Only a completion queue knows the provider's own texts.
    same.err = stray.err;
    same.prov_errno = stray.prov_errno;
    log(std::exchange(warned_, true) ? log_level::debug : log_level::warning, "{} reported {}", on_.traits().name,
        describe_error(on_, completions, same));
  }
}

info_ptr like_chosen(info_ptr offer, const candidate& chosen) {
  const info_ptr copy = duplicate(*chosen.info);
  std::swap(offer->domain_attr->auth_key, copy->domain_attr->auth_key);
  std::swap(offer->domain_attr->auth_key_size, copy->domain_attr->auth_key_size);
  // Its domain then opens nothing of shm's.
  if (chosen.row.shm_switch) offer->caps = (offer->caps & ~FI_LOCAL_COMM) | FI_REMOTE_COMM;
  return offer;
}

owned<fid_av> open_address_table(const nic& on, int context_bits) {
  fi_av_attr attributes{};
  attributes.type = FI_AV_TABLE;
  attributes.rx_ctx_bits = context_bits;
  return open<fid_av>("fi_av_open", [&](auto out) { return fi_av_open(on.handle(), &attributes, out, nullptr); });
}

owned<fid_ep> open_plain_endpoint(const nic& on, fi_info& info, fid_av& addresses, fid_cq& queue,
                                  stray_errors& errors) {
  auto made = open<fid_ep>("fi_endpoint", [&](auto out) { return fi_endpoint(on.handle(), &info, out, nullptr); });
  if (const char* const variable = on.row().shm_switch) keep_off_shm(*made, variable);
  check(fi_ep_bind(made.get(), &addresses.fid, 0), "fi_ep_bind");
  check(fi_ep_bind(made.get(), &queue.fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  errors.bind(*made);
  const int status = fi_enable(made.get());
  if (status == -FI_EINVAL && !on.row().remedy_for_enable.empty()) {
    raise(errc::fabric_failure, "fi_enable failed with {}: {}", describe_failure(status), on.row().remedy_for_enable);
  }
  check(status, "fi_enable");
  if (on.row().guard_accepts) limit_blocking_reads(name_of(made->fid));
  return made;
}

std::vector<std::byte> told_address(const nic& on, fid_ep& endpoint) {
  std::vector<std::byte> bytes(is_ip(on) ? sizeof(std::uint16_t) : UINT8_MAX);
  std::size_t size = bytes.size();
  if (is_ip(on)) {
    protocol::writer(bytes.data()).put(name_of(endpoint.fid).port());
  } else {
    check(fi_getname(&endpoint.fid, bytes.data(), &size), "fi_getname");
  }
  bytes.resize(size);
  return bytes;
}

std::string native_address(const nic& on, fid_ep& ours, std::span<const std::byte> told, const socket_address& host) {
  if (told.size() != told_address(on, ours).size())
    raise(errc::incompatible_peer, "its fabric address has the wrong size");
  if (!is_ip(on)) return {reinterpret_cast<const char*>(told.data()), told.size()};
  std::uint16_t port = 0;
  protocol::reader(told).get(port);
  const socket_address whole = host.with_port(port);
  return {reinterpret_cast<const char*>(whole.data()), whole.size()};
}

fi_addr_t insert_address(fid_av& addresses, const std::string& native) {
  fi_addr_t made = FI_ADDR_NOTAVAIL;
  const int count = fi_av_insert(&addresses, native.data(), 1, &made, 0, nullptr);
  check(count == 0 ? -FI_EADDRNOTAVAIL : count, "fi_av_insert");
  return made;
}

}  // namespace cofab::detail::fabric
