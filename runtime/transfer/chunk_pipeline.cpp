#include "transfer/chunk_pipeline.hpp"

namespace cofab::detail {
namespace {

using kind = transfer_job::kind;

constexpr std::size_t most_posts_per_chunk = 32;
constexpr std::size_t kept_for_flush = 1;  // A slot, and a post.
// tcp sends replies to reads before anything else, so unbroken reading could starve the target's own traffic.
// A pause empties the stream, so there is one only after this much and this long.
constexpr std::size_t chunks_between_pauses = 16;
constexpr std::chrono::milliseconds time_between_pauses{30};

// Stretches a limit where cutting by it would leave a few bytes over, which would cost as much to post as many.
std::size_t limit_without_runt(std::size_t limit, std::size_t bytes) noexcept {
  const std::size_t over = bytes % limit;
  return bytes > limit && over <= limit / 16 ? limit + over : limit;
}

}  // namespace

bool chunk_pipeline::has_room(const transfer_job& job) const noexcept {
  constexpr std::size_t posts_of_a_claim = 2;
  if (claimed.pending() || unposted_ != 0 || taken_ - retired_ + kept_for_flush >= transfer_slots ||
      posts_in_flight_ + posts_of_a_claim + kept_for_flush > max_transfer_posts)
    return false;
  const bool pause = job.what == kind::read && read_without_pause_ >= chunks_between_pauses * pacing_.chunk() &&
                     host_.owner.recently() - last_pause_ >= time_between_pauses;
  return pacing_.has_room() && !pause;
}

bool chunk_pipeline::take(list<transfer_job>& queue, std::size_t most_bytes, nic_pair nics,
                          protocol::turn_share& share) {
  transfer_job& job = queue.front();
  slots_.resize(transfer_slots);
  if (job.is_atomic()) {
    const transfer_job::segment word = job.at(0, nics);
    if (!claimed.admit(word.region, nics)) return claim(*word.region, nics, share);
    plan_.parts.assign({{&job, {}, {{}, plan_.bytes = job.total}}});
    const atomic_post post{
        {word.address, job.total, word.key}, job.operand, job.comparand, next_slot(), job.what == kind::compare_swap};
    if (!link_.post_atomic(post)) return false;
    commit(1);
    return true;
  }

