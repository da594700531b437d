// An outbox's messages from GPU memory. Each begins once its streams have passed. One that is a single record then goes
// as a copy. Others are written or streamed as their portions are loaded, unless a NIC can write them from where they
// lie.
#include "memory/region_state.hpp"
#include "session/gpu_source.hpp"
#include "session/outbox.hpp"
#include "support/log.hpp"

namespace cofab::detail {

void outbox::submit_from_gpu(send_operation& op) {
  if (op.size == 0) return submit(op);
  try {
    op.source = std::make_unique<gpu_source>(context_.staged(), op).release();
  } catch (const error& failure) {
    return context_.complete(op, failure.code());
  }
  sources_.push_back(*op.source);
  enqueue(op);
}

void outbox::forget_source(send_operation& op) noexcept {
  std::unique_ptr<gpu_source>(std::exchange(op.source, nullptr)).reset();
}

bool outbox::awaits_gpu(const send_operation& op) const noexcept {
  return op.source->linked() && (op.size <= largest_whole_ || !op.source->is_ready());
}

bool outbox::awaits_loads(send_operation& op, cancellation type) noexcept {
  outgoing* const message = find_unfinished(op);
  const bool is_writing = message && message->machine.now() == protocol::message_sender::state::writing;
  if (op.done || (is_writing && message->started() && !is_terminal(type))) return false;
  op.source->cancelling = type;
  if (op.source->halt() || is_final(type) || (message && message->held())) return false;
  if (is_writing) message->limit_to(message->next().passed);
  return true;
}

void outbox::pump_sources() {
  bool has_room = true;
  list<gpu_source> left;
  for (left.splice(sources_); !left.empty();) {
    gpu_source& next = left.front();
    sources_.push_back(next);
    send_operation& op = next.op;
    if (next.is_ready() && op.size <= largest_whole_ && has_room) {
      if (next.load_whole()) next.unlink();
      has_room = !next.linked() || next.is_loading();
    }
    if (!next.cancelling && !next.failure()) continue;
    outgoing* const message = find_unfinished(op);
    if ((message && message->held()) || !next.halt()) continue;
    const std::error_code result = next.cancelling ? cancelled() : next.failure();
    message ? withdraw(*message, result) : conclude(op, result);
  }
}

bool outbox::outgoing::prepare_from_gpu() {
  const region_state& from = *op.registered->state;
  const bool is_ours = &from.memory_registry() == box_.context_.memory.get();
  const auto reaches = [&from](const auto& next) {
    return next->is_open() && from.is_reached_by(next->nics.ours, false);
  };
  is_direct_ = is_ours && op.size >= smallest_direct_piece && std::ranges::any_of(box_.rma_.rails.all(), reaches);
  if (!is_direct_) limit_to(0);
  if (!is_direct_ && is_ours && from.is_reached_by_any()) box_.rma_.warn_of_staging();
  return true;
}

bool outbox::outgoing::awaits_loads() noexcept {
  if (!op.source || !op.source->cancelling || is_final(*op.source->cancelling) || op.source->halt()) return false;
  std::unique_ptr<timer>(std::exchange(op.grace, nullptr)).reset();  // That was for the rails.
  return true;
}

bool outbox::outgoing::fits(nic_pair nics) const noexcept {
  return !is_direct_ || op.registered->state->is_reached_by(nics.ours, false);
}

transfer_job::segment outbox::outgoing::from_gpu(std::size_t index, nic_pair nics, const protocol::nic_key& place) {
  if (is_direct_) {
    void* const local_key = op.registered->state->local_key(nics.ours, false);
    return {{op.registered->bytes.data(), op.size, local_key}, place.base, place.key, nullptr, smallest_direct_piece};
  }
  const std::size_t offset = index * gpu_source::portion_size;
  const staging_area::space& loaded = op.source->portion_at(offset);
  const bool needs_key = box_.context_.memory->traits(nics.ours).registers_local_memory;
  void* const local_key = needs_key ? loaded.registered()->local_key(nics.ours, false) : nullptr;
  return {{loaded.bytes().data(), loaded.bytes().size(), local_key}, place.base + offset, place.key};
}

// A receive into GPU memory stores what has landed while the rest is on its way.
void outbox::outgoing::follow_landing() {
  const bool is_staged = op.source && !is_direct_;
  if (!is_staged && !machine.reports_progress()) return;
  const std::size_t landed = box_.rma_.landed(*this);
  if (machine.reports_progress() && landed - reported_ >= gpu_source::portion_size && !box_.failure_) {
    reported_ = landed;
    box_.context_.frames.write(protocol::part_landed{machine.id(), landed}, box_.lane_);
  }
  if (!is_staged || op.source->cancelling) return;
  op.source->release(landed);
  limit_to(op.source->load());
}

std::span<const std::byte> outbox::outgoing::loaded_from(std::size_t offset) {
  op.source->release(offset);
  if (op.source->load() <= offset || op.source->cancelling) return {};
  return op.source->portion_at(offset).bytes().subspan(offset % gpu_source::portion_size);
}

}  // namespace cofab::detail
