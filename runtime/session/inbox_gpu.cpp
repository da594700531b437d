// An inbox's receives into GPU memory. Each stays first among the receivers while its `gpu_sink` is at work.
#include "session/gpu_sink.hpp"
#include "session/inbox.hpp"

namespace cofab::detail {

void inbox::submit_into_gpu(receive_into_operation& op) {
  try {
    op.sink = std::make_unique<gpu_sink>(context_.staged(), op).release();
  } catch (const error& failure) {
    return context_.complete(op, failure.code());
  }
  op.on_gpu = true;
  submit(op);
}

gpu_sink* inbox::sink_of(receive_operation& op) noexcept {
  return op.has_region ? static_cast<receive_into_operation&>(op).sink : nullptr;
}

void inbox::forget_sink(receive_operation& op) noexcept {
  if (op.has_region)
    std::unique_ptr<gpu_sink>(std::exchange(static_cast<receive_into_operation&>(op).sink, nullptr)).reset();
}

void inbox::halt_sink() noexcept {
  if (gpu_sink* const sink = receivers_.empty() ? nullptr : sink_of(receivers_.front())) sink->halt();
}

bool inbox::awaits_stores(receive_operation& op, cancellation type) noexcept {
  gpu_sink* const sink = sink_of(op);
  if (sink) sink->cancelling = !sink->halt() && !is_final(type);
  return sink && sink->cancelling;
}

void inbox::pump() {
  gpu_sink* const sink = receivers_.empty() ? nullptr : sink_of(receivers_.front());
  if (!sink) return;
  if (!sink->sweep() && sink->cancelling) conclude(receivers_.front(), cancelled());
  deliver();
}

bool inbox::serve_into_gpu(receive_into_operation& op) {
  if (arrival* const offer = offer_in_front()) {
    const std::error_code refusal = grant(*offer, true);
    if (refusal) conclude(op, refusal);
    return static_cast<bool>(refusal);
  }
  const std::size_t arrived = first_->state == progress::whole ? first_->size : arrivals_.front().machine.arrived();
  if (op.sink->store({first_->data, arrived}, first_->size) && first_->state == progress::whole) {
    forget_sink(op);
    remove_receiver(op);
    hand_to(op);
    return false;
  }
  const std::error_code failure = op.sink->failure();
  if (failure) conclude(op, failure);
  return static_cast<bool>(failure);
}

}  // namespace cofab::detail
