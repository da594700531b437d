#include "session/remote_access.hpp"

#include "memory/region_state.hpp"
#include "protocol/descriptor.hpp"
#include "session/session_core.hpp"
#include "support/internals.hpp"

namespace cofab::detail {
namespace {

using kind = transfer_job::kind;

// A target that refuses an access drops the connection, so everything that can be checked here is.
std::error_code check_remote(const session_core& session, const remote_region& remote, std::size_t size, bool reading,
                             bool writing) noexcept {
  const protocol::descriptor* const whole = internals::descriptor(remote);
  if (!whole) return errc::null_handle;
  if (whole->incarnation != session.peer().incarnation) return errc::foreign_region;
  if (size > remote.size()) return errc::out_of_range;
  if ((reading && !whole->readable) || (writing && !whole->writable)) return errc::access_denied;
  if (size != 0 && !whole->key_for(session.peer().nic)) return errc::foreign_region;
  return {};
}

transfer_job::segment segment_of(const session_core& session, local_span local, const remote_region& remote) noexcept {
  const protocol::nic_key& key = *internals::descriptor(remote)->key_for(session.peer().nic);
  return {local, key.base + internals::offset(remote), key.key};
}

/// Owns itself, from its submission until it finishes or is withdrawn.
template <class Operation>
class operation_job : public transfer_job, public cached {
 protected:
  operation_job(Operation& op, kind what, std::size_t segments) noexcept : transfer_job(what, segments), op_(op) {
    op.job = this;
    op.cancel = &cancel;
  }

  [[nodiscard]] session_core& session() const noexcept { return op_.session.template as<session_core>(); }

  Operation& op_;

 private:
  static void cancel(operation& base, cancellation type) {
    auto& op = static_cast<Operation&>(base);
    auto& session = op.session.template as<session_core>();
    auto* const job = static_cast<operation_job*>(op.job);
    if (job->started()) return session.begin_grace(op, type);
    std::unique_ptr<operation_job>(job).reset();
    session.complete(op, op, cancelled());
    session.pump_later();
  }
};

class read_or_write final : public operation_job<transfer_operation> {
 public:
  read_or_write(transfer_operation& op, std::size_t bytes) noexcept
      : operation_job(op, op.way == direction::read ? kind::read : kind::write, op.entries), bytes_(bytes) {}

  static void conclude(session_core& session, transfer_operation& op, std::error_code result) {
    if (result || !op.has_notice) return session.complete(op, op, result);
    op.committed = true;
    if (session.peer_finished()) return session.complete(op, op, end_of_session());
    session.lane(op.lane).out.submit(op);
  }

 private:
  segment at(std::size_t index) override {
    const transfer_entry entry = op_.entry(op_, index);
    const std::span<std::byte> bytes = entry.local.bytes;
    if (bytes.empty()) return {};
    void* const descriptor = entry.local.state->local_descriptor(session().nic(), op_.way == direction::read);
    return segment_of(session(), {bytes.data(), bytes.size(), descriptor}, entry.remote);
  }

  void on_finished(std::error_code result) override {
    const std::unique_ptr<read_or_write> self(this);
    session_stats& stats = session().stats();
    if (!result) (op_.way == direction::read ? stats.bytes_read : stats.bytes_written) += bytes_;
    conclude(session(), op_, result);
  }

  std::size_t bytes_;
};

class native_atomic final : public operation_job<atomic_operation> {
 public:
  explicit native_atomic(atomic_operation& op) noexcept
      : operation_job(op, op.kind == atomic_kind::fetch_add ? kind::fetch_add : kind::compare_swap, 1) {
    words_ = {op.operand, op.expected, 0};
  }

 private:
  segment at(std::size_t /*index*/) override { return segment_of(session(), {}, op_.target); }

  void on_finished(std::error_code result) override {
    const std::unique_ptr<native_atomic> self(this);
    if (!result) op_.value = words_[2];
    session().complete(op_, op_, result);
  }
};

void launch(session_core& session, std::unique_ptr<transfer_job> job) {
  session.rma().submit(*job.release(), transfers::queue::application);
  session.rma().pump();
}

}  // namespace

void submit_transfer(session_core& session, transfer_operation& op) {
  const bool reading = op.way == direction::read;
  std::size_t total = 0;
  for (std::size_t index = 0; index < op.entries; ++index) {
    const transfer_entry entry = op.entry(op, index);
    std::error_code refusal = check_remote(session, entry.remote, entry.local.bytes.size(), reading, !reading);
    if (!entry.local.state) {
      refusal = errc::null_handle;
    } else if (&entry.local.state->books() != &session.books()) {
      refusal = errc::foreign_region;
    }
    if (refusal) return session.complete(op, op, refusal);
    total += entry.local.bytes.size();
  }
  if (total == 0) return read_or_write::conclude(session, op, {});
  launch(session, std::make_unique<read_or_write>(op, total));
}

void atomics::submit(atomic_operation& op) {
  if (const std::error_code refusal = check_remote(session_, op.target, 8, true, true)) {
    return session_.complete(op, op, refusal);
  }
  const protocol::descriptor& whole = *internals::descriptor(op.target);
  if ((whole.misalignment + internals::offset(op.target)) % 8 != 0) return session_.complete(op, op, errc::misaligned);
  if (whole.native_atomics) {
    if (!session_.traits().native_atomics) return session_.complete(op, op, errc::not_supported);
    return launch(session_, std::make_unique<native_atomic>(op));
  }
  op.cancel = [](operation& base, cancellation type) {
    auto& self = static_cast<atomic_operation&>(base);
    auto& session = self.session.as<session_core>();
    if (self.committed) return session.begin_grace(self, type);
    session.complete(self, self, cancelled());
    session.pump_later();
  };
  queued_.push_back(op);
  pump();
}

void atomics::pump() {
  while (!queued_.empty() && asked_count_ < protocol::max_atomics) {
    atomic_operation& op = queued_.front();
    const protocol::atomic_request record{internals::descriptor(op.target)->region, internals::offset(op.target),
                                          op.operand, op.expected, static_cast<std::uint8_t>(op.kind)};
    if (!session_.channel().try_write(record, 0)) return;
    op.committed = true;
    asked_.push_back(op);
    ++asked_count_;
    session_.message_written();
  }
}

void atomics::on_record(const protocol::atomic_result& record) {
  if (asked_.empty()) throw protocol::violation("it answered an atomic that was never asked");
  atomic_operation& op = asked_.front();
  --asked_count_;
  op.value = record.before;
  session_.note_progress();
  session_.complete(op, op, record.applied != 0 ? std::error_code() : errc::access_denied);
}

void atomics::halt(std::error_code reason) {
  while (!queued_.empty()) session_.complete(queued_.front(), queued_.front(), reason);
}

void atomics::abandon(std::error_code reason) {
  queued_.splice(asked_);
  halt(reason);
}

}  // namespace cofab::detail
