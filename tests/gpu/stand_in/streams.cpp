// Streams, each of which runs late and on a thread of its own; and events, copies and graph capture.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <thread>

#include "state.hpp"

namespace stand_in {
namespace {

using namespace std::chrono_literals;
/// Set once a step is done.
using point = std::shared_ptr<bool>;

struct step {
  std::vector<point> after;
  std::function<void()> run;
  point done = std::make_shared<bool>(false);
};

struct gpu_stream {
  gpu_context* in;
  bool is_blocking;  // It is ordered with its context's default stream.
  bool is_default;
  std::deque<step> steps{};
  point last = std::make_shared<bool>(true);
  bool is_running = false;
  bool is_capturing = false;
  bool capture_is_broken = false;
};

struct gpu_event {
  gpu_context* in;
  point at = std::make_shared<bool>(true);
};

struct scheduler {
  static scheduler& all() {
    static auto& only = *new scheduler;
    return only;
  }

  std::shared_ptr<gpu_stream> find(stream handle) {
    if (reinterpret_cast<std::uintptr_t>(handle) > 2) {
      if (!streams.contains(handle)) undefined("a stream was used after it was destroyed");
      return streams[handle];
    }
    std::shared_ptr<gpu_stream>& known = streams[current_context()];
    if (!known) known = std::make_shared<gpu_stream>(gpu_stream{current_context(), true, true});
    return known;
  }

  [[nodiscard]] bool is_behind_a_capture(const gpu_stream& of) const {
    return of.is_default && std::ranges::any_of(streams, [&of](const auto& next) {
             return next.second->is_capturing && next.second->is_blocking && next.second->in == of.in;
           });
  }

  bool break_captures() {
    bool any = false;
    for (const auto& [handle, next] : streams) any = (next->capture_is_broken = next->is_capturing) || any;
    return any;
  }

