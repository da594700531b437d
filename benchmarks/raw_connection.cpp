#include "raw_connection.hpp"

#include <netinet/in.h>

#include <cstring>
#include <stdexcept>

#include <fmt/core.h>
#include <rdma/fi_cm.h>

namespace cofab::bench {
namespace {

constexpr int connect_timeout_ms = 30'000;

/// Calls a libfabric function whose last two parameters are the new object and its context.
template <class Owner, class Function, class... Args>
void open_into(Owner& owner, const char* call, Function function, Args... args) {
  typename Owner::pointer opened = nullptr;
  check(function(args..., &opened, nullptr), call);
  owner.reset(opened);
}

}  // namespace

void check(ssize_t status, const char* call) {
  if (status < 0) throw std::runtime_error(fmt::format("{}: {}", call, fi_strerror(static_cast<int>(-status))));
}

raw_connection::raw_connection(const measure::announce& listening) {
  open_fabric("0", FI_SOURCE);
  open_into(listener_, "fi_passive_ep", fi_passive_ep, fabric_.get(), info_.get());
  check(fi_pep_bind(listener_.get(), &events_->fid, 0), "fi_pep_bind");
  check(fi_listen(listener_.get()), "fi_listen");
  sockaddr_in bound{};
  std::size_t length = sizeof bound;
  check(fi_getname(&listener_->fid, &bound, &length), "fi_getname");
  listening(std::to_string(ntohs(bound.sin_port)));

  info_ = wait_for(FI_CONNREQ);
  open_endpoint();
  check(fi_accept(endpoint(), nullptr, 0), "fi_accept");
  wait_for(FI_CONNECTED);
}

raw_connection::raw_connection(const std::string& port) {
  open_fabric(port.c_str(), 0);
  open_endpoint();
  check(fi_connect(endpoint(), info_->dest_addr, nullptr, 0), "fi_connect");
  wait_for(FI_CONNECTED);
}

void raw_connection::open_fabric(const char* port, std::uint64_t flags) {
  const owned<fi_info> hints(fi_allocinfo());
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_MSG | FI_RMA;
  hints->addr_format = FI_SOCKADDR_IN;
  hints->ep_attr->type = FI_EP_MSG;
  hints->tx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW;
  hints->fabric_attr->prov_name = strdup("tcp");
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
  fi_info* found = nullptr;
  check(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", port, flags, hints.get(), &found), "fi_getinfo");
  info_.reset(found);

  open_into(fabric_, "fi_fabric", fi_fabric, info_->fabric_attr);
  fi_eq_attr attributes{};
  attributes.wait_obj = FI_WAIT_UNSPEC;
  open_into(events_, "fi_eq_open", fi_eq_open, fabric_.get(), &attributes);
}

void raw_connection::open_endpoint() {
  open_into(domain_, "fi_domain", fi_domain, fabric_.get(), info_.get());
  fi_cq_attr attributes{};
  attributes.size = 8192;
  attributes.format = FI_CQ_FORMAT_MSG;
  attributes.wait_obj = FI_WAIT_NONE;
  open_into(completions_, "fi_cq_open", fi_cq_open, domain_.get(), &attributes);
  open_into(endpoint_, "fi_endpoint", fi_endpoint, domain_.get(), info_.get());
  check(fi_ep_bind(endpoint(), &events_->fid, 0), "fi_ep_bind");
  check(fi_ep_bind(endpoint(), &completions_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  check(fi_enable(endpoint()), "fi_enable");
}

raw_connection::owned<fi_info> raw_connection::wait_for(std::uint32_t expected) {
  std::uint32_t event = 0;
  fi_eq_cm_entry entry{};
  check(fi_eq_sread(events_.get(), &event, &entry, sizeof entry, connect_timeout_ms, 0), "fi_eq_sread");
  if (event != expected)
    throw std::runtime_error(fmt::format("connection event {} came in place of {}", event, expected));
  return owned<fi_info>(event == FI_CONNREQ ? entry.info : nullptr);
}

void raw_connection::expose(std::span<std::byte> memory, std::uint64_t key) {
  open_into(exposed_, "fi_mr_reg", fi_mr_reg, domain_.get(), memory.data(), memory.size(),
            FI_REMOTE_READ | FI_REMOTE_WRITE, 0U, key, 0U);
}

std::span<const fi_cq_msg_entry> raw_connection::poll() {
  const ssize_t count = fi_cq_read(completions_.get(), entries_.data(), entries_.size());
  if (count >= 0) return {entries_.data(), static_cast<std::size_t>(count)};
  if (count == -FI_EAVAIL) {
    fi_cq_err_entry failure{};
    fi_cq_readerr(completions_.get(), &failure, 0);
    check(-failure.err, "an operation failed");
  }
  if (count != -FI_EAGAIN) check(count, "fi_cq_read");
  return {};
}

}  // namespace cofab::bench
