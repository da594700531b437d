#include "session/transfers.hpp"

#include <bit>
#include <cstring>

#include "session/session_core.hpp"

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

void transfers::submit(transfer_job& job, queue into) { queues_[static_cast<unsigned>(into)].push_back(job); }

unsigned transfers::free_slot() const noexcept { return static_cast<unsigned>(std::countr_one(busy_slots_)); }

bool transfers::has_room(const transfer_job& job) const noexcept {
  if (free_slot() == transfer_slots || posts_in_flight_ == max_transfer_posts) return false;
  if (share_.used_up()) return false;
  if (unreported_.posts != 0) return true;  // A chunk that has begun must reach its reporting post.
  const bool pause = job.kind_ == kind::read && read_without_pause_ >= chunks_between_pauses * pacing_.chunk() &&
                     session_.owner().recently() - last_pause_ >= time_between_pauses;
  return pacing_.has_room() && !pause;
}

void transfers::pump() {
  while (!halted_ && session_.channel().blocked() == frame_channel::blockage::none) {
    if (queues_[turn_].empty()) turn_ ^= 1U;
    if (queues_[turn_].empty()) return;
    transfer_job& job = queues_[turn_].front();
    if (!has_room(job)) return;
    try {
      if (!(job.kind_ == kind::write || job.kind_ == kind::read ? post_part(job) : post_atomic(job))) {
        session_.channel().note_refusal(frame_channel::blockage::transfer);
        return session_.pump_later();
      }
    } catch (const error& failure) {
      if (job.started_) {
        halted_ = true;
        return session_.end_soon(failure.code(), failure.what());
      }
      job.unlink();
      job.on_finished(failure.code());
    }
  }
}

bool transfers::end_turn() noexcept {
  return share_.end_turn([&owner = session_.owner()] { return owner.now() - owner.recently(); });
}

bool transfers::post_part(transfer_job& job) {
  const domain_traits& traits = session_.traits();
  const std::size_t left_in_chunk = pacing_.chunk() - std::min(unreported_.bytes, pacing_.chunk() - 1);
  const bool copies = job.kind_ == kind::write && traits.needs_target_cpu;
  const std::size_t most = std::min({left_in_chunk, traits.max_transfer, copies ? share_.size() : SIZE_MAX});
  rma_post post;
  post.reading = job.kind_ == kind::read;
  std::size_t bytes = 0;
  std::size_t index = job.index_;
  std::size_t offset = job.offset_;
  // Stops at a byte that is still to be posted, or at the end: never at an empty segment.
  for (; index < job.count_; ++index, offset = 0) {
    const transfer_job::segment next = job.at(index);
    if (next.local.size == 0) continue;
    const std::size_t size = std::min(next.local.size - offset, most - bytes);
    const local_span here{next.local.data + offset, size, next.local.descriptor};
    if (size == 0 || !append(post, here, {next.address + offset, size, next.key}, traits)) break;
    bytes += size;
    offset += size;
    if (offset < next.local.size) break;
  }

  const bool ends_chunk =
      index == job.count_ || bytes == left_in_chunk || unreported_.posts + 1 == most_posts_per_chunk;
  if (ends_chunk || post.reading) post.slot = free_slot();
  // Promising more is safe only if nothing but a refusal can stop the next post.
  post.more = post.slot == rma_post::silent && !copies && posts_in_flight_ + 1 < max_transfer_posts;
  if (!session_.wire().post_rma(post)) return false;
  job.index_ = index;
  job.offset_ = offset;
  if (post.reading && traits.needs_target_cpu) {
    if (read_without_pause_ == 0) last_pause_ = session_.owner().recently();
    read_without_pause_ += bytes;
  }
  if (copies) {
    share_.use(bytes);
    session_.pump_later();
  }
  note_posted(job, bytes, post.slot);
  return true;
}

bool transfers::post_atomic(transfer_job& job) {
  if (!atomic_words_) atomic_words_ = session_.frames().usual.take();
  const transfer_job::segment word = job.at(0);
  const unsigned slot = free_slot();
  const local_span words{atomic_words_.data() + (slot * sizeof job.words_), sizeof job.words_,
                         atomic_words_.descriptor()};
  std::memcpy(words.data, job.words_.data(), words.size);
  if (!session_.wire().post_atomic({{word.address, 8, word.key}, words, slot, job.kind_ == kind::compare_swap}))
    return false;
  job.index_ = job.count_;
  note_posted(job, 8, slot);
  return true;
}

void transfers::note_posted(transfer_job& job, std::size_t bytes, unsigned slot) {
  job.started_ = true;
  if (unreported_.posts++ == 0) unreported_.began = session_.owner().recently();
  unreported_.bytes += bytes;
  ++posts_in_flight_;
  pacing_.posted(bytes);
  if (slot == rma_post::silent) return;

  unreported_.job = &job;
  unreported_.number = ++chunks_;
  slots_[slot] = std::exchange(unreported_, {});
  busy_slots_ |= std::uint64_t{1} << slot;
  ++job.open_slots_;
  turn_ ^= 1U;
  session_.wire().stay_awake();
  if (job.index_ != job.count_) return;
  posted_.push_back(job);
  job.on_posted();
}

void transfers::on_transferred(unsigned slot) {
  session_.wire().stay_awake();
  chunk& done = slots_[slot];
  if (done.job->kind_ == kind::write && session_.traits().write_needs_fence) {
    done.fence = session_.request_fence();
  } else {
    retire(slot);
  }
}

void transfers::on_fenced(std::uint64_t fence) {
  for (std::uint64_t left = busy_slots_; left != 0; left &= left - 1) {
    const auto slot = static_cast<unsigned>(std::countr_zero(left));
    if (slots_[slot].fence != 0 && slots_[slot].fence <= fence) retire(slot);
  }
}

void transfers::retire(unsigned slot) {
  const chunk& done = slots_[slot];
  transfer_job& job = *done.job;
  busy_slots_ &= ~(std::uint64_t{1} << slot);
  if (busy_slots_ == 0) read_without_pause_ = 0;
  posts_in_flight_ -= done.posts;
  pacing_.completed(done.bytes, session_.owner().recently() - done.began, session_.heartbeat());
  session_.note_progress();
  if (job.kind_ == kind::fetch_add || job.kind_ == kind::compare_swap) {
    std::memcpy(job.words_.data(), atomic_words_.data() + (slot * sizeof job.words_), sizeof job.words_);
  }
  if (--job.open_slots_ != 0 || job.index_ != job.count_) return;
  job.unlink();
  job.on_finished({});
}

bool transfers::passed(std::uint64_t mark) const noexcept {
  for (std::uint64_t left = busy_slots_; left != 0; left &= left - 1) {
    if (slots_[static_cast<unsigned>(std::countr_zero(left))].number <= mark) return false;
  }
  return mark <= chunks_;
}

void transfers::halt(std::error_code reason) {
  halted_ = true;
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

void transfers::abandon(std::error_code reason) {
  halt(reason);
  busy_slots_ = 0;
  atomic_words_ = {};
  while (!posted_.empty()) posted_.pop_front().on_finished(reason);
}

}  // namespace cofab::detail
