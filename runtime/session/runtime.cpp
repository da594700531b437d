// The public runtime, and the listeners that it makes.
#include <cofab/runtime.hpp>

#include "cuda/gpus.hpp"
#include "loop/service.hpp"
#include "memory/gpu_order.hpp"
#include "memory/mapping.hpp"
#include "memory/protection.hpp"
#include "session/listener_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {
namespace {

using detail::internals;

std::shared_ptr<detail::runtime_core> open_runtime(asio::io_context& io, const options& given) {
  const detail::settings config = detail::resolve_settings(given);
  auto on = detail::loop_for(io, nullptr, config.event_loop);
  return std::make_shared<detail::runtime_core>(std::move(on), detail::shared_resources(config, 1), 0);
}

region make_region(detail::runtime_core& core, std::span<std::byte> memory, access rights, bool writable,
                   std::shared_ptr<void> owner, const detail::placement& where = {}) {
  region made;
  internals::view(made) = {core.register_region(memory, rights, writable, std::move(owner), where), memory};
  return made;
}

}  // namespace

std::string listener::address() const {
  return static_cast<detail::listener_core&>(core_.on_any_thread("listener")).address().text();
}

void listener::close() const {
  if (!core_) return;
  const detail::handle held(&core_.checked("listener"));
  held.as<detail::listener_core>().close();
}

runtime::runtime(asio::io_context& io, const options& settings) : core_(open_runtime(io, settings)) {}

detail::loop& runtime::owner() const noexcept { return core_->owner(); }

listener runtime::listen(const std::string& address, const listen_options& how) const {
  detail::require_thread(owner());
  listener made;
  internals::core(made) = detail::listener_core::open({&core_, 1}, address, how).front();
  return made;
}

region runtime::allocate(std::size_t size, access rights) const {
  (void)core_->memory()->reserve(size);  // Refuses what is over the limit before the kernel is asked.
  auto memory = std::make_shared<detail::mapping>(size);
  const std::span<std::byte> bytes = memory->bytes();
  return make_region(*core_, bytes, rights, true, std::move(memory));
}

region runtime::allocate_on(int gpu, std::size_t size, access rights) const {
  core_->owner().require_own();
  (void)core_->memory()->reserve(size);
  detail::gpu& on = detail::cuda::open_gpu(gpu);
  std::shared_ptr<std::byte> memory = on.allocate(size);
  const std::span bytes(memory.get(), size);
  return make_region(*core_, bytes, rights, true, std::move(memory), {.on = &on, .cpu_may_touch = false});
}

region runtime::register_memory(std::span<std::byte> memory, access rights, std::shared_ptr<void> owner) const {
  if (!memory.data() && !memory.empty()) {
    detail::raise(errc::invalid_argument, "{} bytes at a null pointer cannot be registered", memory.size());
  }
  (void)core_->memory()->reserve(memory.size());
  if (const detail::placement where = detail::cuda::locate(memory); where.on)
    return make_region(*core_, memory, rights, true, std::move(owner), where);
  // Where the loop does the copying, nothing else would look, and the first access would be a crash.
  const detail::protection allowed = detail::protection_of(memory);
  if (allowed == detail::protection::none)
    detail::raise(errc::registration_failed, "some of the {} bytes to register are not mapped, or cannot be read",
                  memory.size());
  const bool writable = allowed == detail::protection::read_write;
  if (!writable && (rights == access::remote_write || rights == access::remote_read_write)) {
    detail::raise(errc::access_denied,
                  "this memory is read-only, so peers cannot write it: register it with access::remote_read, or map it "
                  "with PROT_WRITE");
  }
  return make_region(*core_, memory, rights, writable, std::move(owner));
}

options runtime::settings() const {
  options now = detail::as_options(core_->config());
  now.event_loop = core_->event_loop();
  return now;
}

runtime_stats runtime::stats() const {
  detail::require_thread(owner());
  runtime_stats now = core_->stats();
  now.event_loop = detail::name_of(core_->event_loop());
  return now;
}

void detail::ready_operation::start() noexcept {
  loop& on = runtime->owner();
  cancel = [](operation& base, cancellation /*type*/) {
    auto& self = static_cast<ready_operation&>(base);
    self.wait.reset();
    self.runtime->owner().complete(self, cancelled());
  };
  if (!memory) return void(on.complete(*this, errc::null_handle));
  try {
    awaited_work work;
    work.add(internals::view(memory));
    std::shared_ptr<gpu_task> task = work.task();
    if (!task) return void(on.complete(*this, {}));
    wait = std::make_shared<gpu_wait>(on, std::move(task), [this](std::error_code outcome) {
      wait.reset();
      runtime->owner().complete(*this, outcome);
    });
  } catch (const error& failure) {
    on.complete(*this, failure.code());
  } catch (const std::bad_alloc&) {
    on.complete(*this, errc::out_of_resources);
  }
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
