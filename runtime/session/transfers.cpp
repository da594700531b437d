#include "session/transfers.hpp"

#include "support/log.hpp"

namespace cofab::detail {
namespace {

using kind = transfer_job::kind;

constexpr unsigned most_posts_per_chunk = 32;
// tcp sends replies to reads before anything else, so unbroken reading could starve the target's own frames.
// A pause empties the stream, so there is one only after this much and this long.
constexpr std::size_t chunks_between_pauses = 16;
constexpr std::chrono::milliseconds time_between_pauses{30};

/// Adds a piece to a post, joining it to the last where they touch. Returns false if it needs a span too many.
bool append(rma_post& post, const local_span& here, const remote_span& there, const domain_traits& limits) noexcept {
  local_span* const local = post.local_count != 0 ? &post.local[post.local_count - 1] : nullptr;
  remote_span* const remote = post.remote_count != 0 ? &post.remote[post.remote_count - 1] : nullptr;
  const bool joins_local = local && local->descriptor == here.descriptor && local->data + local->size == here.data;
  const bool joins_remote = remote && remote->key == there.key && remote->address + remote->size == there.address;
  // iWARP reads into one span only.
  const std::size_t local_limit = post.reading && limits.read_sink_is_writable ? 1 : limits.local_spans;
  if (!joins_local && post.local_count == local_limit) return false;
  if (!joins_remote && post.remote_count == limits.remote_spans) return false;
  if (joins_local) {
    local->size += here.size;
  } else {
    post.local[post.local_count++] = here;
  }
  if (joins_remote) {
    remote->size += there.size;
  } else {
    post.remote[post.remote_count++] = there;
  }
  return true;
}

}  // namespace

// A job that finds others in flight waits for the end of the turn, in case more follow that can share its report.
void transfers::submit(transfer_job& job, queue into) {
  const bool alone = idle();
  queues_[static_cast<unsigned>(into)].push_back(job);
  if (!alone && context_.traits->target_moves_data) return context_.wake();
  pump();
}

bool transfers::has_room(const transfer_job& job) const noexcept {
  if (chunks_ - retired_ == transfer_slots || posts_in_flight_ == max_transfer_posts) return false;
  if (share_.used_up()) return false;
  if (unreported_.posts != 0) return true;  // A chunk that has begun must reach its reporting post.
  const bool pause = job.kind_ == kind::read && read_without_pause_ >= chunks_between_pauses * pacing_.chunk() &&
                     context_.owner.recently() - last_pause_ >= time_between_pauses;
  return pacing_.has_room() && !pause;
}

bool transfers::pump() {
  for (bool first = true; link_; first = false) {
    if (queues_[turn_].empty()) turn_ ^= 1U;
    if (queues_[turn_].empty()) break;
    transfer_job& job = queues_[turn_].front();
    if (!has_room(job)) break;
    if (first) context_.frames.flush_unless_short();
    slots_.resize(transfer_slots);
    try {
      if (!(job.kind_ == kind::write || job.kind_ == kind::read ? post_part(job) : post_atomic(job))) return false;
    } catch (const error& failure) {
      if (job.started_) {
        log(log_level::info, "a transfer cannot be finished: {}", failure.what());
        link_ = nullptr;
        context_.fail(failure.code());
        break;
      }
      job.unlink();
      job.on_finished(failure.code());
    }
  }
  return true;
}

bool transfers::end_turn() noexcept {
  return share_.end_turn([&owner = context_.owner] { return owner.now() - owner.recently(); });
}

// Where the target's loop acknowledges each report, separate writes share one too.
transfer_job* transfers::write_behind(transfer_job& job) noexcept {
  const domain_traits& traits = *context_.traits;
  list<transfer_job>::iterator next{&job};
  ++next;
  if (!traits.target_moves_data || traits.registers_local_memory || next == queues_[turn_].end()) return nullptr;
  return job.kind_ == kind::write && (*next).kind_ == kind::write ? &*next : nullptr;
}

bool transfers::post_part(transfer_job& job) {
  const domain_traits& traits = *context_.traits;
  const std::size_t count = job.segments();
  const std::size_t left_in_chunk = pacing_.chunk() - std::min(unreported_.bytes, pacing_.chunk() - 1);
  const bool copies = job.kind_ == kind::write && traits.posting_copies;
  const std::size_t most = std::min({left_in_chunk, traits.max_transfer, copies ? share_.size() : SIZE_MAX});
  rma_post post;
  post.reading = job.kind_ == kind::read;
  std::size_t bytes = 0;
  std::size_t index = job.index_;
  std::size_t offset = job.offset_;
  // Stops at a byte that is still to be posted, or at the end: never at an empty segment.
  for (; index < count; ++index, offset = 0) {
    const transfer_job::segment next = job.at(index);
    if (next.local.size == 0) continue;
    const std::size_t size = std::min(next.local.size - offset, most - bytes);
    const local_span here{next.local.data + offset, size, next.local.descriptor};
    if (size == 0 || !append(post, here, {next.address + offset, size, next.key}, traits)) break;
    bytes += size;
    offset += size;
    if (offset < next.local.size) break;
  }

  // Whole writes that wait behind this one join its post.
  transfer_job* behind = index == count ? write_behind(job) : nullptr;
  std::size_t whole_jobs = index == count ? 1 : 0;
  for (; behind && behind->segments() == 1; behind = write_behind(*behind)) {
    const transfer_job::segment next = behind->at(0);
    const std::size_t size = next.local.size;
    if (size > most - bytes || !append(post, next.local, {next.address, size, next.key}, traits)) break;
    bytes += size;
    ++whole_jobs;
  }
  // A write that the chunk has no room for would be cut in two for nothing.
  const bool full = bytes == left_in_chunk || unreported_.posts + 1 == most_posts_per_chunk;
  if (full || 2 * bytes > left_in_chunk) behind = nullptr;
  if (full || post.reading || (index == count && !behind)) post.slot = next_slot();
  // Promising more is safe only if nothing but a refusal can stop the next post.
  post.more = post.slot == rma_post::silent && !copies && posts_in_flight_ + 1 < max_transfer_posts;
  if (!link_->post_rma(post)) return false;
  if (behind) behind->started_ = true;  // Its post will speak for this one.
  job.index_ = index;
  job.offset_ = offset;
  if (post.reading && traits.replies_go_first) {
    if (read_without_pause_ == 0) last_pause_ = context_.owner.recently();
    read_without_pause_ += bytes;
  }
  if (copies) {
    share_.use(bytes);
    context_.wake();
  }
  note_posted(job, whole_jobs, bytes, post.slot);
  return true;
}

bool transfers::post_atomic(transfer_job& job) {
  const transfer_job::segment word = job.at(0);
  const unsigned slot = next_slot();
  if (!link_->post_atomic(
          {{word.address, 8, word.key}, job.operand_, job.comparand_, slot, job.kind_ == kind::compare_swap}))
    return false;
  note_posted(job, 1, 8, slot);
  return true;
}

void transfers::note_posted(transfer_job& job, std::size_t whole_jobs, std::size_t bytes, unsigned slot) {
  job.started_ = true;
  if (unreported_.posts++ == 0) unreported_.began = context_.owner.recently();
  unreported_.bytes += bytes;
  unreported_.writes = job.kind_ == kind::write;
  ++posts_in_flight_;
  pacing_.posted(bytes);
  list<transfer_job>& waiting = queues_[turn_];
  const std::uint64_t number = chunks_ + 1;
  if (slot != rma_post::silent) {
    slots_[slot] = std::exchange(unreported_, {});
    ++chunks_;
    turn_ ^= 1U;
  }
  for (; whole_jobs > 0; --whole_jobs) {
    transfer_job& whole = waiting.front();
    whole.started_ = true;
    whole.last_chunk_ = number;
    posted_.push_back(whole);
    whole.on_posted();
  }
}

void transfers::on_transferred(unsigned slot, std::uint64_t fetched) {
  chunk& done = slots_[slot];
  assert(done.posts != 0 && !done.reported);
  done.reported = true;
  done.fetched = fetched;
  if (done.writes && context_.traits->write_needs_fence) done.fence = context_.fences.request();
  retire();
}

void transfers::retire() {
  context_.wake();
  while (retired_ != chunks_) {
    const chunk& done = slots_[(retired_ + 1) % transfer_slots];
    if (!done.reported || done.fence > context_.fences.answered()) return;
    if (++retired_ == chunks_) read_without_pause_ = 0;
    posts_in_flight_ -= done.posts;
    pacing_.completed(done.bytes, context_.owner.recently() - done.began, context_.heartbeat);
    context_.progress.feed();
    while (!posted_.empty() && posted_.front().last_chunk_ <= retired_) {
      posted_.front().operand_ = done.fetched;
      posted_.pop_front().on_finished({});
    }
  }
}

void transfers::halt(std::error_code reason) noexcept {
  link_ = nullptr;
  for (list<transfer_job>& waiting : queues_) {
    while (!waiting.empty()) {
      transfer_job& job = waiting.pop_front();
      if (job.started_) {
        posted_.push_back(job);
      } else {
        job.on_finished(reason);
      }
    }
  }
}

void transfers::abandon(std::error_code reason) noexcept {
  halt(reason);
  while (!posted_.empty()) posted_.pop_front().on_finished(reason);
}

}  // namespace cofab::detail
