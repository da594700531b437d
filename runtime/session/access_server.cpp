#include "session/access_server.hpp"

#include "support/log.hpp"

namespace cofab::detail {

using protocol::violation;

std::byte* access_server::require(std::uint64_t region, std::uint64_t offset, std::uint64_t size,
                                  bool exposure::* right) {
  std::byte* const memory = exposed_.resolve(region, offset, size, right);
  if (!memory) raise(errc::peer_lost, "the peer named memory that it has no access to");
  return memory;
}

void access_server::on_record(const protocol::write_bytes& record) {
  protocol::writer(require(record.region, record.offset, record.payload.size(), &exposure::writable))
      .put_bytes(record.payload);
  ++written_;
  context_.acknowledge_soon();
}

void access_server::on_record(const protocol::read_bytes& record) {
  if (record.size == 0) throw violation("it asked to read nothing");
  if (reads_.size() == protocol::max_reads) throw violation("it has too many reads unanswered");
  protocol::read_bytes left = record;
  if (!reads_.empty() || !reply(left)) reads_.push_back(left);
}

void access_server::pump() {
  while (!reads_.empty() && reply(reads_.front())) reads_.pop_front();
}

bool access_server::reply(protocol::read_bytes& request) {
  while (request.size != 0) {
    const std::byte* const memory = require(request.region, request.offset, request.size, &exposure::readable);
    const std::size_t taken = context_.frames.write_part(protocol::read_reply{{memory, request.size}});
    if (taken == 0) return false;
    request.offset += taken;
    request.size -= taken;
  }
  return true;
}

void access_server::on_record(const protocol::atomic_request& record) {
  if (record.kind > 1) throw violation("it asked for an atomic of an unknown kind");
  std::byte* const place = exposed_.resolve(record.region, record.offset, 8, &exposure::atomics);
  if (!place || reinterpret_cast<std::uintptr_t>(place) % 8 != 0)
    return context_.frames.write(protocol::atomic_result{});

  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(place));
  std::uint64_t before = record.expected;
  if (record.kind == static_cast<std::uint8_t>(atomic_kind::fetch_add)) {
    before = word.fetch_add(record.operand);
  } else {
    word.compare_exchange_strong(before, record.operand);
  }
  context_.frames.write(protocol::atomic_result{before, 1});
}

}  // namespace cofab::detail
