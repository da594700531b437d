// Where each of a session's operations enters it, and where its cancellation goes.
#include "memory/region_state.hpp"
#include "session/rpc_support.hpp"
#include "session/session_core.hpp"

namespace cofab::detail {
namespace {

/// Completes the operation if the session takes no new work.
template <class Operation>
bool refused(session_core& session, Operation& op) noexcept {
  if (session.life().is(protocol::lifecycle::state::open)) return false;
  session.context().complete(op, session.life().refusal());
  return true;
}

bool refused_message(session_core& session, send_operation& op) noexcept {
  if (refused(session, op)) return true;
  const bool faults = !op.registered && std::ranges::any_of(op.parts(), is_on_gpu);
  if (op.size <= session.context().max_message_size() && !faults) return false;
  session.context().complete(op, faults ? errc::bytes_on_gpu : errc::message_too_large);
  return true;
}

// Apart, so that a receive which must wait does not pay for the registers that this needs.
[[gnu::noinline]] bool take_at_once(session_core& session, unsigned lane, message& into) noexcept {
  if (session.is_read_by_rpc(lane) || !session.context().may_go_on()) return false;
  internals::block(into) = session.lane(static_cast<std::uint8_t>(lane)).in.take_whole().release();
  return true;
}

bool withdraw_send(session_core& session, send_operation& op, cancellation type) {
  return session.lane(op.lane).out.cancel(op, type);
}

bool withdraw_receive(session_core& session, receive_operation& op, cancellation type) {
  return session.lane(op.lane).in.cancel(op, type);
}

bool withdraw_wait(session_core& session, wait_readable_operation& op, cancellation /*type*/) {
  session.context().complete(op, cancelled());
  return true;
}

bool withdraw_close(session_core& session, close_operation& op, cancellation type) {
  if (op.closes && type != cancellation::abandon) return false;
  session.context().complete(op, cancelled());
  return true;
}

bool withdraw_transfer(session_core& session, transfer_operation& op, cancellation type) {
  if (op.committed) return withdraw_send(session, op, type);
  return session.access().cancel(op, type);
}

bool withdraw_atomic(session_core& session, atomic_operation& op, cancellation type) {
  return session.access().cancel(op, type);
}

}  // namespace

bool send_now(const handle& session, unsigned lane, std::span<const std::byte> bytes) noexcept {
  auto& core = session.as<session_core>();
  bool sent = false;
  if (core.life().is(protocol::lifecycle::state::open) && core.context().may_go_on() && !is_on_gpu(bytes))
    core.guarded([&] { sent = core.lane(static_cast<std::uint8_t>(lane)).out.send_now(bytes); });
  return sent;
}

bool receive_now(const handle& session, unsigned lane, message& into) noexcept {
  auto& core = session.as<session_core>();
  return core.has_message(lane) && take_at_once(core, lane, into);
}

bool recall_loan(const handle& session, std::uint64_t loan) noexcept { return session.as<session_core>().recall(loan); }
void forget_loan(const handle& session, std::uint64_t loan) noexcept { session.as<session_core>().forget(loan); }

counted*& rpc_router_of(const handle& session) noexcept {
  session.as<session_core>().context().carry_calls();
  return session.as<session_core>().rpc_router;
}

void gate_large_calls(const handle& session, const message_gate* gate) noexcept {
  auto& core = session.as<session_core>();
  core.guarded([&] {
    inbox& calls = core.lane(protocol::call_lane).in;
    calls.use_gate(gate);
    calls.deliver();
  });
}

bool is_fetching_call(const handle& session) noexcept {
  auto& core = session.as<session_core>();
  return core.has_unread(protocol::call_lane) && core.lane(protocol::call_lane).in.is_fetching();
}

void wake_session(const handle& session) noexcept { session.as<session_core>().context().wake(); }

void claim_message(operation& op) noexcept {
  auto& receive = static_cast<receive_operation&>(op);
  auto& core = receive.session.as<session_core>();
  inbox& from = core.lane(receive.lane).in;
  from.claim(receive);
  if (from.may_deliver()) core.guarded([&from] { from.deliver(); });
}
std::uint64_t unconfirmed_messages(const handle& session) noexcept {
  return session.as<session_core>().unconfirmed_messages(false);
}
std::size_t message_limit(const handle& session) noexcept {
  return session.as<session_core>().context().max_message_size();
}
std::size_t receive_room(const handle& session) noexcept { return session.as<session_core>().runtime().receive_room(); }
bool has_whole_message(const handle& session, unsigned lane) noexcept {
  return session.as<session_core>().has_message(lane);
}
const message_block* unread_messages(const handle& session, unsigned lane) noexcept {
  auto& core = session.as<session_core>();
  return core.has_message(lane) && !core.is_read_by_rpc(lane) ? core.lane(static_cast<std::uint8_t>(lane)).in.unread()
                                                              : nullptr;
}
std::size_t next_message_size(const handle& session, unsigned lane) noexcept {
  return session.as<session_core>().next_message_size(lane);
}

void send_operation::start() noexcept {
  auto& core = session.as<session_core>();
  core.start<withdraw_send>(*this, [&] {
    if (registered) {
      if (!registered->state) return core.context().complete(*this, errc::null_handle);
      if (registered->state->on_gpu())
        return refused_message(core, *this) ? void() : core.lane(lane).out.submit_from_gpu(*this);
      // Another runtime's registration is of no use here, but its bytes are.
      if (&registered->state->memory_registry() != core.context().memory.get()) registered = nullptr;
    }
    if (!refused_message(core, *this)) core.lane(lane).out.submit(*this);
  });
}

// A session that has ended may still have messages to read, so these two are never turned away.
void receive_operation::start() noexcept {
  auto& core = session.as<session_core>();
  core.start<withdraw_receive>(*this, [&] {
    if (core.is_read_by_rpc(lane)) return core.context().complete(*this, errc::lane_in_use);
    if (has_region) {
      const region_state* const into = static_cast<receive_into_operation&>(*this).into.state.get();
      if (!into || !into->writable())
        return core.context().complete(*this, into ? errc::access_denied : errc::null_handle);
      if (into->on_gpu()) return core.lane(lane).in.submit_into_gpu(static_cast<receive_into_operation&>(*this));
    }
    core.lane(lane).in.submit(*this);
  });
}

void wait_readable_operation::start() noexcept {
  auto& core = session.as<session_core>();
  core.start<withdraw_wait>(*this, [&] { core.lane(lane).in.submit(*this); });
}

void close_operation::start() noexcept {
  auto& core = session.as<session_core>();
  core.start<withdraw_close>(*this, [&] {
    if (closes) core.close();
    core.await_end(*this);
  });
}

void transfer_operation::start() noexcept {
  auto& core = session.as<session_core>();
  core.start<withdraw_transfer>(*this, [&] {
    const bool orders_messages = way == direction::write && loan == 0 && !core.context().is_for_calls(lane);
    if (orders_messages) core.lane(lane).out.note_write(*this);
    if (!refused_message(core, *this)) core.access().submit(*this);
  });
}

void atomic_operation::start() noexcept {
  auto& core = session.as<session_core>();
  core.start<withdraw_atomic>(*this, [&] {
    if (!refused(core, *this)) core.access().submit(*this);
  });
}

}  // namespace cofab::detail
