#include "transfer/transfers.hpp"

#include "support/log.hpp"

namespace cofab::detail {

// A job that finds others in flight waits for the end of the turn, in case more follow that can share its report.
void transfers::submit(transfer_job& job, queue into) {
  const bool alone = idle();
  job.enqueue(queues_[static_cast<unsigned>(into)], rest_);
  context_.wake();
  if (alone || !context_.traits->target_moves_data) post_chunks();
}

bool transfers::cancel(transfer_job& job, cancellation type) {
  if (job.started() && !is_terminal(type)) return false;
  const bool held = job.held();
  context_.wake();
  job.stop(cancelled());
  if (held && is_final(type)) rails.close_holders_of(job);
  return !held || is_final(type);
}

void transfers::maintain(bool wanted) {
  rails.pump(wanted || !idle());
  if (rails.waited() == rail_set::wait::brief) return;
  for (list<transfer_job>& from : queues_) {
    list<transfer_job> jobs;
    for (jobs.splice(from); !jobs.empty();) {
      // No record can stand in for a NIC's atomic.
      const bool waits_on = jobs.front().is_atomic() && rails.waited() != rail_set::wait::hopeless;
      waits_on ? from.push_back(jobs.front()) : jobs.front().stop(no_rail);
    }
  }
}

// The writes of a whole turn share one flush.
bool transfers::pump() {
  if (idle()) return true;
  post_chunks();
  for (const auto& next : rails.all()) {
    if (next->is_open() && !next->refusing) next->refusing = !next->window.flush(next->nics, share_);
  }
  return std::ranges::none_of(rails.all(), [](const auto& next) { return next->refusing; });
}

void transfers::post_chunks() {
  const rail_set::rail_list& all = rails.all();
  context_.frames.flush_unless_short();
  for (const auto& next : all) next->refusing = next->is_open() && !next->window.post_rest(share_);
  // Each in turn, until all have passed.
  for (std::size_t passes = 0; passes < all.size() && waiting() && rails.may_post() && !share_.used_up();)
    passes = offer_chunk(*all[next_rail_++ % all.size()]) ? 0 : passes + 1;
}

bool transfers::offer_chunk(rail& to) {
  if (queues_[turn_].empty()) turn_ ^= 1U;
  transfer_job& job = queues_[turn_].front();
  if (!to.is_open() || to.refusing || !to.window.has_room(job) || would_delay(to, job)) return false;
  std::error_code refusal =
      job.loan != 0 && context_.recalled_by_peer.contains(job.loan) ? cancelled() : std::error_code();
  try {
    if (!refusal) {
      context_.may_reach_memory();
      to.refusing = !to.window.take(queues_[turn_], to.nics, share_);
      turn_ ^= 1U;
      return !to.refusing;
    }
  } catch (const error& failure) {
    log(log_level::debug, "a transfer cannot go on: {}", failure.what());
    // Records need neither a key nor a registration.
    const bool lacks_key = failure.code() == errc::foreign_region || failure.code() == errc::registration_failed;
    refusal = lacks_key && context_.memory->traits(to.nics.ours).only_for_rails ? no_rail : failure.code();
  }
  job.stop(refusal);
  return stopped_any_ = true;
}

// Keeps a slow rail off a job's tail: another would be through with all of it before this one was with its chunk.
bool transfers::would_delay(rail& candidate, const transfer_job& job) const noexcept {
  if (rails.all().size() == 1) return false;
  const protocol::pacing& pace = candidate.window.pace();
  const double ours = pace.time_for(std::min(pace.chunk(), job.left()));
  return std::ranges::any_of(rails.all(), [&](const auto& other) {
    const double theirs = other->window.pace().time_for(job.left());
    return other->is_open() && !other->refusing && theirs != 0 && theirs < ours;
  });
}

void transfers::on_room() noexcept {
  context_.attempt([this] {
    if (pump()) context_.wake();
  });
}

bool transfers::end_turn() noexcept {
  const bool used_up = share_.end_turn([&owner = context_.owner] { return owner.now() - owner.recently(); });
  return std::exchange(stopped_any_, false) || used_up;
}

void transfers::halt(std::error_code reason) noexcept {
  list<transfer_job> jobs;
  jobs.splice(rest_);
  for (list<transfer_job>& from : queues_) jobs.splice(from);
  while (!jobs.empty()) jobs.front().stop(reason);
}

}  // namespace cofab::detail
