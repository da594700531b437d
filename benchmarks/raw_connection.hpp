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

/// One connected endpoint of libfabric's tcp provider on loopback, set up for speed alone: one CQ, no wait object, no
/// locks asked for, manual progress.
class raw_connection {
 public:
  /// Waits for one client.
  explicit raw_connection(const measure::announce& listening);
  explicit raw_connection(const std::string& port);

  [[nodiscard]] fid_ep* endpoint() const noexcept { return endpoint_.get(); }
  [[nodiscard]] std::size_t inject_size() const noexcept { return info_->tx_attr->inject_size; }
  [[nodiscard]] std::size_t receive_queue_size() const noexcept { return info_->rx_attr->size; }

  /// Lets the peer read and write `memory`, addressed by offset.
  void expose(std::span<std::byte> memory, std::uint64_t key);

  /// Reads the CQ once. The entries last until the next call.
  std::span<const fi_cq_msg_entry> poll();

 private:
  struct closer {
    void operator()(fi_info* info) const noexcept { fi_freeinfo(info); }
    void operator()(auto* object) const noexcept { fi_close(&object->fid); }
  };
  template <class T>
  using owned = std::unique_ptr<T, closer>;

  void open_fabric(const char* port, std::uint64_t flags);
  void open_endpoint();
  owned<fi_info> wait_for(std::uint32_t expected);

  owned<fi_info> info_;
  owned<fid_fabric> fabric_;
  owned<fid_eq> events_;
  owned<fid_pep> listener_;
  owned<fid_domain> domain_;
  owned<fid_mr> exposed_;
  owned<fid_cq> completions_;
  owned<fid_ep> endpoint_;
  std::array<fi_cq_msg_entry, 256> entries_{};
};

}  // namespace cofab::bench