  const bool reading = job.what == kind::read;
  const bool copies = !reading && traits_.posting_copies;
  const std::size_t bytes = limit_without_runt(most_bytes, job.left());
  const std::size_t copied = limit_without_runt(share.size(), std::min(bytes, job.left()));
  plan_.make(
      queue, nics,
      {.bytes = bytes,
       .bytes_in_a_post = std::min(traits_.max_transfer, copies ? copied : SIZE_MAX),
       .posts = reading ? 1 : std::min(most_posts_per_chunk, max_transfer_posts - kept_for_flush - posts_in_flight_)});
  if (plan_.parts.empty()) return claim(*plan_.unclaimed, nics, share);
  for (rma_post& post : plan_.posts) post.more = !copies;
  return post_plan(share);
}

// A claim takes a slot as a chunk does, and has no parts.
bool chunk_pipeline::claim(const protocol::descriptor& region, nic_pair nics, protocol::turn_share& share) {
  const auto posts = claimed.posts_for(region, nics, *host_.memory);
  plan_.posts.assign(posts.begin(), posts.end());
  plan_.parts.clear();
  plan_.bytes = 0;
  const std::uint64_t before = taken_;
  const bool accepted = post_plan(share);
  if (taken_ != before) {
    slots_[taken_ % transfer_slots].is_claim = true;
    claimed.on_posted(region.region);
  }
  return accepted;
}

// Any read would do, so there is no need for one if a job's has followed the writes.
bool chunk_pipeline::flush(nic_pair nics, protocol::turn_share& share) {
  if (last_write_ <= last_read_ || unposted_ != 0) return true;
  plan_.posts.assign(1, claimed.flush_from(flush_word, nics, *host_.memory));
  plan_.parts.clear();
  plan_.bytes = 0;
  return post_plan(share);
}

bool chunk_pipeline::post_plan(protocol::turn_share& share) {
  plan_.posts.back().more = false;
  plan_.posts.back().slot = next_slot();
  if (!link_.post_rma(plan_.posts.front())) return false;
  unposted_ = plan_.posts.size();
  note_posted(share);
  if (plan_.posts.front().reading && traits_.replies_go_first) {
    if (read_without_pause_ == 0) last_pause_ = host_.owner.recently();
    read_without_pause_ += plan_.bytes;
  }
  commit(plan_.posts.size());
  if (plan_.posts.back().reading) last_read_ = taken_;
  return post_rest(share);
}

// If this throws, the session ends, so it does not matter that a post is not accounted for.
void chunk_pipeline::commit(std::size_t posts) {
  const bool writes = !plan_.parts.empty() && plan_.parts.front().job->what == kind::write;
  const std::uint64_t number = ++taken_;
  slots_[number % transfer_slots] = {number, plan_.bytes, posts, plan_.parts.size(), host_.owner.recently(), writes};
  if (writes && traits_.write_needs_flush) last_write_ = number;
  posts_in_flight_ += posts;
  pacing_.posted(plan_.bytes);
  for (const chunk_plan::part& next : plan_.parts) {
    parts_.push_back(next);
    next.job->on_taken(next.to);
  }
}

bool chunk_pipeline::post_rest(protocol::turn_share& share) {
  while (unposted_ != 0 && !share.used_up()) {
    if (!link_.post_rma(next_post())) return false;
    note_posted(share);
  }
  return true;
}

void chunk_pipeline::note_posted(protocol::turn_share& share) noexcept {
  const rma_post& post = next_post();
  --unposted_;
  if (post.reading || !traits_.posting_copies) return;
  for (const local_span& copied : std::span(post.local).first(post.local_count)) share.use(copied.size);
  host_.wake();
}

void chunk_pipeline::on_transferred(unsigned slot, std::uint64_t fetched) noexcept {
  assert(slot < slots_.size());
  chunk& done = slots_[slot];
  assert(done.posts != 0 && !done.reported);
  done.reported = true;
  done.fetched = fetched;
  if (!done.writes) flushed_ = std::max(flushed_, done.number);
  if (done.writes && traits_.write_needs_fence) done.fence = fences_.request();
  retire();
}

void chunk_pipeline::retire() noexcept {
  host_.wake();
  while (busy()) {
    const chunk& done = slots_[(retired_ + 1) % transfer_slots];
    if (!done.reported || done.fence > fences_.answered()) return;
    if (done.writes && traits_.write_needs_flush && done.number > flushed_) return;
    if (++retired_ == taken_) read_without_pause_ = 0;
    posts_in_flight_ -= done.posts;
    bytes_moved_ += done.bytes;
    const time_point now = host_.owner.recently();
    if (done.parts != 0)
      pacing_.completed(done.bytes, now - done.began, now - std::max(done.began, last_retired_),
                        protocol::longest_queue(host_.config.cancel_grace));
    last_retired_ = now;
    host_.note_progress();
    if (done.is_claim) host_.attempt([this] { claimed.on_completed(); });
    for (std::size_t left = done.parts; left > 0; --left, parts_.pop_front())
      parts_.front().job->on_landed(done.fetched);
  }
}

// The newest first, so that the jobs come to wait in their old order.
void chunk_pipeline::lose() noexcept {
  for (; !parts_.empty(); parts_.pop_back()) parts_.back().job->on_lost(parts_.back().from);
}

bool chunk_pipeline::reported(std::uint64_t chunk_number) const noexcept {
  std::uint64_t through = retired_;
  while (through < chunk_number && slots_[(through + 1) % transfer_slots].reported) ++through;
  return through >= chunk_number;
}

std::size_t chunk_pipeline::first_held(const transfer_job& job) const noexcept {
  std::size_t first = SIZE_MAX;
  for (const chunk_plan::part& next : parts_) {
    if (next.job == &job) first = std::min(first, next.from.passed);
  }
  return first;
}

bool chunk_pipeline::holds(const transfer_job& job) const noexcept {
  return std::ranges::find(parts_, &job, &chunk_plan::part::job) != parts_.end();
}

}  // namespace cofab::detail