  void drive(gpu_stream& on) {
    std::minstd_rand chance(std::random_device{}());
    std::unique_lock lock(mutex);
    while (changed.wait_for(lock, 50ms, [&on] { return !on.steps.empty(); })) {
      const step next = std::move(on.steps.front());
      on.steps.pop_front();
      changed.wait(lock, [&next] { return std::ranges::all_of(next.after, [](const point& each) { return *each; }); });
      lock.unlock();
      if (next.run && chance() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(chance() % 200));
      if (next.run && !control().has_faulted) next.run();
      lock.lock();
      *next.done = true;
      changed.notify_all();
    }
    on.is_running = false;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::map<void*, std::shared_ptr<gpu_stream>> streams;  // A default stream is under its context.
  std::set<gpu_event*> events;
};

/// `done` is set to the step's end.
result enqueue(stream handle, std::function<void()> run, point* done = nullptr) {
  if (const result status = check(needs::context)) return status;
  scheduler& all = scheduler::all();
  const std::scoped_lock lock(all.mutex);
  const std::shared_ptr<gpu_stream> on = all.find(handle);
  if (on->in != current_context()) return invalid_handle;
  if (all.is_behind_a_capture(*on)) return all.break_captures(), capture_implicit;
  // A real driver would put it in the graph, which then is not the one that the program meant.
  if (on->is_capturing) return all.break_captures(), capture_invalidated;
  step made{{}, std::move(run)};
  for (const auto& [other_handle, other] : all.streams) {
    if (other->in == on->in && other->is_blocking && on->is_blocking && other->is_default != on->is_default)
      made.after.push_back(other->last);
  }
  on->last = made.done;
  if (done) *done = made.done;
  on->steps.push_back(std::move(made));
  if (!std::exchange(on->is_running, true)) std::thread([&all, on] { all.drive(*on); }).detach();
  all.changed.notify_all();
  return success;
}

result run_and_wait(stream handle, std::function<void()> run) {
  point done;
  if (const result status = enqueue(handle, std::move(run), &done)) return status;
  std::unique_lock lock(scheduler::all().mutex);
  scheduler::all().changed.wait(lock, [&done] { return *done; });
  return check(needs::health);
}

struct piece {
  address to, from;
  std::size_t size;
};

std::byte* still_mapped(address start, std::size_t size) {
  std::byte* const found = bytes_at(start, size);
  if (!found) undefined("memory was freed or unmapped under a copy");
  return found;
}

void move(const piece& next) {
  std::memcpy(still_mapped(next.to, next.size), still_mapped(next.from, next.size), next.size);
}

// In reverse, since a batch promises no order. A copy with pageable memory blocks its caller.
result copy(stream on, std::vector<piece> pieces) {
  bool blocks = false;
  for (const piece& next : pieces) {
    if (!bytes_at(next.to, next.size) || !bytes_at(next.from, next.size)) return invalid_value;
    blocks = blocks || is_pageable(next.to, next.size) || is_pageable(next.from, next.size);
  }
  ++control().copy_calls;
  const auto run = [blocks, pieces = std::move(pieces)] {
    if (!blocks && control().holds_copies) {
      for (++control().held_copies; control().holds_copies;) std::this_thread::sleep_for(100us);
      --control().held_copies;
      if (control().has_faulted) return;  // A fault ends all of a context's work.
    }
    std::for_each(pieces.rbegin(), pieces.rend(), move);
  };
  return blocks ? run_and_wait(on, run) : enqueue(on, run);
}

gpu_event& known(event handle) {
  if (!scheduler::all().events.contains(static_cast<gpu_event*>(handle)))
    undefined("an event was used after it was destroyed");
  return *static_cast<gpu_event*>(handle);
}

}  // namespace

// Every capture is in global mode, as PyTorch's are.
result check_capture() {
  const std::scoped_lock lock(scheduler::all().mutex);
  return !is_relaxed() && scheduler::all().break_captures() ? capture_unsupported : success;
}

void synchronise_all() {
  scheduler& all = scheduler::all();
  std::unique_lock lock(all.mutex);
  std::vector<point> ends;
  ends.reserve(all.streams.size());
  for (const auto& [handle, next] : all.streams) ends.push_back(next->last);
  all.changed.wait(lock, [&ends] { return std::ranges::all_of(ends, [](const point& each) { return *each; }); });
}

extern "C" {

result cuStreamCreateWithPriority(stream* made, unsigned flags, int /*priority*/) {
  if (const result status = check(needs::context)) return status;
  const std::scoped_lock lock(scheduler::all().mutex);
  const auto fresh = std::make_shared<gpu_stream>(gpu_stream{current_context(), flags != stream_non_blocking, false});
  scheduler::all().streams[*made = fresh.get()] = fresh;
  return success;
}

result cuStreamDestroy_v2(stream handle) {
  const std::scoped_lock lock(scheduler::all().mutex);
  return scheduler::all().streams.erase(handle) == 1 ? success : invalid_handle;
}

result cuStreamGetCtx(stream handle, context* of) {
  if (const result status = check(needs::context)) return status;
  const std::scoped_lock lock(scheduler::all().mutex);
  *of = scheduler::all().find(handle)->in;
  return success;
}

result cuStreamSynchronize(stream handle) {
  const result status = check_unsafe(needs::context);
  return status != success ? status : run_and_wait(handle, {});
}

result cuLaunchHostFunc(stream handle, void (*function)(void*), void* argument) {
  return enqueue(handle, [=] { function(argument); });
}

result cuStreamIsCapturing(stream handle, int* state) {
  if (const result status = check(needs::context)) return status;
  const std::scoped_lock lock(scheduler::all().mutex);
  const auto of = scheduler::all().find(handle);
  *state = of->capture_is_broken ? 2 : of->is_capturing ? 1 : 0;
  return scheduler::all().is_behind_a_capture(*of) ? capture_implicit : success;
}

result cuStreamBeginCapture_v2(stream handle, int /*mode*/) {
  const std::scoped_lock lock(scheduler::all().mutex);
  scheduler::all().find(handle)->is_capturing = true;
  return success;
}

result cuStreamEndCapture(stream handle, void** graph) {
  const std::scoped_lock lock(scheduler::all().mutex);
  const auto of = scheduler::all().find(handle);
  *graph = nullptr;
  of->is_capturing = false;
  return std::exchange(of->capture_is_broken, false) ? capture_invalidated : success;
}

result cuEventCreate(event* made, unsigned /*flags*/) {
  if (const result status = check(needs::context)) return status;
  const std::scoped_lock lock(scheduler::all().mutex);
  *made = *scheduler::all().events.insert(new gpu_event{current_context()}).first;
  ++control().events;
  return success;
}

result cuEventDestroy_v2(event handle) {
  const std::scoped_lock lock(scheduler::all().mutex);
  const std::unique_ptr<gpu_event> gone(&known(handle));
  scheduler::all().events.erase(gone.get());
  --control().events;
  return success;
}

result cuEventRecord(event handle, stream on) {
  auto& recorded = *static_cast<gpu_event*>(handle);
  return recorded.in == current_context() ? enqueue(on, {}, &recorded.at) : invalid_handle;
}

result cuEventQuery(event handle) {
  if (const result status = check_unsafe(needs::health)) return status;
  const std::scoped_lock lock(scheduler::all().mutex);
  return *known(handle).at ? success : not_ready;
}

result cuMemcpyAsync(address to, address from, std::size_t size, stream on) { return copy(on, {{to, from, size}}); }

result cuMemcpyBatchAsync(address* to, address* from, std::size_t* sizes, std::size_t count,
                          copy_attributes* attributes, std::size_t* first_with, std::size_t attribute_count,
                          std::size_t* /*failed*/, stream on) {
  const bool is_default = reinterpret_cast<std::uintptr_t>(on) <= 1;
  if (is_default || attribute_count != 1 || *first_with != 0 || attributes->source_access_order == 0)
    return invalid_value;
  std::vector<piece> pieces;
  pieces.reserve(count);
  for (std::size_t index = 0; index < count; ++index) pieces.push_back({to[index], from[index], sizes[index]});
  return copy(on, std::move(pieces));
}

result cuMemsetD8Async(address start, unsigned char value, std::size_t size, stream on) {
  if (!bytes_at(start, size)) return invalid_value;
  return enqueue(on, [=] { std::memset(still_mapped(start, size), value, size); });
}

}  // extern "C"

// Each has the type that cofab calls it by.
#define COFAB_CHECK_TYPE(name, symbol, ...) extern "C" result symbol(__VA_ARGS__);
COFAB_CUDA_FUNCTIONS(COFAB_CHECK_TYPE)
COFAB_CUDA_OPTIONAL_FUNCTIONS(COFAB_CHECK_TYPE)

}  // namespace stand_in
