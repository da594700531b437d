#include "transfer/access_client.hpp"

#include "protocol/descriptor.hpp"
#include "support/internals.hpp"

namespace cofab::detail {
namespace {

using protocol::refuse;

// A read is asked for in parts, so that one which is given up does not hold the link for long.
constexpr std::size_t largest_read_record = std::size_t{256} << 10U;
constexpr std::size_t most_bytes_awaited = std::size_t{1} << 20U;

void note_record(transfer_operation& op, std::uint64_t number, std::size_t bytes) noexcept {
  if (op.first_record == 0) op.first_record = number;
  op.last_record = number;
  op.next.offset += bytes;
}

}  // namespace

// Asking

void access_client::submit(transfer_operation& op) {
  const bool reading = op.way == direction::read;
  transfer_queue& queue = reading ? reads_ : writes_;
  if (!queue.waiting.empty() || !(reading ? send_read(op) : send_write(op))) return queue.waiting.push_back(op);
  queue.asked.push_back(op);
  host_.frames.note_departure();
}

void access_client::submit(atomic_operation& op) {
  atomics_.waiting.push_back(op);
  send_atomics();
}

// Requests are short, so they go before the writes, which could take every frame.
void access_client::pump() {
  send_atomics();
  send_all(reads_, &access_client::send_read);
  send_all(writes_, &access_client::send_write);
}

void access_client::send_all(transfer_queue& queue, bool (access_client::*send)(transfer_operation&)) {
  while (!queue.waiting.empty() && (this->*send)(queue.waiting.front())) {
    queue.asked.push_back(queue.waiting.front());
    host_.frames.note_departure();
  }
}

inline bool access_client::name_loan(const transfer_operation& op) {
  if (op.loan != borrowing_ && !host_.frames.try_write(protocol::borrow{op.loan})) return false;
  borrowing_ = op.loan;
  return true;
}

// These two return whether all of it has gone.

bool access_client::send_write(transfer_operation& op) {
  if (!name_loan(op)) return false;
  for (transfer_position& next = op.next; next.entry < op.entries; next = {next.entry + 1, 0}) {
    const auto [local, remote] = op.entry(op, next.entry);
    while (next.offset < local.bytes.size()) {
      if (writes_.unanswered() == protocol::max_writes) return false;
      const std::size_t taken = host_.frames.write_part(protocol::write_bytes{internals::descriptor(remote)->region,
                                                                              internals::offset(remote) + next.offset,
                                                                              local.bytes.subspan(next.offset)});
      if (taken == 0) return false;
      note_record(op, ++writes_.records, taken);
    }
  }
  return true;
}

bool access_client::send_read(transfer_operation& op) {
  if (!name_loan(op)) return false;
  for (transfer_position& next = op.next; next.entry < op.entries; next = {next.entry + 1, 0}) {
    const auto [local, remote] = op.entry(op, next.entry);
    while (next.offset < local.bytes.size()) {
      const std::size_t size = std::min(local.bytes.size() - next.offset, largest_read_record);
      const protocol::read_bytes record{internals::descriptor(remote)->region, internals::offset(remote) + next.offset,
                                        size};
      if (reads_.unanswered() == protocol::max_reads || bytes_awaited_ >= most_bytes_awaited) return false;
      if (!host_.frames.try_write(record)) return false;
      replies_.push_back({&op, local.bytes.subspan(next.offset, size)});
      bytes_awaited_ += size;
      note_record(op, ++reads_.records, size);
    }
  }
  return true;
}

void access_client::send_atomics() {
  while (!atomics_.waiting.empty() && atomics_.unanswered() < protocol::max_atomics) {
    atomic_operation& op = atomics_.waiting.front();
    const protocol::atomic_request record{internals::descriptor(op.target)->region, internals::offset(op.target),
                                          op.operand, op.expected, static_cast<std::uint8_t>(op.kind)};
    if (!host_.frames.try_write(record)) return;
    op.record = ++atomics_.records;
    atomics_.asked.push_back(op);
    host_.frames.note_departure();
  }
}

// Answers

void access_client::on_record(const protocol::written& record) {
  if (record.number <= writes_.answered || record.number > writes_.records)
    refuse("it confirmed a write that was never made");
  confirm_writes(record.number);
}

void access_client::on_record(const protocol::write_refused& record) {
  if (record.number <= writes_.answered || record.number > writes_.records)
    refuse("it refused a write that was never made");
  confirm_writes(record.number - 1);
  const list<transfer_operation>& oldest = writes_.asked.empty() ? writes_.waiting : writes_.asked;
  if (!oldest.empty() && oldest.front().first_record != 0 && oldest.front().first_record <= record.number) {
    oldest.front().result = errc::access_denied;
    stop(writes_, oldest.front(), errc::access_denied);
  }
  confirm_writes(record.number);
}

void access_client::confirm_writes(std::uint64_t count) {
  writes_.answered = count;
  host_.note_progress();
  while (!writes_.asked.empty() && writes_.asked.front().last_record <= count) {
    host_.frames.note_arrival();
    host_.complete_transfer(writes_.asked.front());
  }
  if (!writes_.waiting.empty()) host_.wake();
  if (in_doubt_) review_doubt();
}

void access_client::on_record(const protocol::read_reply& record) {
  if (replies_.empty()) refuse("it answered a read that was never made");
  auto& [op, into] = replies_.front();
  if (record.payload.size() > into.size()) refuse("it answered a read with too many bytes");
  if (op) protocol::writer(into.data()).put_bytes(record.payload);
  into = into.subspan(record.payload.size());
  bytes_awaited_ -= record.payload.size();
  host_.note_progress();
  if (into.empty()) end_reply();
}

void access_client::on_record(const protocol::read_refused& record) {
  if (replies_.empty() || record.number != reads_.answered + 1) refuse("it refused a read that was never made");
  const auto [op, into] = replies_.front();
  bytes_awaited_ -= into.size();
  if (op) stop(reads_, *op, op->result = errc::access_denied);
  end_reply();
}

void access_client::end_reply() {
  replies_.pop_front();
  ++reads_.answered;
  if (!reads_.waiting.empty()) host_.wake();
  if (reads_.asked.empty() || reads_.asked.front().last_record != reads_.answered) return;
  host_.frames.note_arrival();
  host_.complete_transfer(reads_.asked.front());
}

void access_client::on_record(const protocol::atomic_result& record) {
  if (atomics_.unanswered() == 0) refuse("it answered an atomic that was never asked");
  ++atomics_.answered;
  host_.note_progress();
  if (!atomics_.waiting.empty()) host_.wake();
  if (in_doubt_) review_doubt();
  if (atomics_.asked.empty() || atomics_.asked.front().record != atomics_.answered) return;
  atomic_operation& op = atomics_.asked.front();
  op.value = record.before;
  host_.complete(op, record.applied != 0 ? std::error_code() : errc::access_denied);
}

// Giving up

bool access_client::stop(transfer_queue& queue, transfer_operation& op, std::error_code reason) noexcept {
  if (op.next.entry == op.entries) return false;
  op.next.entry = op.entries;
  op.result = reason;
  host_.wake();
  if (op.last_record > queue.answered) {
    queue.asked.push_back(op);
    return false;
  }
  host_.complete(op, reason);
  return true;
}

bool access_client::cancel(transfer_operation& op, cancellation type) noexcept {
  const bool begun = op.last_record != 0 || op.next.entry != 0 || op.next.offset != 0;
  if (begun && !is_terminal(type)) return false;
  transfer_queue& queue = op.way == direction::read ? reads_ : writes_;
  if (stop(queue, op, cancelled())) return true;
  if (!is_final(type)) return false;
  queue.given_up = std::max(queue.given_up, op.last_record);
  for (awaited_reply& next : replies_) {
    if (next.op == &op) next.op = nullptr;
  }
  host_.complete(op, cancelled());
  review_doubt();
  return true;
}

bool access_client::cancel(atomic_operation& op, cancellation type) noexcept {
  if (op.record != 0 && !is_final(type)) return false;
  atomics_.given_up = std::max(atomics_.given_up, op.record);
  host_.complete(op, cancelled());
  review_doubt();
  return true;
}

void access_client::review_doubt() noexcept {
  const bool in_doubt = writes_.answered < writes_.given_up || atomics_.answered < atomics_.given_up;
  if (std::exchange(in_doubt_, in_doubt) != in_doubt) in_doubt ? rma_.begin_doubt() : rma_.end_doubt();
  host_.wake();
}

void access_client::halt(std::error_code reason) noexcept {
  host_.complete_all(atomics_.waiting, reason);
  for (transfer_queue* const queue : {&writes_, &reads_}) {
    while (!queue->waiting.empty()) stop(*queue, queue->waiting.front(), reason);
  }
}

void access_client::give_up_all() noexcept {
  const auto cancel_all = [this](auto& queue) {
    while (!queue.idle()) cancel((queue.asked.empty() ? queue.waiting : queue.asked).front(), cancellation::abandon);
  };
  cancel_all(writes_);
  cancel_all(reads_);
  cancel_all(atomics_);
}

void access_client::abandon(std::error_code reason) noexcept {
  replies_.clear();
  const auto end_all = [&](auto& queue) {
    host_.complete_all(queue.asked, reason);
    host_.complete_all(queue.waiting, reason);
  };
  end_all(writes_);
  end_all(reads_);
  end_all(atomics_);
}

}  // namespace cofab::detail
