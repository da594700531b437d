#include "memory/staging_pool.hpp"

#include <algorithm>

#include "support/marks.hpp"

namespace cofab::detail {

// A session's share shrinks as the pool empties, so many frozen peers are needed to use it up.
bool staging_pool::may_take(const taker& who, std::size_t held) {
  constexpr std::size_t most_held = 16;
  if (held != 0) return waiting_.empty() && held < most_held && 4 * held <= left();
  const auto place = std::ranges::find(waiting_, who);
  if (std::cmp_less(place - waiting_.begin(), left())) {
    if (place != waiting_.end()) waiting_.erase(place);
    return true;
  }
  if (place != waiting_.end()) return false;
  mark<"a session waits for a staging block">();
  waiting_.push_back(who);
  if (waiting_.size() != 1) return false;
  for (const entry& next : all_) {
    if (const taker holder = next.holder.lock()) holder->request();
  }
  return false;
}

std::shared_ptr<staging_block> staging_pool::take(const taker& who, std::size_t held) {
  std::unique_lock lock(mutex_);
  if (!may_take(who, held)) return nullptr;
  if (free_.empty()) {
    free_.reserve(all_.size() + 1);  // So that giving one back never allocates.
    auto pages = std::make_shared<staging_pages>();
    pages->memory = std::make_shared<mapping>(block_size);
    free_.push_back(&all_.emplace_back(entry{{std::move(pages)}}));
  }
  entry& taken = *free_.back();
  free_.pop_back();
  taken.holder = who;
  lock.unlock();
  return {&taken.block, [self = shared_from_this(), &taken](staging_block* /*same*/) { self->give_back(taken); }};
}

void staging_pool::give_back(entry& taken) {
  if (for_peers) std::ranges::fill(taken.block.bytes(), std::byte{});
  const std::scoped_lock lock(mutex_);
  taken.holder.reset();
  free_.push_back(&taken);
  call_the_first();
}

void staging_pool::leave(const taker& who) {
  const std::scoped_lock lock(mutex_);
  if (std::erase(waiting_, who) != 0) call_the_first();
}

void staging_pool::call_the_first() {
  for (std::size_t index = 0; index < std::min(left(), waiting_.size()); ++index) waiting_[index]->request();
}

bool staging_pool::contended() {
  const std::scoped_lock lock(mutex_);
  return !waiting_.empty();
}

std::size_t staging_pool::bytes() {
  const std::scoped_lock lock(mutex_);
  return all_.size() * block_size;
}

}  // namespace cofab::detail
