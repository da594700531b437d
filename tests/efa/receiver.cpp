#include "receiver.hpp"

#include <algorithm>
#include <bit>

namespace efa_stand_in {

void receiver::post(const ibv_recv_wr& wanted) {
  receives_.push_back({wanted.wr_id, {}});
  receives_.back().room.append(wanted.sg_list, static_cast<std::size_t>(wanted.num_sge));
  ++here_.network.at(of_.qp_num).unclaimed_receives;
}

void receiver::notice_packets() {
  mailbox::packet_set& filled = here_.network.at(of_.qp_num).filled;
  for (std::size_t word = 0; word < filled.size(); ++word) {
    for (std::uint64_t bits = filled[word] != 0 ? filled[word].exchange(0) : 0; bits != 0; bits &= bits - 1) {
      const std::size_t place = (word * 64) + static_cast<unsigned>(std::countr_zero(bits));
      under_way_.emplace(here_.network.contents(of_.qp_num).packets[place].arrives, place);
    }
  }
}

void receiver::progress() {
  notice_packets();
  while (!under_way_.empty() && under_way_.begin()->first <= clock::now()) {
    const std::size_t place = under_way_.extract(under_way_.begin()).mapped();
    deliver(here_.network.contents(of_.qp_num).packets[place]);
    here_.network.at(of_.qp_num).taken[place / 64] &= ~(std::uint64_t{1} << (place % 64));
  }
}

void receiver::deliver(const packet& arrived) {
  const receive into = receives_.front();
  receives_.pop_front();
  if (arrived.sent < latest_sent_) ++here_.counts.packets_overtaken;
  latest_sent_ = std::max(latest_sent_, arrived.sent);
  const status outcome = !here_.keys.allows(of_.pd, into.room, IBV_ACCESS_LOCAL_WRITE) ? status::bad_local_key
                         : size_of(into.room) < arrived.size                           ? status::receive_too_short
                                                                                       : status::ok;
  if (outcome == status::ok) scatter(std::span(arrived.bytes).first(arrived.size), into.room);
  completion_queue::of(of_.recv_cq)
      .add({into.id, IBV_WC_RECV, outcome, of_.qp_num, arrived.size, arrived.from_queue_pair, arrived.from_device,
            here_.has_address(of_.pd, arrived.from_device)});
}

void receiver::respond() {
  using enum transfer::stage;
  notice_packets();
  if (!under_way_.empty()) completion_queue::of(of_.recv_cq).notify();
  for (std::size_t index = 0; index < transfers_per_mailbox; ++index) {
    transfer& next = here_.network.at(of_.qp_num).transfers[index];
    if (!next.advance(asked, serving)) continue;
    next.answer = serve(next, here_.network.contents(of_.qp_num).transferred[index].data());
    ++(next.answer == status::ok ? here_.counts.transfers_served : here_.counts.transfers_refused);
    if (!next.advance(serving, answered)) next.now = free;
  }
}

status receiver::serve(const transfer& asked, std::byte* bytes) {
  if (!here_.has_address(of_.pd, asked.from_device)) return status::unknown_peer;
  std::byte* const memory = here_.keys.find(of_.pd, {asked.address, asked.size, asked.key},
                                            asked.writing ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ);
  if (!memory) return status::bad_remote_key;
  asked.writing ? std::copy_n(bytes, asked.size, memory) : std::copy_n(memory, asked.size, bytes);
  return status::ok;
}

}  // namespace efa_stand_in
