#pragma once

#include "receiver.hpp"
#include "sender.hpp"

namespace efa_stand_in {

/// A queue pair for reliable datagrams, as libibverbs presents it. It is made and destroyed under the host's mutex.
class queue_pair : public ibv_qp_ex {
 public:
  /// Throws std::system_error.
  explicit queue_pair(const ibv_qp_init_attr_ex& wanted);
  queue_pair(const queue_pair&) = delete;
  queue_pair& operator=(const queue_pair&) = delete;
  ~queue_pair();

  static queue_pair& of(ibv_qp* pair) noexcept { return of(reinterpret_cast<ibv_qp_ex*>(pair)); }
  static queue_pair& of(ibv_qp_ex* pair) noexcept { return *static_cast<queue_pair*>(pair); }
  static int post_sends(ibv_qp* pair, ibv_send_wr* first, ibv_send_wr** refused);
  static int post_receives(ibv_qp* pair, ibv_recv_wr* first, ibv_recv_wr** refused);

  void modify(const ibv_qp_attr& wanted, int mask);
  void progress();
  void respond() { in_.respond(); }
  void ring_for_packets() noexcept { here_.network.at(qp_base.qp_num).rings_for_packets = true; }

 private:
  void offer_batches() noexcept;
  void begin_request(ibv_wc_opcode opcode, std::uint32_t key, std::uint64_t address);
  /// All or none. Throws std::system_error.
  void post(std::span<const request> batch);

  host& here_ = host::get();
  ibv_qp_cap limits_;
  sender out_{qp_base};
  receiver in_{qp_base};
  std::vector<request> batch_;
};

}  // namespace efa_stand_in
