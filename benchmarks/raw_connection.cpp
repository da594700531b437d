#include "raw_connection.hpp"

#include <netinet/in.h>
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <stdexcept>

#include <fmt/format.h>
#include <rdma/fi_cm.h>

namespace cofab::bench {
namespace {

constexpr int connect_timeout_ms = 30'000;

std::string shm_name_of(pid_t process) { return fmt::format("cofab-bench-{}", process); }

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

raw_connection::raw_connection(const std::string& provider, std::span<std::byte> memory,
                               const measure::announce& listening) {
  open_fabric(provider, "0", FI_SOURCE);
  if (provider == "tcp") {
    accept_on_tcp(listening);
  } else {
    open_endpoint(shm_name_of(getpid()));
    listening(fmt::format("{} {}", getpid(), reinterpret_cast<std::uintptr_t>(memory.data())));
    // The client's first message shows that its endpoint is there.
    check(fi_recv(endpoint(), memory.data(), 1, nullptr, FI_ADDR_UNSPEC, nullptr), "fi_recv");
    while (poll().empty()) {
    }
    insert_peer(shm_name_of(getppid()));
  }
  open_into(exposed_, "fi_mr_reg", fi_mr_reg, domain_.get(), memory.data(), memory.size(),
            FI_REMOTE_READ | FI_REMOTE_WRITE, 0U, memory_key, 0U);
}

void raw_connection::accept_on_tcp(const measure::announce& listening) {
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

raw_connection::raw_connection(const std::string& provider, const std::string& server) {
  open_fabric(provider, server.c_str(), 0);
  if (provider == "shm") {
    pid_t server_id = 0;
    std::istringstream(server) >> server_id >> memory_address_;
    open_endpoint(shm_name_of(getpid()));
    insert_peer(shm_name_of(server_id));
    post("fi_inject", [this] { return fi_inject(endpoint(), "", 1, 0); });
    return;
  }
  open_endpoint();
  check(fi_connect(endpoint(), info_->dest_addr, nullptr, 0), "fi_connect");
  wait_for(FI_CONNECTED);
}

void raw_connection::insert_peer(const std::string& shm_name) {
  fi_addr_t first = 0;
  check(fi_av_insert(addresses_.get(), shm_name.c_str(), 1, &first, 0, nullptr), "fi_av_insert");
}

void raw_connection::open_fabric(const std::string& provider, const char* port, std::uint64_t flags) {
  const owned<fi_info> hints(fi_allocinfo());
  if (!hints) throw std::bad_alloc();
  const bool tcp = provider == "tcp";
  hints->caps = FI_MSG | FI_RMA;
  hints->addr_format = tcp ? FI_SOCKADDR_IN : FI_ADDR_STR;
  hints->ep_attr->type = tcp ? FI_EP_MSG : FI_EP_RDM;
  hints->tx_attr->msg_order = tcp ? FI_ORDER_SAS | FI_ORDER_SAW : FI_ORDER_SAS;
  hints->domain_attr->mr_mode = tcp ? 0 : FI_MR_VIRT_ADDR;
  hints->fabric_attr->prov_name = strdup(provider.c_str());
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
  fi_info* found = nullptr;
  check(fi_getinfo(FI_VERSION(1, 17), tcp ? "127.0.0.1" : nullptr, tcp ? port : nullptr, tcp ? flags : 0, hints.get(),
                   &found),
        "fi_getinfo");
  info_.reset(found);

  open_into(fabric_, "fi_fabric", fi_fabric, info_->fabric_attr);
  fi_eq_attr attributes{};
  attributes.wait_obj = FI_WAIT_UNSPEC;
  open_into(events_, "fi_eq_open", fi_eq_open, fabric_.get(), &attributes);
}

void raw_connection::open_endpoint(std::string shm_name) {
  open_into(domain_, "fi_domain", fi_domain, fabric_.get(), info_.get());
  fi_cq_attr attributes{};
  attributes.size = 8192;
  attributes.format = FI_CQ_FORMAT_MSG;
  attributes.wait_obj = FI_WAIT_NONE;
  open_into(completions_, "fi_cq_open", fi_cq_open, domain_.get(), &attributes);
  open_into(endpoint_, "fi_endpoint", fi_endpoint, domain_.get(), info_.get());
  if (!shm_name.empty()) {
    fi_av_attr table{};
    table.type = FI_AV_TABLE;
    open_into(addresses_, "fi_av_open", fi_av_open, domain_.get(), &table);
    check(fi_setname(&endpoint_->fid, shm_name.data(), shm_name.size() + 1), "fi_setname");
  }
  check(fi_ep_bind(endpoint(), addresses_ ? &addresses_->fid : &events_->fid, 0), "fi_ep_bind");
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
