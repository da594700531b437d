#include "transfer/remote_access.hpp"

#include "memory/region_state.hpp"
#include "protocol/descriptor.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

// Above this, copying an entry into frames and out again costs more than the post that it saves.
constexpr std::size_t largest_framed_entry = std::size_t{24} << 10U;
// Frames have only one path.
constexpr std::size_t largest_unstriped_batch = std::size_t{256} << 10U;

transfer_job::segment segment_of(local_span local, const remote_region& remote, nic_pair nics) {
  const protocol::nic_key* const key = internals::descriptor(remote)->key_for(nics.theirs);
  if (!key) raise(errc::foreign_region, "the descriptor has no key for the peer's NIC {}", nics.theirs);
  return {local, key->base + internals::offset(remote), key->key, internals::descriptor(remote)};
}

// These two own themselves, from their submission until they finish.

class read_or_write final : public transfer_job, public cached {
 public:
  read_or_write(transfer_host& host, access_client& records, transfer_operation& op) noexcept
      : transfer_job(op.way == direction::read ? kind::read : kind::write, op.total, op.loan),
        host_(host),
        records_(records),
        op_(op) {
    op.job = this;
  }

 private:
  segment at(std::size_t index, nic_pair nics) override {
    const transfer_entry entry = op_.entry(op_, index);
    const std::span<std::byte> bytes = entry.local.bytes;
    if (bytes.empty()) return {};
    void* const local_key = entry.local.state->local_key(nics.ours, op_.way == direction::read);
    segment found = segment_of({bytes.data(), bytes.size(), local_key}, entry.remote, nics);
    if (op_.is_direct && entry.local.state->on_gpu()) found.least = smallest_direct_piece;
    return found;
  }

  [[nodiscard]] bool fits(nic_pair nics) const noexcept override {
    if (!op_.is_direct) return true;
    const transfer_entry entry = op_.entry(op_, next().entry);
    return entry.local.state->is_reached_by(nics.ours, op_.way == direction::read) &&
           internals::descriptor(entry.remote)->key_for(nics.theirs);
  }

  void on_finished(std::error_code result) noexcept override {
    const std::unique_ptr<read_or_write> self(this);
    op_.job = nullptr;
    if (result != no_rail || op_.is_direct) return result ? host_.complete(op_, result) : host_.complete_transfer(op_);
    op_.next = next();
    records_.enqueue(op_);
  }

  transfer_host& host_;
  access_client& records_;
  transfer_operation& op_;
};

class native_atomic final : public transfer_job, public cached {
 public:
  native_atomic(transfer_host& host, atomic_operation& op) noexcept
      : transfer_job(op.kind == atomic_kind::fetch_add ? kind::fetch_add : kind::compare_swap, sizeof op.operand),
        host_(host),
        op_(op) {
    op.job = this;
    operand = op.operand;
    comparand = op.expected;
  }

 private:
  segment at(std::size_t /*index*/, nic_pair nics) override { return segment_of({}, op_.target, nics); }

  void on_finished(std::error_code result) noexcept override {
    const std::unique_ptr<native_atomic> self(this);
    if (!result) op_.value = operand;
    host_.complete(op_, result);
  }

  transfer_host& host_;
  atomic_operation& op_;
};

}  // namespace

// A target that refuses a post drops the link, so everything that can be checked here is.
std::error_code remote_access::check(const remote_region& remote, std::size_t size, bool reading,
                                     bool writing) const noexcept {
  const protocol::descriptor* const whole = internals::descriptor(remote);
  if (!whole) return errc::null_handle;
  if (whole->incarnation != host_.terms().peer.incarnation) return errc::foreign_region;
  if (size > remote.size()) return errc::out_of_range;
  if ((reading && !whole->readable) || (writing && !whole->writable)) return errc::access_denied;
  if (size != 0 && !whole->key_for(host_.terms().peer.nic) && !whole->on_gpu) return errc::foreign_region;
  return {};
}

bool remote_access::goes_in_frames(const transfer_operation& op) const noexcept {
  if (!rma_.rails.allowed()) return true;
  if (op.is_direct) return false;
  if (host_.terms().several_paths && op.total > largest_unstriped_batch) return false;
  return host_.terms().traits->target_moves_data && op.total <= op.entries * largest_framed_entry;
}

void remote_access::submit(transfer_operation& op) {
  const bool reading = op.way == direction::read;
  bool on_gpu = false;
  for (std::size_t index = 0; index < op.entries; ++index) {
    const transfer_entry entry = op.entry(op, index);
    if (!entry.local.state) return host_.complete(op, errc::null_handle);
    if (&entry.local.state->memory_registry() != host_.memory.get()) return host_.complete(op, errc::foreign_region);
    if (reading && !entry.local.state->writable()) return host_.complete(op, errc::access_denied);
    if (const std::error_code refusal = check(entry.remote, entry.local.bytes.size(), reading, !reading))
      return host_.complete(op, refusal);
    op.total += entry.local.bytes.size();
    on_gpu |= entry.local.state->gpu_part() || internals::descriptor(entry.remote)->on_gpu;
  }
  if (op.total == 0) return host_.complete_transfer(op);
  on_gpu ? for_gpus().submit(op) : carry(op);
}

gpu_transfers& remote_access::for_gpus() {
  if (!for_gpus_) for_gpus_ = std::make_unique<gpu_transfers>(host_, *this, rma_);
  return *for_gpus_;
}

void remote_access::carry(transfer_operation& op) {
  if (goes_in_frames(op)) return records_.submit(op);
  rma_.submit(*std::make_unique<read_or_write>(host_, records_, op).release(), transfers::queue::application);
}

void remote_access::submit(atomic_operation& op) {
  if (const std::error_code refusal = check(op.target, 8, true, true)) return host_.complete(op, refusal);
  const protocol::descriptor& whole = *internals::descriptor(op.target);
  if (whole.on_gpu) return host_.complete(op, errc::not_supported);
  if ((whole.misalignment + internals::offset(op.target)) % 8 != 0) return host_.complete(op, errc::misaligned);
  if (!whole.native_atomics) return records_.submit(op);
  if (!host_.terms().traits->native_atomics || !rma_.rails.allowed()) return host_.complete(op, errc::not_supported);
  rma_.submit(*std::make_unique<native_atomic>(host_, op).release(), transfers::queue::application);
}

bool remote_access::cancel(transfer_operation& op, cancellation type) {
  if (op.on_gpu) return for_gpus_->cancel(op, type);
  return op.job ? rma_.cancel(static_cast<transfer_job&>(*op.job), type) : records_.cancel(op, type);
}

bool remote_access::cancel(atomic_operation& op, cancellation type) {
  return op.job ? rma_.cancel(static_cast<transfer_job&>(*op.job), type) : records_.cancel(op, type);
}

}  // namespace cofab::detail
