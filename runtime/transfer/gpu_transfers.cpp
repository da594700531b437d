#include "transfer/gpu_transfers.hpp"

#include "memory/gpu_order.hpp"
#include "memory/region_state.hpp"
#include "support/internals.hpp"
#include "transfer/remote_access.hpp"

namespace cofab::detail {

void gpu_transfers::submit(transfer_operation& op) {
  auto made = std::make_unique<job>(*this, op);
  try {
    awaited_work work;
    for (std::size_t index = 0; index < op.entries; ++index) work.add(op.entry(op, index).local);
    made->streams.start(work.task());
  } catch (const error& failure) {
    return host_.complete(op, failure.code());
  }
  op.on_gpu = true;
  op.job = made.get();
  cutting_.push_back(*made.release());
  host_.wake();
}

void gpu_transfers::pump() {
  advance_all();
  cut_more();
}

// Cutting

// Of the open rails, the one on which the most ends can be reached directly decides.
portion_route gpu_transfers::route_of(const transfer_entry& entry, const job& in) {
  const protocol::descriptor& remote = *internals::descriptor(entry.remote);
  const region_state& local = *entry.local.state;
  const bool reading = in.op.way == direction::read;
  const bool may_post_here = in.may_go_direct && entry.local.bytes.size() >= smallest_direct_piece;
  portion_route best{local.on_gpu() != nullptr, remote.on_gpu};
  const auto cost = [](const portion_route& of) { return (of.staged_there ? 2 : 0) + (of.staged_here ? 1 : 0); };
  for (const auto& next : rma_.rails.all()) {
    if (!in.may_go_direct || !next->is_open()) continue;
    const portion_route route{local.on_gpu() && !(may_post_here && local.is_reached_by(next->nics.ours, reading)),
                              remote.on_gpu && !remote.key_for(next->nics.theirs), true};
    if (cost(route) < cost(best)) best = route;
  }
  const bool has_fallen_back =
      (best.staged_there && !remote.keys.empty()) || (best.staged_here && may_post_here && local.is_reached_by_any());
  if (has_fallen_back) rma_.warn_of_staging();
  return best;
}

bool gpu_transfers::cut_portion(job& from) {
  const transfer_operation& op = from.op;
  const std::size_t ask_room = host_.frames.capacity() - protocol::encoded_size(protocol::portion_ask{});
  const std::size_t most_pieces =
      std::min(protocol::max_portion_pieces, ask_room / protocol::portion_piece::encoded_size);
  portion_plan plan;
  transfer_position at = from.next;
  for (; at.entry < op.entries; at = {at.entry + 1, 0}) {
    const transfer_entry entry = op.entry(op, at.entry);
    if (entry.local.bytes.empty()) continue;
    const std::size_t left = entry.local.bytes.size() - at.offset;
    const portion_route route = route_of(entry, from);
    if (plan.pieces.empty()) plan.route = route;
    const bool posts_gpu_memory = entry.local.state->on_gpu() && !route.staged_here;
    const std::size_t room = route.is_staged() ? protocol::largest_portion - plan.size : SIZE_MAX;
    std::size_t size = std::min(left, room);
    if (posts_gpu_memory && size < left) size = std::min(size, left - std::min(left, smallest_direct_piece));
    const bool fits = size >= (posts_gpu_memory ? smallest_direct_piece : 1);
    if (!plan.pieces.empty() && (route != plan.route || plan.pieces.size() == most_pieces || !fits)) break;
    if (!fits) {
      // The rest of an entry that was begun while there was no rail for it.
      plan.route = {true, route.staged_there, !route.staged_there && internals::descriptor(entry.remote)->on_gpu};
      size = left;
    }
    plan.pieces.push_back({at, size});
    plan.size += size;
    at.offset += size;
    if (size < left) break;
  }
  staging_area::space here;
  if (plan.route.staged_here) {
    here = host_.staged().own.take(plan.size, turn_);
    if (!here) return false;
  }
  from.next = at;
  if (at.entry == op.entries) cut_.push_back(from);
  job_portion& made = portions_.emplace_back(from, std::move(plan), here);
  ++from.portions;
  if (made.here && op.way == direction::write) made.start_copies();
  return true;
}

// A few in each turn, so that a long batch does not hold up the loop.
void gpu_transfers::cut_more() {
  constexpr unsigned most_in_a_turn = 4;
  unsigned count = 0;
  for (auto next = cutting_.begin(); next != cutting_.end() && count < most_in_a_turn;) {
    job& from = *next;
    ++next;
    if (from.streams.busy()) continue;
    try {
      if (from.streams.failure()) throw error(from.streams.failure(), {});
      for (; from.next.entry < from.op.entries && count < most_in_a_turn; ++count) {
        if (portions_.size() == protocol::max_portions || !cut_portion(from)) return;
        host_.wake();
      }
    } catch (const error& failure) {
      stop(from, failure.code());
      complete_if_over(from);
    }
  }
}

// Moving

void gpu_transfers::advance_all() {
  for (auto next = portions_.begin(); next != portions_.end();) {
    if (!advance(*next)) {
      ++next;
      continue;
    }
    job& of = next->of;
    next = portions_.erase(next);
    --of.portions;
    host_.note_progress();
    host_.wake();
    complete_if_over(of);
  }
}

bool gpu_transfers::advance(job_portion& next) {
  using enum portion::step;
  if (next.now == preparing && prepare(next)) next.now = next.move ? moving : finishing;
  if (next.now == moving && next.move->done) on_moved(next);  // NOLINT(bugprone-unchecked-optional-access)
  if (next.now != finishing || next.copies.busy() || next.id != 0) return false;
  if (const std::error_code failure = next.refusal ? next.refusal : next.copies.failure()) stop(next.of, failure);
  const portion_route& route = next.plan.route;
  if (!next.of.ending && route.is_staged()) host_.stats.gpu_bytes_staged += next.plan.size;
  if (!next.of.ending && route.is_direct) host_.stats.gpu_bytes_direct += next.plan.size;
  return true;
}

bool gpu_transfers::prepare(job_portion& next) {
  job& of = next.of;
  const bool copying = next.copies.busy();
  if (const std::error_code failure = next.refusal ? next.refusal : next.copies.failure()) stop(of, failure);
  if (!of.ending) {
    if (next.plan.route.staged_there && ((next.id == 0 && !ask(next)) || !next.there)) return false;
    if (copying) return false;
    try {
      portion_move& move = next.make_move();
      of.has_moved = true;
      carrier_.carry(move);
      return true;
    } catch (const error& failure) {
      if (next.move) throw;
      stop(of, failure.code());
    }
  }
  // Ending a read sooner would have its owner's loop wait for the load.
  if (next.id != 0 && of.op.way == direction::read && !next.there && !next.refusal) return false;
  end_ask(next, false);
  return true;
}

void gpu_transfers::on_moved(job_portion& next) {
  job& of = next.of;
  const std::error_code result = next.move->result;  // NOLINT(bugprone-unchecked-optional-access)
  next.move.reset();
  next.now = portion::step::finishing;
  if (result == no_rail && !of.ending) {
    mark<"a direct portion is staged after all">();
    const transfer_position from = next.plan.pieces.front().at;
    if (std::tie(from.entry, from.offset) < std::tie(of.next.entry, of.next.offset)) of.next = from;
    of.may_go_direct = false;
    next.plan.size = 0;
    cutting_.push_front(of);
  } else if (result) {
    stop(of, result);
  }
  const bool goes_on = !result && !of.ending;
  const bool reading = of.op.way == direction::read;
  end_ask(next, goes_on && !reading);
  if (goes_on && reading && next.here) next.start_copies();
  next.here = {};
}

bool gpu_transfers::ask(portion& next) {
  const std::vector<std::byte> pieces = next.remote_pieces();
  const std::uint8_t reads = next.whole.way == direction::read ? 1 : 0;
  if (!host_.frames.try_write(protocol::portion_ask{last_id_ + 1, next.whole.loan, reads, pieces})) return false;
  next.id = ++last_id_;
  return true;
}

void gpu_transfers::end_ask(portion& next, bool stores) {
  if (next.id == 0) return;
  host_.frames.write(protocol::portion_end{next.id, stores ? std::uint8_t{1} : std::uint8_t{0}});
  if (!stores) next.id = 0;
}

// An answer can cross our end, so one for a portion that is gone is no fault.
portion* gpu_transfers::find_asked(std::uint64_t id) {
  if (id == 0 || id > last_id_) protocol::refuse("it answered for a portion that was never asked for");
  host_.wake();
  const auto found = std::ranges::find(portions_, id, &portion::id);
  return found == portions_.end() ? nullptr : &*found;
}

void gpu_transfers::on_record(const protocol::portion_lent& record) {
  portion* const asked = find_asked(record.id);
  if (!asked) return;
  if (asked->there || asked->refusal) protocol::refuse("it answered twice for a portion");
  protocol::descriptor_slice lent = protocol::decode_descriptor(record.payload);
  if (lent.whole.on_gpu || lent.size != asked->plan.size) protocol::refuse("it lent a place that does not fit");
  asked->there =
      internals::remote(std::make_shared<const protocol::descriptor>(std::move(lent.whole)), lent.offset, lent.size);
}

void gpu_transfers::on_record(const protocol::portion_answer& record) {
  static const std::array<std::error_code, 4> results{std::error_code(), errc::access_denied, errc::gpu_failure,
                                                      errc::registration_failed};
  portion* const asked = find_asked(record.id);
  if (std::erase(stores_in_doubt_, record.id) != 0) rma_.end_doubt();
  if (!asked) return;
  const bool was_storing = asked->now == portion::step::finishing;
  if (record.outcome >= results.size() || (!was_storing && (asked->there || record.outcome == 0)))
    protocol::refuse("it answered for a portion out of turn");
  asked->refusal = results.at(record.outcome);
  if (was_storing) asked->id = 0;
}

// Ending

void gpu_transfers::stop(job& which, std::error_code reason) {
  if (which.ending) return;
  which.ending = reason;
  cut_.push_back(which);
  which.streams.withdraw();
  for (job_portion& next : portions_) {
    if (&next.of != &which) continue;
    next.copies.withdraw();
    if (next.move && !next.move->done) carrier_.cancel(*next.move, cancellation::terminal);
  }
  host_.wake();
}

// Leaves the job waiting only for copies that have begun. Each move ends before the owner hears that its place is free.
void gpu_transfers::give_up(job& which) {
  for (job_portion& next : portions_) {
    if (&next.of != &which) continue;
    if (next.move && !next.move->done) carrier_.cancel(*next.move, cancellation::overdue);
    next.move.reset();
    if (next.id != 0 && next.now == portion::step::finishing) {
      stores_in_doubt_.push_back(next.id);
      rma_.begin_doubt();
    }
    end_ask(next, false);
    next.now = portion::step::finishing;
  }
}

void gpu_transfers::job::on_expiry() {
  gpu_transfers& in = all;
  in.host_.attempt([&] { in.give_up(*this); });
  in.host_.wake();
}

void gpu_transfers::end_now(job& which) {
  portions_.remove_if([&which](const job_portion& next) { return &next.of == &which; });
  which.portions = 0;
  complete_if_over(which);
}

void gpu_transfers::complete_if_over(job& which) noexcept {
  transfer_operation& op = which.op;
  if (which.portions != 0 || (!which.ending && which.next.entry != op.entries)) return;
  op.result = which.ending;
  op.job = nullptr;
  std::unique_ptr<job>(&which).reset();
  host_.complete_transfer(op);
}

bool gpu_transfers::cancel(transfer_operation& op, cancellation type) {
  job& which = static_cast<job&>(*op.job);
  if (which.has_moved && !is_terminal(type)) return false;
  stop(which, cancelled());
  if (is_final(type)) {
    give_up(which);
    end_now(which);
  } else if (which.portions == 0) {
    complete_if_over(which);
  } else if (!which.pending()) {
    which.expire_after(host_.config.cancel_grace);
  }
  return true;
}

void gpu_transfers::halt(std::error_code reason) {
  list<job> all;
  all.splice(cut_);
  for (all.splice(cutting_); !all.empty();) {
    job& next = all.front();
    cut_.push_back(next);
    stop(next, reason);
    complete_if_over(next);
  }
}

void gpu_transfers::give_up_all() {
  for (cut_.splice(cutting_); !cut_.empty();) cancel(cut_.front().op, cancellation::abandon);
}

void gpu_transfers::abandon(std::error_code reason) noexcept {
  for (cut_.splice(cutting_); !cut_.empty();) {
    job& next = cut_.front();
    if (!next.ending) next.ending = reason;
    end_now(next);
  }
}

}  // namespace cofab::detail
