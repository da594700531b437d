#include "mesh/collectives.hpp"

#include <algorithm>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

const char* call_of(round_kind kind) noexcept {
  return kind == round_kind::barrier ? "a barrier" : kind == round_kind::all_gather ? "an all-gather" : "a broadcast";
}

}  // namespace

collectives::collectives(loop& owner, mesh_host& host, unsigned rank, unsigned size, std::uint64_t incarnation)
    : owner_(owner), host_(host), rank_(rank), members_(size) {
  members_[rank].state = presence::up;
  members_[rank].incarnation = incarnation;
}

void collectives::submit(collective_operation& op) {
  if (op.value.size() > mesh_wire::max_value_size) return complete(owner_, op, errc::message_too_large);
  queue_.push_back(op);
  advance();
}

void collectives::cancel(collective_operation& op, cancellation type) {
  const bool sent = op.claim != nullptr || (in_round_ && &op == &queue_.front());
  if (sent && !is_terminal(type)) return;
  op.values.clear();
  complete(owner_, op, cancelled());
  if (sent) give_up();
}

void collectives::give_up() {
  note_cause(host_.name_of(rank_) + " cancelled its call, or ran out of time");
  fail();
}

void collectives::end_all(std::error_code reason, const std::string& cause) noexcept {
  leave_round();
  while (!queue_.empty()) {
    queue_.front().cause = cause;
    complete(owner_, queue_.front(), reason);
  }
}

void collectives::on_up(unsigned rank, std::uint64_t incarnation) {
  members_[rank].incarnation = incarnation;
  members_[rank].state = presence::up;
  if (epoch_ != 0) host_.tell(rank, mesh_wire::new_epoch{epoch_, cause_of_epoch_});
  if (!broken_ && newest_epoch_ == epoch_) forget_cause();
  advance();
}

void collectives::on_down(unsigned rank, bool settled, std::string_view why) {
  member& gone = members_[rank];
  gone.state = presence::lost;
  gone.epoch = 0;
  gone.early.clear();
  gone.loss = fmt::format("rank {} lost {}: {}", rank_, host_.name_of(rank), why);
  note_cause(gone.loss);
  broken_ = broken_ || counting_ || in_round_;
  if (!queue_.empty() && !(settled && gone.given)) fail();
}

void collectives::on_message(unsigned rank, mesh_wire::contribution given) {
  member& from = members_[rank];
  const std::uint64_t epoch = given.epoch;
  if (epoch < from.epoch) throw protocol::violation("it went back to an earlier epoch");
  std::erase_if(from.early, [&](const auto& old) { return old.epoch != epoch_ && old.epoch != epoch; });
  // It cannot finish a round without this member, so it is never more than one ahead.
  if (!from.early.empty() && from.early.back().epoch == epoch) throw protocol::violation("it ran ahead of the others");
  if (epoch >= epoch_) from.early.push_back(std::move(given));
  on_message(rank, mesh_wire::new_epoch{epoch});
}

void collectives::on_message(unsigned rank, const mesh_wire::new_epoch& notice) {
  member& from = members_[rank];
  from.epoch = std::max(from.epoch, notice.epoch);
  newest_epoch_ = std::max(newest_epoch_, notice.epoch);
  if (notice.epoch > epoch_) note_cause(notice.cause);
  if (in_round_) take_early(from);
  advance();
}

// What these two ignore is left over from a broadcast that has failed here.

void collectives::on_message(unsigned rank, const mesh_wire::place& offered) {
  if (!relay_ || offered.epoch != epoch_) return;
  relay_->on_place(rank, offered.memory);
  advance();
}

void collectives::on_message(unsigned rank, const mesh_wire::landed& notice) {
  if (!relay_ || notice.epoch != epoch_) return;
  relay_->on_landed(rank, notice.offset, notice.size);
  advance();
}

void collectives::advance() {
  while (!queue_.empty() && (in_round_ || begin_round())) {
    if (!members_[rank_].given && !advance_relay()) return fail();
    if (awaited_ == 0) {
      finish_round();
      continue;
    }
    const auto moved_on = [this](const member& other) { return !other.given && other.epoch > epoch_; };
    if (newest_epoch_ == epoch_ || std::ranges::none_of(members_, moved_on)) return;
    if (counting_) return fail();
    leave_round();
  }
}

