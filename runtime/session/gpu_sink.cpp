#include "session/gpu_sink.hpp"

#include "memory/gpu_order.hpp"
#include "memory/region_state.hpp"

namespace cofab::detail {

gpu_sink::gpu_sink(staging& through, receive_into_operation& of)
    : timer(through.host.owner), staging_(through), op_(of), streams_(through), copies_(through) {
  awaited_work work;
  work.add(op_.into);
  streams_.start(work.task());
  expire_after(clamped(std::chrono::hours::max()));
}

bool gpu_sink::store(std::span<const std::byte> arrived, std::size_t size) {
  if (streams_.busy()) return false;
  if (!failure_) failure_ = streams_.failure();
  try {
    while (begun_ < size && !failure()) {
      const std::size_t next = std::min(staging_pool::block_size, size - begun_);
      const staging_area::space place =
          begun_ + next <= arrived.size() ? staging_.own.take(next, turn_) : staging_area::space();
      if (!place) return false;
      const gpu_task::piece piece{op_.into.bytes.data() + begun_, place.bytes().data(), next};
      copies_.add(*op_.into.state->on_gpu(), gpu_task::kind::store, place, piece)->source =
          arrived.subspan(begun_, next);
      copies_.submit();
      begun_ += next;
      staging_.host.stats.gpu_bytes_staged += next;
    }
  } catch (const error& refusal) {
    failure_ = refusal.code();
  }
  return !copies_.busy() && !failure();
}

bool gpu_sink::halt() noexcept {
  begun_ = 0;
  copies_.withdraw();
  return !copies_.busy();
}

}  // namespace cofab::detail
