// Where each of a session's operations enters it.
#include "session/session_core.hpp"

namespace cofab::detail {

void send_operation::start() noexcept {
  auto& core = session.as<session_core>();
  if (!core.admit(*this, *this)) return;
  if (bytes.size() > core.max_message_size()) return core.complete(*this, *this, errc::message_too_large);
  core.lane(lane).out.submit(*this);
}

// A session that has ended may still have messages to read, so these two are never turned away.
void receive_operation::start() noexcept {
  auto& core = session.as<session_core>();
  ++core.stats().operations_in_flight;
  core.lane(lane).in.submit(*this);
}

void wait_readable_operation::start() noexcept {
  auto& core = session.as<session_core>();
  ++core.stats().operations_in_flight;
  core.lane(lane).in.submit(*this);
}

void close_operation::start() noexcept { session.as<session_core>().submit(*this); }

void transfer_operation::start() noexcept {
  auto& core = session.as<session_core>();
  if (!core.admit(*this, *this)) return;
  if (bytes.size() > core.max_message_size()) return core.complete(*this, *this, errc::message_too_large);
  submit_transfer(core, *this);
}

void atomic_operation::start() noexcept {
  auto& core = session.as<session_core>();
  if (core.admit(*this, *this)) core.atomic_requests().submit(*this);
}

}  // namespace cofab::detail
