#include "transfer/chunk_plan.hpp"

#include <algorithm>

namespace cofab::detail {

void chunk_plan::make(list<transfer_job>& queue, nic_pair nics, const limits& most) {
  posts.clear();
  parts.clear();
  bytes = in_last_post_ = 0;
  posts.emplace_back().reading = queue.front().what == transfer_job::kind::read;
  // Where the target's loop answers each chunk, separate writes share one, as do reads. None is cut in two for that.
  const bool shared = traits_.target_moves_data && !traits_.registers_local_memory;
  for (transfer_job& job : queue) {
    const bool joins = shared && job.what == queue.front().what && 2 * bytes <= most.bytes &&
                       job.left() <= most.bytes - bytes && job.loan == queue.front().loan;
    if ((!parts.empty() && !joins) || !add(job, nics, most)) break;
  }
}

bool chunk_plan::add(transfer_job& job, nic_pair nics, const limits& most) {
  transfer_job::position at = job.next();
  while (at.passed < job.available() && bytes < most.bytes) {
    transfer_job::segment next{};
    try {
      next = job.at(at.entry, nics);
      if (!claimed_.admit(next.region, nics)) {
        unclaimed = next.region;
        break;
      }
    } catch (const error&) {
      if (parts.empty() && at.passed == job.next().passed) throw;
      break;  // It throws again when it is first.
    }
    while (at.offset < next.local.size && bytes < most.bytes) {
      const std::size_t left = next.local.size - at.offset;
      const std::size_t in_post = most.bytes_in_a_post - std::min(most.bytes_in_a_post, in_last_post_);
      std::size_t size = std::min({left, most.bytes - bytes, in_post});
      if (next.least != 0 && size != 0)
        size = left < std::max(size, next.least) + next.least ? left : std::max(size, next.least);
      if (size != 0 && append({next.local.data + at.offset, size, next.local.local_key},
                              {next.address + at.offset, size, next.key})) {
        for (std::size_t* const count : {&at.offset, &at.passed, &bytes, &in_last_post_}) *count += size;
      } else if (posts.size() < most.posts) {
        posts.emplace_back();
        in_last_post_ = 0;
      } else {
        break;
      }
    }
    if (at.offset < next.local.size) break;
    ++at.entry;
    at.offset = 0;
  }
  if (at.passed != job.next().passed) parts.push_back({&job, job.next(), at});
  return at.passed == job.total;
}

// Joins the piece to the last where they touch. Returns false if it needs a span too many.
bool chunk_plan::append(const local_span& here, const remote_span& there) noexcept {
  rma_post& post = posts.back();
  local_span* const local = post.local_count != 0 ? &post.local[post.local_count - 1] : nullptr;
  remote_span* const remote = post.remote_count != 0 ? &post.remote[post.remote_count - 1] : nullptr;
  const bool joins_local = local && local->local_key == here.local_key && local->data + local->size == here.data;
  const bool joins_remote = remote && remote->key == there.key && remote->address + remote->size == there.address;
  // iWARP reads into one span only.
  const std::size_t local_limit = post.reading && traits_.read_sink_is_writable ? 1 : traits_.local_spans;
  if (!joins_local && post.local_count == local_limit) return false;
  if (!joins_remote && post.remote_count == traits_.remote_spans) return false;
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

}  // namespace cofab::detail
