#include "sender.hpp"

#include <algorithm>
#include <bit>

namespace efa_stand_in {
namespace {

// A stopped process serves no reads or writes, as if its host had died.
constexpr auto patience = std::chrono::seconds(5);

std::optional<std::size_t> take_place(mailbox::packet_set& taken) noexcept {
  for (std::size_t word = 0; word < taken.size(); ++word) {
    for (std::uint64_t seen = taken[word]; seen != UINT64_MAX;) {
      const auto bit = static_cast<unsigned>(std::countr_one(seen));
      if (taken[word].compare_exchange_weak(seen, seen | (std::uint64_t{1} << bit))) return (word * 64) + bit;
    }
  }
  return std::nullopt;
}

bool take_one(std::atomic<std::int32_t>& count) noexcept {
  for (std::int32_t seen = count; seen > 0;) {
    if (count.compare_exchange_weak(seen, seen - 1)) return true;
  }
  return false;
}

}  // namespace

sender::~sender() {
  for (job& next : jobs_) withdraw(next);
}

void sender::post(const request& next) {
  const clock::time_point now = clock::now();
  job& made = jobs_.emplace_back(job{next, now, now + here_.latency(), std::nullopt, 0, std::nullopt});
  made.outcome = advance(made);
  completion_queue::of(of_.send_cq).notify();
}

void sender::progress() {
  if (jobs_.empty()) return;
  const clock::time_point now = clock::now();
  jobs_.remove_if([&](job& next) {
    if (!next.outcome) next.outcome = advance(next);
    if (!next.outcome && now - next.posted > patience) next.outcome = status::unresponsive;
    if (!next.outcome || now < next.completes) return false;
    withdraw(next);
    completion_queue::of(of_.send_cq).add({next.id, next.opcode, *next.outcome, of_.qp_num});
    return true;
  });
}

bool sender::may_touch_memory(const job& next) const noexcept {
  return here_.keys.allows(of_.pd, next.local, next.opcode == IBV_WC_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0);
}

std::optional<status> sender::advance(job& next) {
  if (next.transfer_index) return collect(next);
  if (!may_touch_memory(next)) return status::bad_local_key;
  if (size_of(next.local) > (next.opcode == IBV_WC_SEND ? largest_packet : largest_transfer)) return status::too_long;
  if (const status injected = here_.network.fault(next.to_device); injected != status::ok) {
    ++here_.counts.injected_failures;
    return injected;
  }
  next.target = here_.network.incarnation(next.to_queue_pair);
  if (next.target == 0) return status::no_such_queue_pair;
  const mailbox& to = here_.network.at(next.to_queue_pair);
  if (to.device != next.to_device || to.q_key != next.q_key) return status::no_such_queue_pair;
  return next.opcode == IBV_WC_SEND ? send_packet(next) : ask(next);
}

std::optional<status> sender::send_packet(job& next) {
  mailbox& to = here_.network.at(next.to_queue_pair);
  if (!take_one(to.unclaimed_receives)) {
    ++here_.counts.receivers_not_ready;
    return retries_for_ever ? std::nullopt : std::optional(status::receiver_not_ready);
  }
  const std::optional<std::size_t> place = take_place(to.taken);
  if (!place) {
    ++to.unclaimed_receives;
    return std::nullopt;
  }
  packet& made = here_.network.contents(next.to_queue_pair).packets[*place];
  made.sent = next.posted;
  made.arrives = next.completes;
  made.from_device = device_of(*of_.context);
  made.from_queue_pair = of_.qp_num;
  made.size = static_cast<std::uint32_t>(next.copied.size() + size_of(next.local));
  gather(next.local, std::ranges::copy(next.copied, made.bytes.data()).out);
  to.filled[*place / 64] |= std::uint64_t{1} << (*place % 64);
  if (to.rings_for_packets.exchange(false)) here_.network.ring(to);
  return status::ok;
}

std::optional<status> sender::ask(job& next) {
  using enum transfer::stage;
  mailbox& to = here_.network.at(next.to_queue_pair);
  for (std::size_t index = 0; index < to.transfers.size(); ++index) {
    transfer& made = to.transfers[index];
    if (!made.advance(free, filling)) continue;
    made.writing = next.opcode == IBV_WC_RDMA_WRITE;
    made.from_device = device_of(*of_.context);
    made.key = next.remote_key;
    made.address = next.remote_address;
    made.size = static_cast<std::uint32_t>(size_of(next.local));
    if (made.writing) gather(next.local, here_.network.contents(next.to_queue_pair).transferred[index].data());
    made.now = asked;
    next.transfer_index = index;
    here_.network.ring(to);
    break;
  }
  return std::nullopt;
}

std::optional<status> sender::collect(job& next) {
  const auto target_lives = [&] { return here_.network.incarnation(next.to_queue_pair) == next.target; };
  const transfer& asked = here_.network.at(next.to_queue_pair).transfers[*next.transfer_index];
  if (!target_lives()) return status::no_such_queue_pair;
  if (asked.now != transfer::stage::answered) return std::nullopt;
  status answer = asked.answer;
  if (answer == status::ok && next.opcode == IBV_WC_RDMA_READ) {
    // Closing a mailbox wipes it, so the bytes count only if it is still open after they have been taken.
    const std::byte* const from = here_.network.contents(next.to_queue_pair).transferred[*next.transfer_index].data();
    const std::pmr::vector<std::byte> bytes(from, from + size_of(next.local), &here_.pool);
    answer = !target_lives() ? status::no_such_queue_pair : may_touch_memory(next) ? answer : status::bad_local_key;
    if (answer == status::ok) scatter(bytes, next.local);
  }
  withdraw(next);
  return answer;
}

void sender::withdraw(job& next) noexcept {
  using enum transfer::stage;
  const std::optional<std::size_t> index = std::exchange(next.transfer_index, std::nullopt);
  if (!index || here_.network.at(next.to_queue_pair).incarnation != next.target) return;
  transfer& ours = here_.network.at(next.to_queue_pair).transfers[*index];
  if (!ours.advance(asked, free) && !ours.advance(serving, abandoned)) ours.now = free;
}

}  // namespace efa_stand_in
