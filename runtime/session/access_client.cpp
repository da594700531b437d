#include "session/access_client.hpp"

#include "protocol/descriptor.hpp"
#include "support/internals.hpp"

namespace cofab::detail {

using protocol::violation;

std::span<std::byte> access_client::cursor::rest(const transfer_operation& op) noexcept {
  for (; entry < op.entries; ++entry, offset = 0) {
    const std::span<std::byte> bytes = op.entry(op, entry).local.bytes;
    if (offset < bytes.size()) return bytes.subspan(offset);
  }
  return {};
}

void access_client::submit(transfer_operation& op) {
  const bool reading = op.way == direction::read;
  request_queue<transfer_operation>& queue = reading ? reads_ : writes_;
  if (!queue.waiting.empty() || !(reading ? send_read(op) : send_write(op))) return queue.waiting.push_back(op);
  queue.asked.push_back(op);
  context_.frames.note_departure();
}

void access_client::submit(atomic_operation& op) {
  atomics_.waiting.push_back(op);
  send_atomics();
}

// Requests are short, so they go before the writes, which could take every frame.
void access_client::pump() {
  if (halted_) return;
  send_atomics();
  send_reads();
  send_writes();
}

void access_client::send_writes() {
  while (!writes_.waiting.empty() && send_write(writes_.waiting.front())) {
    writes_.asked.push_back(writes_.waiting.front());
    context_.frames.note_departure();
  }
}

void access_client::send_reads() {
  while (!reads_.waiting.empty() && send_read(reads_.waiting.front())) {
    reads_.asked.push_back(reads_.waiting.front());
    context_.frames.note_departure();
  }
}

// These two return whether all of it has gone.

bool access_client::send_write(transfer_operation& op) {
  cursor next = op.last_record == 0 ? cursor() : next_write_;
  for (; next.entry < op.entries; next = {next.entry + 1, 0}) {
    const auto [local, remote] = op.entry(op, next.entry);
    while (next.offset < local.bytes.size()) {
      const std::size_t taken = context_.frames.write_part(
          protocol::write_bytes{internals::descriptor(remote)->region, internals::offset(remote) + next.offset,
                                local.bytes.subspan(next.offset)});
      if (taken == 0) {
        next_write_ = next;
        return false;
      }
      op.last_record = ++writes_.records;
      next.offset += taken;
    }
  }
  return true;
}

bool access_client::send_read(transfer_operation& op) {
  for (next_read_ = op.last_record == 0 ? 0 : next_read_; next_read_ < op.entries; ++next_read_) {
    const auto [local, remote] = op.entry(op, next_read_);
    if (local.bytes.empty()) continue;
    const protocol::read_bytes record{internals::descriptor(remote)->region, internals::offset(remote),
                                      local.bytes.size()};
    if (reads_.records - reads_.answered == protocol::max_reads || !context_.frames.try_write(record)) return false;
    op.last_record = ++reads_.records;
  }
  return true;
}

void access_client::send_atomics() {
  while (!atomics_.waiting.empty() && atomics_.records - atomics_.answered < protocol::max_atomics) {
    atomic_operation& op = atomics_.waiting.front();
    const protocol::atomic_request record{internals::descriptor(op.target)->region, internals::offset(op.target),
                                          op.operand, op.expected, static_cast<std::uint8_t>(op.kind)};
    if (!context_.frames.try_write(record)) return;
    op.committed = true;
    atomics_.asked.push_back(op);
    ++atomics_.records;
    context_.frames.note_departure();
  }
}

void access_client::on_record(const protocol::written& record) {
  if (record.number <= writes_.answered || record.number > writes_.records)
    throw violation("it confirmed a write that was never made");
  writes_.answered = record.number;
  context_.progress.feed();
  while (!writes_.asked.empty() && writes_.asked.front().last_record <= record.number) {
    context_.frames.note_arrival();
    context_.complete_transfer(writes_.asked.front());
  }
}

void access_client::on_record(const protocol::read_reply& record) {
  if (reads_.answered == reads_.records) throw violation("it answered a read that was never made");
  transfer_operation& op = (reads_.asked.empty() ? reads_.waiting : reads_.asked).front();
  const std::span<std::byte> into = next_reply_.rest(op);
  if (record.payload.size() > into.size()) throw violation("it answered a read with too many bytes");
  protocol::writer(into.data()).put_bytes(record.payload);
  context_.progress.feed();
  next_reply_.offset += record.payload.size();
  if (record.payload.size() != into.size()) return;
  if (!reads_.waiting.empty()) context_.wake();
  if (++reads_.answered != op.last_record || reads_.asked.empty()) return;
  next_reply_ = {};
  context_.frames.note_arrival();
  context_.complete_transfer(op);
}

void access_client::on_record(const protocol::atomic_result& record) {
  if (atomics_.asked.empty()) throw violation("it answered an atomic that was never asked");
  atomic_operation& op = atomics_.asked.front();
  ++atomics_.answered;
  op.value = record.before;
  context_.progress.feed();
  if (!atomics_.waiting.empty()) context_.wake();
  context_.complete(op, record.applied != 0 ? std::error_code() : errc::access_denied);
}

void access_client::halt(std::error_code reason) noexcept {
  halted_ = true;
  context_.complete_all(atomics_.waiting, reason);
  for (list<transfer_operation>* const waiting : {&writes_.waiting, &reads_.waiting}) {
    list<transfer_operation> ending;
    ending.splice(*waiting);
    if (!ending.empty() && ending.front().last_record != 0) waiting->push_back(ending.front());
    context_.complete_all(ending, reason);
  }
}

void access_client::abandon(std::error_code reason) noexcept {
  const auto end_all = [&](auto& queue) {
    context_.complete_all(queue.asked, reason);
    context_.complete_all(queue.waiting, reason);
  };
  end_all(writes_);
  end_all(reads_);
  end_all(atomics_);
}

}  // namespace cofab::detail
