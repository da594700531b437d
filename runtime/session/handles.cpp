// The public handles' members that are not templates.
#include <cofab/runtime.hpp>

#include "loop/service.hpp"
#include "memory/mapping.hpp"
#include "session/listener_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {
namespace {

using detail::internals;
using detail::session_core;

static_assert(session::lane_count == detail::protocol::lane_count);

session_core& core_of(const detail::handle& from) { return static_cast<session_core&>(from.checked("session")); }

detail::transfer_entry entry_of(const transfer& pair) noexcept { return {internals::view(pair.local), pair.remote}; }

std::shared_ptr<detail::runtime_core> open_runtime(asio::io_context& io, const options& given) {
  const detail::settings config = detail::resolve_settings(given);
  auto on = detail::loop_for(io);
  return std::make_shared<detail::runtime_core>(std::move(on), detail::shared_resources(config, 1), 0);
}

}  // namespace

// region

void region::require_state() const {
  if (!view_.state) detail::throw_null_handle("region");
}

region region::slice(std::size_t offset, std::size_t size) const {
  require_state();
  detail::check_slice(offset, size, view_.bytes.size());
  region part = *this;
  part.view_.bytes = view_.bytes.subspan(offset, size);
  return part;
}

remote_region region::remote() const {
  require_state();
  if (!view_.state->descriptor()) {
    detail::raise(errc::access_denied,
                  "this region has access::local, so it has no descriptor: allocate or register it with "
                  "access::remote_read, remote_write or remote_read_write");
  }
  const auto offset = static_cast<std::size_t>(view_.bytes.data() - view_.state->memory().data());
  return internals::remote(view_.state->descriptor(), offset, size());
}

// session

detail::single_transfer::single_transfer(handle target, direction which, region local, remote_region remote) noexcept
    : transfer_operation(std::move(target), 0, which), only(std::move(local), std::move(remote)) {
  entries = 1;
  entry = [](const transfer_operation& op, std::size_t /*index*/) {
    return entry_of(static_cast<const single_transfer&>(op).only);
  };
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
}

session detail::make_session(handle core) noexcept {
  session made;
  internals::core(made) = std::move(core);
  return made;
}

bool session::try_send(detail::byte_source bytes) const {
  session_core& core = core_of(core_);
  return core.is_open() && bytes.bytes.size() <= core.max_message_size() &&
         core.lane(static_cast<std::uint8_t>(lane_)).out.try_send(bytes.bytes);
}

std::optional<message> session::try_receive() const {
  detail::message_ptr block = core_of(core_).lane(static_cast<std::uint8_t>(lane_)).in.try_receive();
  return block ? std::optional(detail::hand_over(std::move(block))) : std::nullopt;
}

void session::abort() const noexcept {
  // Aborting can release a region's owner, and that could drop this very handle.
  if (const detail::handle held = core_) held.as<session_core>().abort();
}

session session::lane(unsigned index) const {
  (void)core_of(core_);
  if (index >= lane_count)
    detail::raise(errc::out_of_range, "there is no lane {}: a session has 0 to {}", index, lane_count - 1);
  session other = *this;
  other.lane_ = index;
  return other;
}

bool session::is_open() const noexcept { return core_ && core_.as<session_core>().is_open(); }
std::string session::close_reason() const { return core_of(core_).close_reason(); }
std::string session::provider() const { return core_of(core_).traits().provider; }
std::string session::peer_address() const { return core_of(core_).peer_address().text(); }
session_stats session::stats() const { return core_of(core_).snapshot(); }

// listener

std::string listener::address() const {
  return static_cast<detail::listener_core&>(core_.checked("listener")).address().text();
}

void listener::close() const noexcept {
  if (const detail::handle held = core_) held.as<detail::listener_core>().close();
}

// runtime

runtime::runtime(asio::io_context& io, const options& settings) : core_(open_runtime(io, settings)) {}

detail::loop& runtime::owner() const noexcept { return core_->owner(); }

listener runtime::listen(const std::string& address) const {
  listener made;
  internals::core(made) = detail::listener_core::open({&core_, 1}, address).front();
  return made;
}

region runtime::allocate(std::size_t size, access rights) const {
  (void)core_->books().reserve(size);  // Refuses what is over the limit before the kernel is asked.
  auto memory = std::make_shared<detail::mapping>(size);
  const std::span<std::byte> bytes = memory->bytes();
  return register_memory(bytes, rights, std::move(memory));
}

region runtime::register_memory(std::span<std::byte> memory, access rights, std::shared_ptr<void> owner) const {
  if (!memory.data() && !memory.empty()) {
    detail::raise(errc::invalid_argument, "{} bytes at a null pointer cannot be registered", memory.size());
  }
  region made;
  internals::view(made) = {core_->register_region(memory, rights, std::move(owner)), memory};
  return made;
}

options runtime::settings() const { return detail::as_options(core_->config()); }

runtime_stats runtime::stats() const {
  runtime_stats now = core_->stats();
  now.event_loop = COFAB_IO_URING ? "io_uring" : "epoll";
  return now;
}

detail::sleep_operation::sleep_operation(std::shared_ptr<runtime_core> on, duration length) noexcept
    : timer(on->owner()), runtime(std::move(on)), delay(length) {}

void detail::sleep_operation::start() noexcept {
  cancel = [](operation& base, cancellation /*type*/) {
    auto& self = static_cast<sleep_operation&>(base);
    self.stop();
    self.owner().complete(self, cancelled());
  };
  expire_after(delay);
}

void detail::sleep_operation::on_expiry() { owner().complete(*this, {}); }

}  // namespace cofab
