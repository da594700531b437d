#pragma once

#include <infiniband/efadv.h>

#include <deque>
#include <set>

#include "host.hpp"

namespace efa_stand_in {

struct completion {
  std::uint64_t id = 0;
  ibv_wc_opcode opcode = IBV_WC_SEND;
  status outcome = status::ok;
  std::uint32_t queue_pair = 0;
  std::uint32_t size = 0;
  std::uint32_t from_queue_pair = 0;
  std::uint32_t from_device = 0;
  bool knows_sender = false;
};

/// libefa's view of a queue, with the entry that later versions have added.
struct vendor_view : efadv_cq {
  bool (*is_unsolicited)(efadv_cq*) = [](efadv_cq* /*queue*/) { return false; };
};

class completion_queue : public ibv_cq_ex, public vendor_view {
 public:
  completion_queue(ibv_context& device, const ibv_cq_init_attr_ex& wanted);

  static completion_queue& of(ibv_cq* queue) noexcept { return of(reinterpret_cast<ibv_cq_ex*>(queue)); }
  static completion_queue& of(ibv_cq_ex* queue) noexcept { return *static_cast<completion_queue*>(queue); }
  static int arm(ibv_cq* queue, int solicited_only);

  void add(const completion& next) { waiting_.push_back(next); }
  /// Makes its channel readable, once for each `arm`.
  void notify() noexcept;
  void forget(queue_pair& closed, std::uint32_t number);

  std::set<queue_pair*> users;

 private:
  int take_next(bool after_progress);

  std::pmr::deque<completion> waiting_{&host::get().pool};
  completion current_;
  bool armed_ = false;
};

}  // namespace efa_stand_in