bool collectives::begin_round() {
  if (broken_ || anyone(presence::lost)) {
    fail();
    return false;
  }
  if (anyone(presence::awaited)) return false;
  if (!counting_ && newest_epoch_ != epoch_) {
    enter(newest_epoch_);
    forget_cause();
  }
  enter_round();
  const collective_operation& op = queue_.front();
  if (op.kind != round_kind::broadcast) {
    contribute(op.kind, op.value);
    return true;
  }
  const broadcast_part& part = *static_cast<const broadcast_operation&>(op).part;
  if (!part.refusal) relay_ = std::make_unique<relay>(host_, part, epoch_, [this] { advance(); });
  contribute(op.kind, part.terms());
  return true;
}

void collectives::enter_round() {
  in_round_ = true;
  awaited_ = members_.size();
  view_ = 0;
  for (const member& each : members_) view_ ^= each.incarnation;
  for (member& each : members_) {
    each.given.reset();
    take_early(each);
  }
}

void collectives::contribute(round_kind kind, mesh_wire::bytes value) {
  host_.tell_all(members_[rank_].given.emplace(mesh_wire::contribution{epoch_, kind, std::move(value), view_}));
  --awaited_;
}

void collectives::take_early(member& from) {
  if (from.given || from.early.empty() || from.early.front().epoch != epoch_) return;
  // One of us has yet to learn of a restart, and will start a new epoch when it does.
  if (from.early.front().view != view_) return;
  from.given = std::move(from.early.front());
  from.early.erase(from.early.begin());
  --awaited_;
}

bool collectives::advance_relay() {
  try {
    if (relay_->advance()) contribute(round_kind::broadcast_end, {});
    return true;
  } catch (const error& failure) {
    collective_operation& op = queue_.front();
    op.cause = fmt::format("{} could not go on: {}", host_.name_of(rank_), failure.what());
    note_cause(op.cause);
    complete(owner_, op, failure.code());
    return false;
  }
}

void collectives::finish_round() {
  collective_operation& op = queue_.front();
  const round_kind kind = members_[rank_].given->kind;
  counting_ = true;
  const auto odd = std::ranges::find_if(members_, [kind](const member& m) { return m.given->kind != kind; });
  if (odd != members_.end()) {
    const std::string cause = fmt::format("rank {} began {} where rank {} began {}: call them in the same order", rank_,
                                          call_of(kind), odd - members_.begin(), call_of(odd->given->kind));
    log(log_level::warning, "mesh: {}", cause);
    return conclude(op, error(errc::protocol_violation, cause));
  }
  if (kind == round_kind::broadcast) return finish_terms(static_cast<broadcast_operation&>(op));
  if (kind == round_kind::all_gather) {
    op.values.reserve(members_.size());
    for (member& each : members_) op.values.push_back(std::move(each.given->value));
  }
  conclude(op);
}

void collectives::finish_terms(broadcast_operation& op) {
  std::vector<mesh_wire::broadcast_terms> terms;
  terms.reserve(members_.size());
  for (const member& each : members_) terms.push_back(mesh_wire::decode_terms(each.given->value));
  if (const std::optional<error> objection = op.part->objection_to(terms)) return conclude(op, objection);
  if (op.part->take_enclosed(terms)) return conclude(op);
  broken_ ? fail() : enter_round();
}

void collectives::conclude(collective_operation& op, const std::optional<error>& failure) {
  leave_round();
  // It can be cancelled until its handler is called. A caller that never saw this round must not go on to the next.
  if (!failure) return complete_unclaimed(owner_, op, [](operation& /*op*/) noexcept {});
  op.cause = failure->what();
  complete(owner_, op, failure->code());
}

void collectives::leave_round() noexcept {
  in_round_ = false;
  relay_.reset();
  for (member& each : members_) each.given.reset();
}

void collectives::fail() {
  if (in_round_ || counting_ || broken_) enter(std::max(epoch_ + 1, newest_epoch_));
  counting_ = broken_ = false;
  end_all(errc::member_lost, cause_);
  forget_cause();
}

// A member that only follows says so too, since another may hear of the epoch from it first, and needs the cause.
void collectives::enter(std::uint64_t epoch) {
  epoch_ = newest_epoch_ = epoch;
  cause_of_epoch_ = cause_;
  host_.tell_all(mesh_wire::new_epoch{epoch_, cause_});
  for (member& each : members_) std::erase_if(each.early, [epoch](const auto& old) { return old.epoch < epoch; });
}

void collectives::note_cause(std::string cause) {
  if (cause_.empty()) cause_ = std::move(cause);
}

void collectives::forget_cause() {
  const auto lost = std::ranges::find(members_, presence::lost, &member::state);
  cause_ = lost == members_.end() ? std::string() : lost->loss;
}

bool collectives::anyone(presence state) const noexcept {
  return std::ranges::find(members_, state, &member::state) != members_.end();
}

}  // namespace cofab::detail
