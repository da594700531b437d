// The public runtime, and the listeners that it makes.
#include <cofab/runtime.hpp>

#include "loop/service.hpp"
#include "memory/mapping.hpp"
#include "session/listener_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {
namespace {

using detail::internals;

std::shared_ptr<detail::runtime_core> open_runtime(asio::io_context& io, const options& given) {
  const detail::settings config = detail::resolve_settings(given);
  auto on = detail::loop_for(io);
  return std::make_shared<detail::runtime_core>(std::move(on), detail::shared_resources(config, 1), 0);
}

}  // namespace

std::string listener::address() const {
  return static_cast<detail::listener_core&>(core_.checked("listener")).address().text();
}

void listener::close() const noexcept {
  if (const detail::handle held = core_) held.as<detail::listener_core>().close();
}

runtime::runtime(asio::io_context& io, const options& settings) : core_(open_runtime(io, settings)) {}

detail::loop& runtime::owner() const noexcept { return core_->owner(); }

listener runtime::listen(const std::string& address) const {
  listener made;
  internals::core(made) = detail::listener_core::open({&core_, 1}, address).front();
  return made;
}

region runtime::allocate(std::size_t size, access rights) const {
  (void)core_->memory()->reserve(size);  // Refuses what is over the limit before the kernel is asked.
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
  try {
    expire_after(delay);
  } catch (const std::bad_alloc&) {
    owner().complete(*this, errc::out_of_resources);
  }
}

void detail::sleep_operation::on_expiry() { owner().complete(*this, {}); }

}  // namespace cofab
