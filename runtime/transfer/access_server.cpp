#include "transfer/access_server.hpp"

namespace cofab::detail {

using protocol::violation;

void access_server::on_record(const protocol::write_bytes& record) {
  std::byte* const memory = exposed_.resolve(record.region, record.offset, record.payload.size(), &exposure::writable);
  ++written_;
  if (!memory || is_recalled(loan_)) return host_.frames.write(protocol::write_refused{acknowledged_ = written_});
  protocol::writer(memory).put_bytes(record.payload);
  host_.acknowledge_soon();
}

void access_server::on_record(const protocol::read_bytes& record) {
  if (record.size == 0) throw violation("it asked to read nothing");
  if (reads_.size() == protocol::max_reads) throw violation("it has too many reads unanswered");
  unanswered_read left{record, loan_};
  if (!reads_.empty() || !reply(left)) reads_.push_back(left);
}

void access_server::pump() {
  if (reads_.empty()) return;
  const access_gate::pass touching(host_.owner.gate);
  while (!reads_.empty() && reply(reads_.front())) reads_.pop_front();
}

bool access_server::reply(unanswered_read& request) {
  while (request.size != 0) {
    const std::byte* const memory = exposed_.resolve(request.region, request.offset, request.size, &exposure::readable);
    if (!memory || is_recalled(request.loan)) {
      if (!host_.frames.try_write(protocol::read_refused{replied_ + 1})) return false;
      break;
    }
    const std::size_t taken = host_.frames.write_part(protocol::read_reply{{memory, request.size}});
    if (taken == 0) return false;
    request.offset += taken;
    request.size -= taken;
  }
  ++replied_;
  return true;
}

void access_server::recall(std::uint64_t loan) {
  if (recalled_.insert(loan).second) host_.frames.write(protocol::recall{loan, 1});
}

void access_server::forget(std::uint64_t loan) {
  if (recalled_.erase(loan) != 0) host_.frames.write(protocol::recall{loan, 0});
}

void access_server::on_record(const protocol::atomic_request& record) {
  if (record.kind > 1) throw violation("it asked for an atomic of an unknown kind");
  std::byte* const place = exposed_.resolve(record.region, record.offset, 8, &exposure::atomics);
  if (!place || reinterpret_cast<std::uintptr_t>(place) % 8 != 0) return host_.frames.write(protocol::atomic_result{});

  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(place));
  std::uint64_t before = record.expected;
  if (record.kind == static_cast<std::uint8_t>(atomic_kind::fetch_add)) {
    before = word.fetch_add(record.operand);
  } else {
    word.compare_exchange_strong(before, record.operand);
  }
  host_.frames.write(protocol::atomic_result{before, 1});
}

}  // namespace cofab::detail
