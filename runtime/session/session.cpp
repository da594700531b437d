#include <cofab/session.hpp>

#include <cofab/listener.hpp>

#include "session/rpc_support.hpp"
#include "session/runtime_core.hpp"
#include "session/session_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {
namespace {

using detail::internals;
using detail::session_core;

static_assert(session::lane_count == detail::protocol::call_lane);

session_core& core_of(const detail::handle& from) { return static_cast<session_core&>(from.checked("session")); }

[[noreturn, gnu::noinline]] void refuse_lane() {
  throw error(errc::lane_in_use, make_error_code(errc::lane_in_use).message());
}

[[gnu::noinline]] detail::message_ptr fetch_message(session_core& core, detail::inbox& from) noexcept {
  detail::message_ptr block;
  core.guarded([&] { block = from.try_receive(); });
  return block;
}

detail::transfer_entry entry_of(const transfer& pair) noexcept { return {internals::view(pair.local), pair.remote}; }

}  // namespace

detail::transfer_entry detail::single_transfer::only_entry(const transfer_operation& op,
                                                           std::size_t /*index*/) noexcept {
  return entry_of(static_cast<const single_transfer&>(op).only);
}

detail::batch_transfer::batch_transfer(handle target, unsigned on_lane, direction which, std::vector<transfer> batch,
                                       std::optional<std::span<const std::byte>> notice) noexcept
    : transfer_operation(std::move(target), on_lane, which), all(std::move(batch)) {
  entries = all.size();
  entry = [](const transfer_operation& op, std::size_t index) {
    return entry_of(static_cast<const batch_transfer&>(op).all[index]);
  };
  has_notice = notice.has_value();
  if (notice) bytes = *notice;
  size = bytes.size();
}

detail::region_send::region_send(handle target, unsigned on_lane, region from) noexcept
    : send_operation(std::move(target), on_lane, from.bytes()), kept(std::move(from)) {
  registered = &internals::view(kept);
}

detail::region_receive::region_receive(handle target, unsigned on_lane, region memory) noexcept
    : receive_into_operation(std::move(target), on_lane, std::move(internals::view(memory))) {}

session detail::make_session(handle core) noexcept {
  session made;
  internals::core(made) = std::move(core);
  return made;
}

bool detail::try_send(const handle& session, unsigned on_lane, std::span<const std::byte> bytes) noexcept {
  auto& core = session.as<session_core>();
  bool sent = false;
  if (core.life().is(protocol::lifecycle::state::open))
    core.guarded([&] { sent = core.lane(static_cast<std::uint8_t>(on_lane)).out.try_send(bytes); });
  return sent;
}

bool session::try_send(detail::byte_source bytes) const {
  (void)core_of(core_);
  return !detail::is_on_gpu(bytes.bytes) && detail::try_send(core_, lane_, bytes.bytes);
}

std::optional<message> session::try_receive() const {
  if (core_of(core_).is_read_by_rpc(lane_)) refuse_lane();
  detail::message_ptr block = detail::take_message(core_, lane_);
  return block ? std::optional(detail::hand_over(std::move(block))) : std::nullopt;
}

detail::message_ptr detail::take_message(const handle& session, unsigned on_lane) noexcept {
  auto& core = session.as<session_core>();
  if (!core.has_unread(on_lane)) return nullptr;
  inbox& from = core.lane(static_cast<std::uint8_t>(on_lane)).in;
  return on_lane != protocol::call_lane && from.has_whole() ? from.take_whole() : fetch_message(core, from);
}

void session::abort() const {
  if (!core_) return;
  session_core& core = core_of(core_);
  // Aborting can release a region's owner, and that could drop this very handle.
  const detail::handle held = core_;
  core.abort();
}

session session::lane(unsigned index) const {
  (void)core_of(core_);
  if (index >= lane_count)
    detail::raise(errc::out_of_range, "there is no lane {}: a session has 0 to {}", index, lane_count - 1);
  session other = *this;
  other.lane_ = index;
  return other;
}

bool session::is_open() const noexcept {
  return core_ && core_.as<session_core>().life().is(detail::protocol::lifecycle::state::open);
}
std::string session::close_reason() const { return core_of(core_).close_reason(); }
std::string session::provider() const { return core_of(core_).context().terms().traits->provider; }
std::string session::peer_address() const { return core_of(core_).peer_address().text(); }
std::vector<rail_status> session::rails() const { return core_of(core_).rails().status(); }
session_stats session::stats() const { return core_of(core_).snapshot(); }

}  // namespace cofab
