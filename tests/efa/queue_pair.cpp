#include "queue_pair.hpp"

namespace efa_stand_in {
namespace {

void require(bool condition, int otherwise) {
  if (!condition) throw std::system_error(otherwise, std::generic_category());
}

void address(request& next, const ibv_ah& device, std::uint32_t number, std::uint32_t q_key) noexcept {
  next.to_device = device.handle;
  next.to_queue_pair = number;
  next.q_key = q_key;
}

}  // namespace

queue_pair::queue_pair(const ibv_qp_init_attr_ex& wanted) : ibv_qp_ex{}, limits_(wanted.cap) {
  require(limits_.max_send_wr <= most_sends && limits_.max_recv_wr <= most_receives, EINVAL);
  qp_base.context = wanted.pd->context;
  qp_base.qp_context = wanted.qp_context;
  qp_base.pd = wanted.pd;
  qp_base.send_cq = wanted.send_cq;
  qp_base.recv_cq = wanted.recv_cq;
  qp_base.qp_type = wanted.qp_type;
  offer_batches();
  here_.start_responder();
  qp_base.qp_num = here_.network.claim();
  here_.network.at(qp_base.qp_num).device = device_of(*qp_base.context);
  here_.queue_pairs.emplace(qp_base.qp_num, this);
  for (ibv_cq* const queue : {qp_base.send_cq, qp_base.recv_cq}) completion_queue::of(queue).users.insert(this);
  ring_for_packets();  // Its queue may be armed already.
}

queue_pair::~queue_pair() {
  for (ibv_cq* const queue : {qp_base.send_cq, qp_base.recv_cq})
    completion_queue::of(queue).forget(*this, qp_base.qp_num);
  here_.queue_pairs.erase(qp_base.qp_num);
  here_.network.release(qp_base.qp_num);
}

// Immediate data is left out: only zero-copy receives and remote completions use it, and cofab asks for neither.
void queue_pair::offer_batches() noexcept {
  wr_start = wr_abort = [](ibv_qp_ex* self) { of(self).batch_.clear(); };
  wr_send = [](ibv_qp_ex* self) { of(self).begin_request(IBV_WC_SEND, 0, 0); };
  wr_rdma_read = [](ibv_qp_ex* self, std::uint32_t key, std::uint64_t at) {
    of(self).begin_request(IBV_WC_RDMA_READ, key, at);
  };
  wr_rdma_write = [](ibv_qp_ex* self, std::uint32_t key, std::uint64_t at) {
    of(self).begin_request(IBV_WC_RDMA_WRITE, key, at);
  };
  wr_set_ud_addr = [](ibv_qp_ex* self, ibv_ah* device, std::uint32_t number, std::uint32_t q_key) {
    address(of(self).batch_.back(), *device, number, q_key);
  };
  wr_set_sge_list = [](ibv_qp_ex* self, std::size_t count, const ibv_sge* ranges) {
    of(self).batch_.back().local.append(ranges, count);
  };
  wr_set_inline_data_list = [](ibv_qp_ex* self, std::size_t count, const ibv_data_buf* pieces) {
    for (const ibv_data_buf& next : std::span(pieces, count))
      of(self).batch_.back().copied.append(static_cast<const std::byte*>(next.addr), next.length);
  };
  wr_complete = [](ibv_qp_ex* self) { return locked([self](host& /*here*/) { of(self).post(of(self).batch_); }); };
}

void queue_pair::begin_request(ibv_wc_opcode opcode, std::uint32_t key, std::uint64_t address) {
  request& next = batch_.emplace_back();
  next.id = wr_id;
  next.opcode = opcode;
  next.remote_key = key;
  next.remote_address = address;
}

void queue_pair::post(std::span<const request> batch) {
  require(qp_base.state == IBV_QPS_RTS, EINVAL);
  require(out_.outstanding() + batch.size() <= limits_.max_send_wr, ENOMEM);
  for (const request& next : batch) {
    const bool sends = next.opcode == IBV_WC_SEND;
    require(sends || has_rdma(), EOPNOTSUPP);
    require(!next.local.overflowed() && !next.copied.overflowed() && (sends || next.local.size() == 1), EINVAL);
  }
  for (const request& next : batch) out_.post(next);
}

int queue_pair::post_sends(ibv_qp* pair, ibv_send_wr* first, ibv_send_wr** refused) {
  return locked([&](host& /*here*/) {
    for (ibv_send_wr* wanted = first; wanted; wanted = wanted->next) {
      *refused = wanted;
      require(wanted->opcode == IBV_WR_SEND, EINVAL);
      request next;
      next.id = wanted->wr_id;
      address(next, *wanted->wr.ud.ah, wanted->wr.ud.remote_qpn, wanted->wr.ud.remote_qkey);
      next.local.append(wanted->sg_list, static_cast<std::size_t>(wanted->num_sge));
      if ((wanted->send_flags & IBV_SEND_INLINE) != 0) {
        for (const ibv_sge& range : std::exchange(next.local, {}))
          next.copied.append(reinterpret_cast<const std::byte*>(range.addr), range.length);
      }
      of(pair).post({&next, 1});
    }
  });
}

int queue_pair::post_receives(ibv_qp* pair, ibv_recv_wr* first, ibv_recv_wr** refused) {
  return locked([&, &self = of(pair)](host& /*here*/) {
    for (ibv_recv_wr* wanted = first; wanted; wanted = wanted->next) {
      *refused = wanted;
      require(self.in_.outstanding() < self.limits_.max_recv_wr, ENOMEM);
      self.in_.post(*wanted);
    }
  });
}

void queue_pair::modify(const ibv_qp_attr& wanted, int mask) {
  constexpr std::uint8_t without_end = 7;
  if ((mask & IBV_QP_QKEY) != 0) here_.network.at(qp_base.qp_num).q_key = wanted.qkey;
  if ((mask & IBV_QP_RNR_RETRY) != 0) out_.retries_for_ever = wanted.rnr_retry == without_end;
  if ((mask & IBV_QP_STATE) == 0) return;
  qp_base.state = wanted.qp_state;
  if (wanted.qp_state == IBV_QPS_RTR) here_.network.open(qp_base.qp_num);
}

void queue_pair::progress() {
  out_.progress();
  in_.progress();
}

}  // namespace efa_stand_in

using namespace efa_stand_in;

ibv_qp* efadv_create_qp_ex(ibv_context* /*ibvctx*/, ibv_qp_init_attr_ex* attr_ex, efadv_qp_init_attr* /*efa_attr*/,
                           std::uint32_t /*inlen*/) {
  ibv_qp* made = nullptr;
  locked([&](host& /*here*/) { made = &std::make_unique<queue_pair>(*attr_ex).release()->qp_base; });
  return made;
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) { return &queue_pair::of(qp); }

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  return locked([&](host& /*here*/) { queue_pair::of(qp).modify(*attr, attr_mask); });
}

int ibv_destroy_qp(ibv_qp* qp) {
  return locked([qp](host& /*here*/) { const std::unique_ptr<queue_pair> closed(&queue_pair::of(qp)); });
}

int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*op*/, std::uint32_t /*flags*/) { return 0; }
