#include "transfer/transfer_rail.hpp"

#include "support/marks.hpp"

namespace cofab::detail {

transfer_rail::transfer_rail(transfer_host& host, rail_user& user, std::uint8_t seat, origin from)
    : rail(host, {std::move(from.over), from.route, from.side, from.which}),
      host_(host),
      user_(user),
      seat_(seat),
      chunks(host, *link_, fences_),
      revocations(host, chunks, fences_) {
  link_->report_transfers_to(*this);
  if (from.side == protocol::role::dialler) fences_.request();  // It speaks first.
}

transfer_rail::~transfer_rail() {
  close_link();
  chunks.lose();
  route.bytes += chunks.bytes_moved();
}

protocol::rail_open transfer_rail::announcement() {
  host_.may_reach_memory();
  const bool flushes = link_->traits().write_needs_flush;
  const remote_span word = flushes ? chunks.claimed.word_to_flush_from(nics, *host_.memory) : remote_span{};
  return {epoch, nics.ours, seat_, word.key, word.address};
}

void transfer_rail::on_announced(const protocol::rail_open& theirs) {
  if (theirs.seat >= protocol::claim_seats) protocol::refuse("it named a seat that does not exist");
  chunks.claimed.seat = theirs.seat;
  chunks.flush_word = {theirs.address, sizeof(std::uint64_t), theirs.key};
}

bool transfer_rail::pump() {
  send_fences();
  revocations.release_settled();
  if (!revocations.overdue()) return true;
  mark<"a revocation closes a rail that did not answer">();
  return false;
}

void transfer_rail::tick() {
  rail::tick();
  if (std::exchange(bytes_at_tick_, bytes_moved()) == bytes_moved()) chunks.pace().forget_rate();
}

void transfer_rail::settle(const std::shared_ptr<revocation>& pending) {
  assert(life.announced());
  const bool claimed = pending->claimed_by()[seat_];
  if (claimed) revocations_to_tell_.push_back(pending->region().descriptor()->region);
  revocations.add(pending, claimed);
}

// Our fence follows the revocations that it is to cover. Our answer follows the posts that the peer's may concern.
void transfer_rail::send_fences() {
  if (severed()) return;
  while (!revocations_to_tell_.empty() && send(protocol::region_revoked{revocations_to_tell_.back()}))
    revocations_to_tell_.pop_back();
  fences_.send_due([this]<class Record>(const Record& record) {
    if constexpr (std::same_as<Record, protocol::fence>) {
      if (revocations_to_tell_.empty()) return send(record);
      mark<"a fence waits behind a revocation that the link refused">();
    } else {
      if (chunks.reported(answer_after_)) return send(record);
      mark<"a fence's answer waits for posts to a revoked region">();
    }
    return false;
  });
}

void transfer_rail::on_frame(std::span<const std::byte> records) {
  if (records.empty()) return;
  using namespace protocol;
  try {
    const auto take = [this]<class Record>(const Record& record, std::uint8_t /*lane*/) {
      if constexpr (std::same_as<Record, region_revoked>) {
        chunks.claimed.on_revoked(record.number);
        answer_after_ = chunks.last_taken();
      } else if constexpr (!std::same_as<Record, padding>) {
        fences_.heard(record);
        life.peer_spoke();
      }
    };
    parse_as<fence, fenced, region_revoked, padding>(reader(records), take);
  } catch (const violation&) {
    return host_.fail(errc::protocol_violation);
  }
  chunks.retire();
}

void transfer_rail::on_writable() {
  host_.attempt([this] { send_fences(); });
  user_.on_room();
}

}  // namespace cofab::detail
