#include "transfer/transfers.hpp"

#include "protocol/striping.hpp"
#include "support/log.hpp"

namespace cofab::detail {

// A job that finds others in flight waits for the end of the turn, in case more follow that can share its report.
void transfers::submit(transfer_job& job, queue into) {
  assert(rails.allowed() && job.left() != 0 && !job.held());
  const bool alone = idle();
  job.enqueue(queues_[static_cast<unsigned>(into)], rest_);
  host_.wake();
  if (alone || !host_.terms().traits->target_moves_data) post_chunks();
}

bool transfers::cancel(transfer_job& job, cancellation type) {
  if (job.started() && !is_terminal(type)) return false;
  const bool held = job.held();
  host_.wake();
  job.stop(cancelled());
  if (held && is_final(type)) {
    mark<"a cancelled transfer closes its rails">();
    rails.close_where([&job](rail& next) { return ours(next).chunks.holds(job); });
  }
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
    if (next->is_open() && !next->refusing) next->refusing = !ours(*next).chunks.flush(next->nics, share_);
  }
  return std::ranges::none_of(rails.all(), [](const auto& next) { return next->refusing; });
}

void transfers::post_chunks() {
  const rail_set::rail_list& all = rails.all();
  host_.frames.flush_unless_short();
  for (const auto& next : all) next->refusing = next->is_open() && !ours(*next).chunks.post_rest(share_);
  if (doubts_ != 0 || !rails.may_post()) {
    if (doubts_ != 0 && waiting()) mark<"a transfer waits for records that were given up">();
    return;
  }
  // Each rail is offered a chunk in turn, until all have turned one down.
  for (std::size_t passes = 0; passes < all.size() && waiting() && !share_.used_up();)
    passes = offer_chunk(ours(*all[next_rail_++ % all.size()])) ? 0 : passes + 1;
}

bool transfers::offer_chunk(transfer_rail& to) {
  if (queues_[turn_].empty()) turn_ ^= 1U;
  transfer_job& job = queues_[turn_].front();
  if (!to.is_open() || to.refusing || !to.chunks.has_room(job)) return false;
  if (!job.fits(to.nics)) {
    if (std::ranges::any_of(rails.all(),
                            [&job](const auto& other) { return other->is_open() && job.fits(other->nics); }))
      return false;
    job.stop(no_rail);
    return stopped_any_ = true;
  }
  const std::size_t stripe = stripe_for(to, job);
  if (stripe == 0) return false;
  std::error_code refusal = job.loan != 0 && recalled_loans_.contains(job.loan) ? cancelled() : std::error_code();
  try {
    if (!refusal) {
      host_.may_reach_memory();
      to.refusing = !to.chunks.take(queues_[turn_], stripe, to.nics, share_);
      turn_ ^= 1U;
      return !to.refusing;
    }
  } catch (const error& failure) {
    log(log_level::debug, "a transfer cannot go on: {}", failure.what());
    // Records need neither a key nor a registration.
    const bool lacks_key = failure.code() == errc::foreign_region || failure.code() == errc::registration_failed;
    refusal = lacks_key && host_.memory->traits(to.nics.ours).only_for_rails ? no_rail : failure.code();
  }
  if (refusal == cancelled()) mark<"a transfer meets its loan's recall">();
  job.stop(refusal);
  return stopped_any_ = true;
}

std::size_t transfers::stripe_for(transfer_rail& candidate, const transfer_job& job) const noexcept {
  const protocol::pacing& pace = candidate.chunks.pace();
  if (rails.all().size() == 1) return pace.chunk();
  const auto could_help = [&](const auto& other) {
    return other.get() != &candidate && other->is_open() && !other->refusing && job.fits(other->nics);
  };
  const auto pace_of = [](const auto& other) -> const protocol::pacing& { return ours(*other).chunks.pace(); };
  return protocol::next_stripe(pace, rails.all() | std::views::filter(could_help) | std::views::transform(pace_of),
                               job.left());
}

std::size_t transfers::landed(const transfer_job& job) const noexcept {
  std::size_t bytes = job.next().passed;
  for (const auto& next : rails.all()) bytes = std::min(bytes, ours(*next).chunks.first_held(job));
  return bytes;
}

void transfers::warn_of_staging() noexcept {
  if (rails.allowed() && !std::exchange(has_warned_, true))
    log(log_level::warning, "GPU memory is staged through the host, as no open rail joins the NICs that can reach it");
}

void transfers::on_room() noexcept {
  host_.attempt([this] {
    if (pump()) host_.wake();
  });
}

bool transfers::end_turn() noexcept {
  const bool used_up = share_.end_turn([&owner = host_.owner] { return owner.now() - owner.recently(); });
  return std::exchange(stopped_any_, false) || used_up;
}

std::unique_ptr<rail> transfers::make_rail(rail::origin from) {
  return std::make_unique<transfer_rail>(host_, static_cast<rail_user&>(*this), seat, std::move(from));
}

void transfers::on_record(const protocol::recall& record) {
  if (record.in_force == 0) return (void)recalled_loans_.erase(record.loan);
  if (recalled_loans_.size() == protocol::max_recalled) protocol::refuse("it has recalled too many loans");
  recalled_loans_.insert(record.loan);
}

bool transfers::settle(const std::shared_ptr<revocation>& pending) {
  bool concerned = false;
  for (const auto& each : rails.all()) {
    transfer_rail& next = ours(*each);
    if (!next.life.announced()) continue;
    next.settle(pending);
    concerned = concerned || host_.rail_traits().revocation_needs_fence || next.busy() || !next.revocations.empty();
  }
  return concerned;
}

void transfers::expedite(const revocation& pending) {
  for (const auto& next : rails.all()) ours(*next).revocations.expedite(pending);
}

void transfers::halt(std::error_code reason) noexcept {
  list<transfer_job> jobs;
  jobs.splice(rest_);
  for (list<transfer_job>& from : queues_) jobs.splice(from);
  while (!jobs.empty()) jobs.front().stop(reason);
}

}  // namespace cofab::detail
