#include "session/gpu_source.hpp"

#include "memory/gpu_order.hpp"
#include "memory/region_state.hpp"

namespace cofab::detail {

gpu_source::gpu_source(staging& through, send_operation& of)
    : op(of), staging_(through), on_(*of.registered->state->on_gpu()), streams_(through) {
  awaited_work work;
  work.add(*op.registered);
  streams_.start(work.task());
}

std::size_t gpu_source::load() {
  if (halt(rewound_)) rewound_.clear();
  std::size_t begun = (released_ + portions_.size()) * portion_size;
  try {
    for (; begun < op.size && !failure_ && !cancelling; begun += portion_size) {
      const std::size_t size = std::min(portion_size, op.size - begun);
      const staging_area::space place = staging_.own.take(size, turn_);
      if (!place) break;
      gpu_copies& copies = portions_.emplace_back(staging_, place).copies;
      copies.add(on_, gpu_task::kind::load, place, {op.registered->bytes.data() + begun, place.bytes().data(), size});
      copies.submit();
    }
  } catch (const error& failure) {
    failure_ = failure.code();
  }
  for (; loaded_ - released_ < portions_.size() && !failure_ && !cancelling; ++loaded_) {
    loaded_portion& next = portions_[loaded_ - released_];
    if (next.copies.busy()) break;
    failure_ = next.copies.failure();
    if (failure_) break;
    staging_.host.stats.gpu_bytes_staged += next.place.bytes().size();
  }
  if (failure_) staging_.host.wake();
  return std::min(loaded_ * portion_size, op.size);
}

// The copy frees the block, which the message could otherwise hold for as long as the peer does not read.
bool gpu_source::load_whole() {
  if (!is_ready() || load() != op.size) return false;
  const std::span<const std::byte> loaded = portions_.front().place.bytes();
  whole_.assign(loaded.begin(), loaded.end());
  op.bytes = whole_;
  portions_.clear();
  return true;
}

void gpu_source::release(std::size_t offset) noexcept {
  for (; released_ < offset / portion_size; ++released_) portions_.pop_front();
}

void gpu_source::rewind() noexcept {
  if (released_ == 0) return;
  portions_.swap(rewound_);
  released_ = loaded_ = 0;
}

bool gpu_source::halt() noexcept {
  streams_.withdraw();
  const bool is_idle = halt(portions_);
  return halt(rewound_) && is_idle;
}

bool gpu_source::halt(std::deque<loaded_portion>& all) noexcept {
  bool is_idle = true;
  for (loaded_portion& next : all) {
    next.copies.withdraw();
    if (next.copies.busy()) is_idle = false;
  }
  return is_idle;
}

}  // namespace cofab::detail
