#include "paths/rail.hpp"

namespace cofab::detail {

rail::rail(session_context& context, rail_user& user, link_ptr own, protocol::role side, path& over,
           std::uint64_t number)
    : epoch(number),
      route(&over),
      nics{own->nic()},
      life(side),
      context_(context),
      user_(user),
      own_(std::move(own)),
      window(context, *own_, own_fences_),
      revocations(context, window, own_fences_) {
  own_->report_to(*this, context.stats);
  if (side == protocol::role::dialler) own_fences_.request();  // It speaks first.
  ++over.rails;
}

rail::~rail() {
  close_link();
  window.lose();
  --route->rails;
  route->bytes += window.bytes_moved();
}

void rail::sever() noexcept {
  if (!std::exchange(severed_, true)) own_->sever();
  context_.wake();
}

protocol::rail_open rail::announcement() {
  const bool flushes = own_->traits().write_needs_flush;
  const remote_span word = flushes ? window.claimed.word_to_flush_from(nics, *context_.memory) : remote_span{};
  return {epoch, nics.ours, context_.mark, word.key, word.address};
}

void rail::pump() {
  send_fences();
  revocations.release_settled();
}

void rail::settle(const std::shared_ptr<revocation>& pending) {
  const bool claimed = pending->claimed_by()[context_.mark];
  if (claimed) revocations_to_tell_.push_back(pending->region().descriptor()->region);
  revocations.add(pending, claimed);
}

bool rail::send(const auto& record) {
  const std::size_t size = protocol::encoded_size(record);
  const std::span<std::byte> room = own_->begin_frame(size);
  if (room.empty()) return false;
  protocol::encode(record, 0, room.data());
  own_->send_frame(size);
  return true;
}

void rail::send_fences() {
  if (severed_) return;
  while (!revocations_to_tell_.empty() && send(protocol::region_revoked{revocations_to_tell_.back()}))
    revocations_to_tell_.pop_back();
  own_fences_.send_due([this]<class Record>(const Record& record) {
    return (std::same_as<Record, protocol::fence> ? revocations_to_tell_.empty() : window.reported(answer_after_)) &&
           send(record);
  });
}

void rail::tick() {
  if (life.announced()) own_->tick();  // Until then the dialler may have no receive for a heartbeat.
  if (std::exchange(bytes_at_tick_, window.bytes_moved()) == window.bytes_moved()) window.pace().forget_rate();
}

unsigned rail::count_quiet_check() noexcept {
  const bool moved = std::exchange(bytes_at_check_, window.bytes_moved()) != window.bytes_moved();
  // A link speaks up only when it has room, so whatever still waits must ask again before the next check.
  if (refusing) context_.wake();
  const bool waits = window.busy() || std::exchange(refusing, false) || !is_open();
  return quiet_checks_ = waits && !moved ? quiet_checks_ + 1 : 0;
}

void rail::on_broken(std::error_code code, std::string_view reason) {
  if (code == errc::protocol_violation) return context_.fail(code);
  if (severed_) return;
  life.broke();
  why_broken = reason;
  context_.wake();
}

void rail::on_frame(std::span<const std::byte> records) {
  if (records.empty()) return;
  try {
    const auto take = [this]<class Record>(const Record& record, std::uint8_t /*lane*/) {
      if constexpr (std::same_as<Record, protocol::region_revoked>) {
        window.claimed.on_revoked(record.number);
        answer_after_ = window.mark();
      } else {
        own_fences_.heard(record);
      }
    };
    protocol::parse_as<protocol::fence, protocol::fenced, protocol::region_revoked>(protocol::reader(records), take);
  } catch (const protocol::violation&) {
    return context_.fail(errc::protocol_violation);
  }
  life.peer_spoke();
  window.retire();
}

void rail::on_writable() {
  try {
    send_fences();
  } catch (const std::bad_alloc&) {
    context_.fail(errc::out_of_resources);
  }
  user_.on_room();
}

void rail::on_transferred(unsigned slot, std::uint64_t fetched) { window.on_transferred(slot, fetched); }

}  // namespace cofab::detail
