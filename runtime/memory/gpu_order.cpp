#include "memory/gpu_order.hpp"

#include <algorithm>

#include "memory/region_state.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

template <class T>
bool add_once(std::vector<T>& to, const T& item) {
  if (std::ranges::find(to, item) != to.end()) return false;
  to.push_back(item);
  return true;
}

region_view reordered(const region_view& memory, auto change) {
  if (!memory.state->on_gpu()) {
    raise(errc::invalid_argument,
          "this region is in host memory, so it cannot wait for a stream: synchronise the stream before using it");
  }
  const auto order = std::make_shared<gpu_order>(memory.order ? *memory.order : gpu_order{memory.state, {}, {}});
  change(*order);
  region_view made({order, memory.state.get()}, memory.bytes);
  made.block = memory.block;
  made.order = order.get();
  return made;
}

void copy_now(const region_view& memory, gpu_task::kind what, std::span<std::byte> host) {
  if (host.empty()) return;
  awaited_work work;
  work.add(memory);
  const auto task = std::make_shared<gpu_task>(*memory.state->on_gpu(), what);
  task->after = work.task()->after;
  task->add({memory.bytes.data(), host.data(), host.size()});
  task->on.submit(task);
  task->on.await(*task);
  if (task->result()) throw error(task->result(), task->result().message());
}

}  // namespace

region_view after_stream(const region_view& memory, void* stream) {
  return reordered(memory, [stream](gpu_order& order) { add_once(order.streams, stream); });
}

region_view after_events(const region_view& memory, const gpu_events& events) {
  return reordered(memory, [&events](gpu_order& order) {
    std::ranges::copy(events, std::back_inserter(order.events));
    for (void* const stream : std::exchange(order.streams, {}))
      order.events.push_back(order.state->on_gpu()->record(stream));
  });
}

void copy_out(const region_view& from, std::span<std::byte> to) {
  if (from.state->on_gpu()) return copy_now(from, gpu_task::kind::load, to);
  std::ranges::copy(from.bytes.first(to.size()), to.begin());
}

void copy_in(std::span<const std::byte> from, const region_view& to) {
  if (to.state->on_gpu())
    return copy_now(to, gpu_task::kind::store, {const_cast<std::byte*>(from.data()), from.size()});
  std::ranges::copy(from, to.bytes.begin());
}

void awaited_work::add(gpu& on, void* stream) {
  if (add_once(streams_, {&on, stream})) events_.push_back(on.record(stream));
}

void awaited_work::add(const region_view& memory) {
  gpu* const on = memory.state->on_gpu();
  if (!on) return;
  if (!memory.order) return add(*on, nullptr);
  for (void* const stream : memory.order->streams) add(*on, stream);
  for (const auto& event : memory.order->events) add_once(events_, event);
}

std::shared_ptr<gpu_task> awaited_work::task() const {
  if (events_.empty()) return nullptr;
  auto made = std::make_shared<gpu_task>(events_.front()->on, gpu_task::kind::wait);
  made->after = events_;
  return made;
}

// The timer keeps `io_context::run` from returning meanwhile.
gpu_wait::gpu_wait(loop& on, std::shared_ptr<gpu_task> task, std::function<void(std::error_code)> then)
    : timer(on),
      task_(std::move(task)),
      then_(std::move(then)),
      wake_(std::make_shared<remote_wake>(on, [this] { expire_after({}); })) {
  expire_after(clamped(std::chrono::hours::max()));
  task_->when_over([wake = wake_] { wake->request(); });
  task_->on.submit(task_);
}

gpu_wait::~gpu_wait() {
  wake_->close();
  task_->withdraw(cancelled());
}

}  // namespace cofab::detail
