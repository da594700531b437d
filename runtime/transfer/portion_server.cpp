#include "transfer/portion_server.hpp"

#include "memory/region_state.hpp"
#include "support/log.hpp"
#include "support/marks.hpp"

namespace cofab::detail {

using protocol::portion_outcome;

portion_server::portion::portion(staging& through, const protocol::portion_ask& record)
    : id(record.id), loan(record.loan), reads(record.reads != 0), copies(through) {
  for (protocol::reader in(record.payload); !in.rest().empty();) {
    protocol::portion_piece& next = pieces.emplace_back();
    in.get(next.region, next.offset, next.size);
    size += next.size;
    if (next.size == 0 || size > protocol::largest_portion || pieces.size() > protocol::max_portion_pieces)
      protocol::refuse("it asked for a portion that is too large, or has an empty piece");
  }
  if (pieces.empty()) protocol::refuse("it asked for a portion with no pieces");
}

void portion_server::on_record(const protocol::portion_ask& record) {
  if (record.id != ++last_id_ || portions_.size() == protocol::max_portions)
    protocol::refuse("it asked for a portion out of turn, or for too many");
  portions_.emplace_back(host_.staged(), record);
  host_.wake();
}

void portion_server::on_record(const protocol::portion_end& record) {
  const auto found = std::ranges::find(portions_, record.id, &portion::id);
  if (record.id > last_id_) protocol::refuse("it ended a portion that it never asked for");
  host_.wake();
  stalled_ = {};
  if (record.stores != 0) {
    if (found == portions_.end() || found->now != step::lent || found->reads)
      protocol::refuse("it would store a portion that was not lent for that");
    found->now = step::storing;
    return start_copies(*found);
  }
  if (found == portions_.end()) return;  // It has crossed our answer.
  interrupt(*found);
  if (found->now == step::storing) {
    mark<"a store is given up">();
    answer(*found, outcome_of(*found));
  }
  portions_.erase(found);
}

bool portion_server::is_allowed(const portion& next) {
  const auto right = next.reads ? &exposure::loadable : &exposure::storable;
  return !loans_.is_recalled(next.loan) && std::ranges::all_of(next.pieces, [&](const auto& piece) {
    return exposed_.resolve(piece.region, piece.offset, piece.size, right) != nullptr;
  });
}

void portion_server::start_copies(portion& next) {
  const auto right = next.reads ? &exposure::loadable : &exposure::storable;
  const auto what = next.reads ? gpu_task::kind::load : gpu_task::kind::store;
  std::byte* host = next.place.bytes().data();
  for (const protocol::portion_piece& piece : next.pieces) {
    std::byte* const device = exposed_.resolve(piece.region, piece.offset, piece.size, right);
    gpu_region* const in = device && !loans_.is_recalled(next.loan) ? exposed_.last().on_gpu : nullptr;
    if (!in || !in->admit(next.copies.add(*in->place.on, what, next.place, {device, host, piece.size}))) {
      mark<"a portion's region or loan has gone by the time of its copy">();
      next.cut_short = true;
      return next.copies.withdraw();
    }
    host += piece.size;
  }
  next.copies.submit();
}

void portion_server::pump() {
  bool has_room = true;
  for (auto next = portions_.begin(); next != portions_.end();) {
    if (next->now == step::asked && has_room) has_room = admit(*next);
    next = advance(*next) ? portions_.erase(next) : std::next(next);
  }
}

bool portion_server::admit(portion& next) {
  if (!is_allowed(next)) {
    answer(next, portion_outcome::denied);
    return true;
  }
  try {
    next.place = host_.staged().lent.take(next.size, turn_);
  } catch (const error& failure) {
    log(log_level::warning, "a peer cannot reach GPU memory: {}", failure.what());
    answer(next, portion_outcome::no_memory);
    return true;
  }
  if (!next.place) return false;
  next.now = step::loading;
  if (next.reads) start_copies(next);
  return true;
}

bool portion_server::advance(portion& next) {
  if ((next.now != step::loading && next.now != step::storing) || next.copies.busy()) return false;
  const bool is_over = next.now == step::storing;
  const portion_outcome outcome = outcome_of(next);
  if (outcome == portion_outcome::stored && !is_over && !lend(next)) return false;
  if (outcome == portion_outcome::stored && (is_over || next.reads)) host_.stats.gpu_bytes_staged += next.size;
  if (outcome != portion_outcome::stored || is_over) answer(next, outcome);
  return is_over;
}

bool portion_server::lend(portion& next) {
  const std::vector<std::byte> descriptor = next.place.registered()->describe(next.place.bytes()).encode();
  const protocol::portion_lent record{next.id, descriptor};
  if (protocol::encoded_size(record) > host_.frames.capacity()) protocol::refuse("its frames cannot hold a descriptor");
  if (!host_.frames.try_write(record)) return false;
  next.now = step::lent;
  return true;
}

portion_outcome portion_server::outcome_of(const portion& copied) noexcept {
  if (copied.cut_short || copied.copies.failure() == errc::access_denied) return portion_outcome::denied;
  return copied.copies.failure() ? portion_outcome::gpu_failed : portion_outcome::stored;
}

void portion_server::answer(portion& next, portion_outcome outcome) {
  next.now = step::answered;
  next.place = {};
  host_.frames.write(protocol::portion_answer{next.id, static_cast<std::uint8_t>(outcome)});
}

void portion_server::interrupt(portion& next) noexcept {
  next.cut_short = next.cut_short || next.copies.busy();
  next.copies.finish_now();
}

// A place may rightly be idle for long, while the peer's rails are busy with something else. So that counts against the
// peer only while others need the memory.
void portion_server::tick() {
  const bool has_lent = std::ranges::any_of(portions_, [](const portion& next) { return next.now == step::lent; });
  stalled_ = has_lent && host_.staged().lent.contended() ? stalled_ + host_.terms().heartbeat : duration();
  const auto limit = 2 * host_.config.peer_timeout;
  if (stalled_ > limit)
    raise(errc::timed_out, "the peer left staging memory unused for {} ms, while others waited for it", limit.count());
}

void portion_server::recall(std::uint64_t loan) noexcept {
  for (portion& next : portions_) {
    if (next.loan == loan) interrupt(next);
  }
}

void portion_server::halt() noexcept {
  for (portion& next : portions_) interrupt(next);
}

}  // namespace cofab::detail
