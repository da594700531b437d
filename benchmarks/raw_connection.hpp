#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "measure/process.hpp"

namespace cofab::bench {

/// Throws if a libfabric call failed.
void check(ssize_t status, const char* call);

/// One endpoint with one peer, on tcp over loopback or on shm, set up for speed alone: one CQ, no wait object, no locks
/// asked for, manual progress. On shm it takes virtual addresses, with which the provider does RMA in one system call.
class raw_connection {
 public:
  /// Waits for one client, which may read and write `memory`.
  raw_connection(const std::string& provider, std::span<std::byte> memory, const measure::announce& listening);
  /// `server` is what that announced.
  raw_connection(const std::string& provider, const std::string& server);

  static constexpr std::uint64_t memory_key = 1;
  /// What the provider calls the first byte of the server's memory.
  [[nodiscard]] std::uint64_t memory_address() const noexcept { return memory_address_; }

  /// Repeats a post until the provider takes it.
  void post(const char* call, auto attempt) {
    ssize_t status = attempt();
    for (; status == -FI_EAGAIN; status = attempt()) fi_cq_read(completions_.get(), nullptr, 0);
    check(status, call);
  }

  [[nodiscard]] fid_ep* endpoint() const noexcept { return endpoint_.get(); }
  [[nodiscard]] std::size_t inject_size() const noexcept { return info_->tx_attr->inject_size; }
  [[nodiscard]] std::size_t receive_queue_size() const noexcept { return info_->rx_attr->size; }

  /// Reads the CQ once. The entries last until the next call.
  std::span<const fi_cq_msg_entry> poll();

 private:
  struct closer {
    void operator()(fi_info* info) const noexcept { fi_freeinfo(info); }
    void operator()(auto* object) const noexcept { fi_close(&object->fid); }
  };
  template <class T>
  using owned = std::unique_ptr<T, closer>;

  void open_fabric(const std::string& provider, const char* port, std::uint64_t flags);
  void open_endpoint(std::string shm_name = {});
  void insert_peer(const std::string& shm_name);
  void accept_on_tcp(const measure::announce& listening);
  owned<fi_info> wait_for(std::uint32_t expected);

  owned<fi_info> info_;
  owned<fid_fabric> fabric_;
  owned<fid_eq> events_;
  owned<fid_pep> listener_;
  owned<fid_domain> domain_;
  owned<fid_mr> exposed_;
  owned<fid_av> addresses_;
  owned<fid_cq> completions_;
  owned<fid_ep> endpoint_;
  std::array<fi_cq_msg_entry, 256> entries_{};
  std::uint64_t memory_address_ = 0;
};

}  // namespace cofab::bench
