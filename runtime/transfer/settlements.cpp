#include "transfer/settlements.hpp"

namespace cofab::detail {

void settlements::add(std::shared_ptr<revocation> pending, bool claimed) {
  const std::uint64_t fence = claimed || host_.rail_traits().revocation_needs_fence ? fences_.request() : 0;
  const std::uint64_t last_chunk = host_.rail_traits().registers_local_memory ? rma_.last_taken() : 0;
  if (fence == 0 && rma_.passed(last_chunk)) return;
  entry& added = *waiting_.emplace_back(std::make_unique<entry>());
  added.pending = std::move(pending);
  added.fence = fence;
  added.last_chunk = last_chunk;
  added.deadline = owner().now() + host_.config.peer_timeout;
  places_.emplace(added.pending.get(), std::prev(waiting_.end()));
  if (waiting_.size() == 1) expire_at(added.deadline);
  // A rail costs little to lose, so nobody waits long for a peer. Our own posts are worth waiting for.
  if (fence != 0) expedite(*added.pending);
  host_.wake();
}

// Entries settle in order, so the deadlines of those in front are shortened too.
void settlements::expedite(const revocation& pending) {
  const auto found = places_.find(&pending);
  if (found == places_.end()) return;
  const time_point deadline = host_.owner.now() + host_.config.cancel_grace;
  for (auto next = std::make_reverse_iterator(std::next(found->second));
       next != waiting_.rend() && (*next)->deadline > deadline; ++next)
    (*next)->deadline = deadline;
  expire_at(waiting_.front()->deadline);
}

void settlements::release_first() noexcept {
  std::unique_ptr<entry> done = std::move(waiting_.front());
  waiting_.pop_front();
  places_.erase(done->pending.get());
  host_.owner.dispose(std::move(done));  // It may run the deleter of a user's owner.
}

void settlements::release_settled() {
  const std::size_t before = waiting_.size();
  while (!waiting_.empty() && waiting_.front()->fence <= fences_.answered() &&
         rma_.passed(waiting_.front()->last_chunk))
    release_first();
  if (waiting_.size() != before) waiting_.empty() ? stop() : expire_at(waiting_.front()->deadline);
}

}  // namespace cofab::detail
