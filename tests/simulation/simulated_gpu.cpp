#include "simulation/simulated_gpu.hpp"

#include "session/runtime_core.hpp"
#include "support/internals.hpp"

namespace simulation {
namespace {

using cofab::detail::gpu_task;

constexpr std::uintptr_t gpu_bit = std::uintptr_t{1} << 60U;

struct timed_event final : cofab::detail::gpu_event {
  timed_event(cofab::detail::gpu& of, time_point when) noexcept : gpu_event(of), passes(when) {}
  time_point passes;
};

void carry_out(gpu_task& task) {
  if (task.over()) return;
  for (const gpu_task::piece& next : task.pieces) {
    const std::span<std::byte> device(behind(next.device), next.size);
    current().touch(device, false);
    task.what == gpu_task::kind::load ? std::memcpy(next.host, device.data(), next.size)
                                      : std::memcpy(device.data(), next.host, next.size);
  }
  task.finish({});
  current().has_posted = true;
}

class simulated_gpu final : public cofab::detail::gpu {  // NOLINT(*-virtual-class-destructor): it is a static
 public:
  simulated_gpu() : gpu(0, "/bus/switch/gpu") {}

  std::shared_ptr<std::byte> allocate(std::size_t /*size*/) override { fail("the simulation's GPU has no allocator"); }

  std::shared_ptr<cofab::detail::gpu_event> record(void* /*stream*/) override {
    return std::make_shared<timed_event>(*this, std::max(current().now, current().kernels_end));
  }

  // Copies begin and end in turn, as on one stream. Each takes well under `cancel_grace`.
  void submit(std::shared_ptr<gpu_task> task) override {
    world& w = current();
    if (task->what == gpu_task::kind::wait) {
      time_point passes = w.now;
      for (const auto& event : task->after) passes = std::max(passes, static_cast<timed_event&>(*event).passes);
      return w.at(passes, [task] {
        task->withdraw({});
        current().has_posted = true;
      });
    }
    const time_point begins = std::max(w.copies_end, w.now + w.up_to(duration(w.one_in(20) ? 5ms : 50us)));
    w.copies_end = begins + w.up_to(duration(w.one_in(10) ? cancel_grace / 2 : duration(20us)));
    w.at(begins, [task] { task->begin(); });
    w.at(w.copies_end, [task] { carry_out(*task); });
  }

  void await(gpu_task& task) noexcept override { carry_out(task); }

  cofab::detail::gpu_export export_memory(std::span<std::byte> /*memory*/) override {
    if (current().one_in(5)) throw cofab::error(cofab::errc::not_supported, "it would not be exported");
    return {};
  }
};

}  // namespace

bool is_gpu_address(const std::byte* address) { return (reinterpret_cast<std::uintptr_t>(address) & gpu_bit) != 0; }
std::byte* behind(const std::byte* address) {
  return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(address) & ~gpu_bit);
}

cofab::region register_in(const cofab::runtime& with, bool on_gpu, std::span<std::byte> memory, cofab::access rights,
                          std::shared_ptr<void> owner) {
  using cofab::detail::internals;
  if (!on_gpu) return with.register_memory(memory, rights, std::move(owner));
  static simulated_gpu only;
  const std::span bytes(reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(memory.data()) | gpu_bit),
                        memory.size());
  cofab::region made;
  internals::view(made) = {
      internals::core(with)->register_region(bytes, rights, true, std::move(owner), {&only, false}), bytes};
  return made;
}

void launch(std::function<void()> kernel) {
  world& w = current();
  w.kernels_end = std::max(w.kernels_end, w.now) + w.up_to(duration(w.one_in(10) ? 10ms : 200us));
  w.at(w.kernels_end, std::move(kernel));
}

std::string pci_path_of_nic(std::size_t nic) {
  return nic == 0 && current().paths > 1 ? "/bus/nic" : "/bus/switch/nic";
}

}  // namespace simulation
