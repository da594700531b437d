#include "mesh/collectives.hpp"

#include <algorithm>

#include "support/log.hpp"

namespace cofab::detail {

collectives::collectives(loop& owner, unsigned rank, unsigned size, std::uint64_t incarnation,
                         std::function<void(const mesh_wire::any&)> broadcast)
    : owner_(owner), rank_(rank), members_(size), broadcast_(std::move(broadcast)) {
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
  if (sent) fail();
}

void collectives::end_all(std::error_code reason) noexcept {
  leave_round();
  while (!queue_.empty()) complete(owner_, queue_.front(), reason);
}

void collectives::on_up(unsigned rank, std::uint64_t incarnation) {
  members_[rank].incarnation = incarnation;
  members_[rank].state = presence::up;
  advance();
}

void collectives::on_down(unsigned rank, bool settled) {
  member& gone = members_[rank];
  gone.state = presence::lost;
  gone.epoch = 0;
  gone.early.clear();
  broken_ = broken_ || counting_ || in_round_;
  if (!queue_.empty() && !(settled && gone.given)) fail();
}

void collectives::on_contribution(unsigned rank, mesh_wire::contribution given) {
  member& from = members_[rank];
  const std::uint64_t epoch = given.epoch;
  if (epoch < from.epoch) throw protocol::violation("it went back to an earlier epoch");
  std::erase_if(from.early, [&](const auto& old) { return old.epoch != epoch_ && old.epoch != epoch; });
  // It cannot finish a round without this member, so it is never more than one ahead.
  if (!from.early.empty() && from.early.back().epoch == epoch) throw protocol::violation("it ran ahead of the others");
  if (epoch >= epoch_) from.early.push_back(std::move(given));
  on_new_epoch(rank, epoch);
}

void collectives::on_new_epoch(unsigned rank, std::uint64_t epoch) {
  member& from = members_[rank];
  from.epoch = std::max(from.epoch, epoch);
  newest_epoch_ = std::max(newest_epoch_, epoch);
  if (in_round_) take_early(from);
  advance();
}

void collectives::advance() {
  while (!queue_.empty() && (in_round_ || begin_round())) {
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
  if (!counting_) enter(newest_epoch_);
  const collective_operation& op = queue_.front();
  mesh_wire::contribution own{epoch_, op.gathers, op.value};
  for (const member& each : members_) own.view ^= each.incarnation;
  broadcast_(own);
  members_[rank_].given = std::move(own);
  in_round_ = true;
  awaited_ = members_.size() - 1;
  for (member& other : members_) take_early(other);
  return true;
}

void collectives::take_early(member& from) {
  if (from.given || from.early.empty() || from.early.front().epoch != epoch_) return;
  // One of us has yet to learn of a restart, and will start a new epoch when it does.
  if (from.early.front().view != members_[rank_].given->view) return;
  from.given = std::move(from.early.front());
  from.early.erase(from.early.begin());
  --awaited_;
}

void collectives::finish_round() {
  collective_operation& op = queue_.front();
  const auto odd = std::ranges::find_if(members_, [&op](const member& m) { return m.given->gathers != op.gathers; });
  if (odd != members_.end()) {
    log(log_level::warning, "mesh: one of ranks {} and {} called async_barrier where the other called async_all_gather",
        rank_, odd - members_.begin());
  } else if (op.gathers) {
    op.values.reserve(members_.size());
    for (member& each : members_) op.values.push_back(std::move(each.given->value));
  }
  if (odd == members_.end()) {
    // It can be cancelled until its handler is called. A caller that never saw this round must not go on to the next.
    complete_unclaimed(owner_, op, [](operation& /*op*/) noexcept {});
  } else {
    complete(owner_, op, errc::protocol_violation);
  }
  leave_round();
  counting_ = true;
}

void collectives::leave_round() noexcept {
  in_round_ = false;
  for (member& each : members_) each.given.reset();
}

void collectives::fail() {
  if (in_round_ || counting_ || broken_) {
    enter(std::max(epoch_ + 1, newest_epoch_));
    broadcast_(mesh_wire::new_epoch{epoch_});
  }
  counting_ = broken_ = false;
  end_all(errc::member_lost);
}

void collectives::enter(std::uint64_t epoch) {
  epoch_ = newest_epoch_ = epoch;
  for (member& each : members_) std::erase_if(each.early, [epoch](const auto& old) { return old.epoch < epoch; });
}

bool collectives::anyone(presence state) const noexcept {
  return std::ranges::find(members_, state, &member::state) != members_.end();
}

}  // namespace cofab::detail
