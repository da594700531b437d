#include "session/remote_access.hpp"

#include "memory/region_state.hpp"
#include "protocol/descriptor.hpp"
#include "support/internals.hpp"

namespace cofab::detail {
namespace {

// Above this, copying an entry into frames and out again costs more than the post that it saves.
constexpr std::size_t largest_framed_entry = std::size_t{32} << 10U;

transfer_job::segment segment_of(const session_context& context, local_span local,
                                 const remote_region& remote) noexcept {
  const protocol::nic_key& key = *internals::descriptor(remote)->key_for(context.peer.nic);
  return {local, key.base + internals::offset(remote), key.key};
}

// These two own themselves, from their submission until they finish or are withdrawn.

class read_or_write final : public transfer_job, public cached {
 public:
  read_or_write(session_context& context, transfer_operation& op) noexcept
      : transfer_job(op.way == direction::read ? kind::read : kind::write), context_(context), op_(op) {
    op.job = this;
  }

 private:
  [[nodiscard]] std::size_t segments() const noexcept override { return op_.entries; }

  segment at(std::size_t index) override {
    const transfer_entry entry = op_.entry(op_, index);
    const std::span<std::byte> bytes = entry.local.bytes;
    if (bytes.empty()) return {};
    void* const descriptor = entry.local.state->local_descriptor(context_.nic, op_.way == direction::read);
    return segment_of(context_, {bytes.data(), bytes.size(), descriptor}, entry.remote);
  }

  void on_finished(std::error_code result) noexcept override {
    const std::unique_ptr<read_or_write> self(this);
    result ? context_.complete(op_, result) : context_.complete_transfer(op_);
  }

  session_context& context_;
  transfer_operation& op_;
};

class native_atomic final : public transfer_job, public cached {
 public:
  native_atomic(session_context& context, atomic_operation& op) noexcept
      : transfer_job(op.kind == atomic_kind::fetch_add ? kind::fetch_add : kind::compare_swap),
        context_(context),
        op_(op) {
    op.job = this;
    operand_ = op.operand;
    comparand_ = op.expected;
  }

 private:
  [[nodiscard]] std::size_t segments() const noexcept override { return 1; }
  segment at(std::size_t /*index*/) override { return segment_of(context_, {}, op_.target); }

  void on_finished(std::error_code result) noexcept override {
    const std::unique_ptr<native_atomic> self(this);
    if (!result) op_.value = operand_;
    context_.complete(op_, result);
  }

  session_context& context_;
  atomic_operation& op_;
};

template <class Operation>
bool take_back(session_context& context, Operation& op, bool asked) noexcept {
  auto* const job = static_cast<transfer_job*>(op.job);
  if (job ? job->started() : asked) return false;
  std::unique_ptr<transfer_job>(job).reset();
  context.complete(op, cancelled());
  context.wake();
  return true;
}

}  // namespace

// A target that refuses an access drops the connection, so everything that can be checked here is.
std::error_code remote_access::check(const remote_region& remote, std::size_t size, bool reading,
                                     bool writing) const noexcept {
  const protocol::descriptor* const whole = internals::descriptor(remote);
  if (!whole) return errc::null_handle;
  if (whole->incarnation != context_.peer.incarnation) return errc::foreign_region;
  if (size > remote.size()) return errc::out_of_range;
  if ((reading && !whole->readable) || (writing && !whole->writable)) return errc::access_denied;
  if (size != 0 && !whole->key_for(context_.peer.nic)) return errc::foreign_region;
  return {};
}

bool remote_access::goes_in_frames(const transfer_operation& op) const noexcept {
  if (!context_.traits->has_rma) return true;
  return context_.traits->target_moves_data && context_.peer_features.has(protocol::feature::framed_access) &&
         op.total <= op.entries * largest_framed_entry;
}

void remote_access::submit(transfer_operation& op) {
  const bool reading = op.way == direction::read;
  for (std::size_t index = 0; index < op.entries; ++index) {
    const transfer_entry entry = op.entry(op, index);
    if (!entry.local.state) return context_.complete(op, errc::null_handle);
    if (&entry.local.state->memory_registry() != context_.memory.get())
      return context_.complete(op, errc::foreign_region);
    if (const std::error_code refusal = check(entry.remote, entry.local.bytes.size(), reading, !reading))
      return context_.complete(op, refusal);
    op.total += entry.local.bytes.size();
  }
  if (op.total == 0) return context_.complete_transfer(op);
  if (goes_in_frames(op)) return records_.submit(op);
  rma_.submit(*std::make_unique<read_or_write>(context_, op).release(), transfers::queue::application);
}

void remote_access::submit(atomic_operation& op) {
  if (const std::error_code refusal = check(op.target, 8, true, true)) return context_.complete(op, refusal);
  const protocol::descriptor& whole = *internals::descriptor(op.target);
  if ((whole.misalignment + internals::offset(op.target)) % 8 != 0) return context_.complete(op, errc::misaligned);
  if (!whole.native_atomics) return records_.submit(op);
  if (!context_.traits->native_atomics) return context_.complete(op, errc::not_supported);
  rma_.submit(*std::make_unique<native_atomic>(context_, op).release(), transfers::queue::application);
}

bool remote_access::cancel(transfer_operation& op) noexcept { return take_back(context_, op, op.last_record != 0); }
bool remote_access::cancel(atomic_operation& op) noexcept { return take_back(context_, op, op.committed); }

}  // namespace cofab::detail
