#include "cuda/copier.hpp"

#include <algorithm>

#include "cuda/releases.hpp"
#include "loop/background_step.hpp"
#include "support/log.hpp"

namespace cofab::detail::cuda {
namespace {

// Enough to keep a copy engine busy. Whoever must stop a task at once waits for no more than these.
constexpr std::size_t most_running = 4;
// A full portion takes about half of this. After it the thread sleeps, for an eighth of the time waited so far.
constexpr std::chrono::microseconds longest_spin{100};
constexpr std::chrono::microseconds longest_sleep{500};

}  // namespace

void copier::submit(std::shared_ptr<gpu_task> task) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) run_after(thread_, [this] { work(); });
  submitted_.push_back(std::move(task));
  arrived_.notify_one();
}

void copier::work() {
  using clock = std::chrono::steady_clock;
  clock::time_point last_progress;
  const auto has_arrivals = [this] { return !submitted_.empty(); };
  for (;;) {
    std::unique_lock lock(mutex_);
    const bool is_copying =
        std::ranges::any_of(ways_, [](const one_way& way) { return !way.running.empty() || !way.ready.empty(); });
    const clock::duration waited = clock::now() - last_progress;
    if (!is_copying && awaiting_events_.empty()) {
      arrived_.wait(lock, has_arrivals);
    } else if (waited > longest_spin) {
      arrived_.wait_for(lock, std::min<clock::duration>(waited / 8, longest_sleep), has_arrivals);
    }
    auto fresh = std::exchange(submitted_, {});
    lock.unlock();
    const bool any_fresh = !fresh.empty();
    for (auto& task : fresh)
      task->after.empty() ? make_ready(std::move(task)) : awaiting_events_.push_back(std::move(task));
    step() || any_fresh ? void(last_progress = clock::now()) : std::this_thread::yield();
  }
}

bool copier::step() {
  try {
    const scope entered(context_);
    bool progressed = look_at_events();
    std::swap(first_way_, second_way_);
    for (const std::size_t way : {first_way_, second_way_}) progressed = advance(ways_.at(way)) || progressed;
    return progressed;
  } catch (const error& failure) {
    fail_all(failure);
    return true;
  }
}

void copier::make_ready(std::shared_ptr<gpu_task> task) {
  if (task->what != gpu_task::kind::wait)
    return ways_[task->what == gpu_task::kind::load ? 0 : 1].ready.push_back(std::move(task));
  task->withdraw({});
}

bool copier::look_at_events() {
  return awaiting_events_.remove_if([this](const std::shared_ptr<gpu_task>& task) {
    for (gpu_events& left = task->after; !left.empty() && !task->over(); left.pop_back()) {
      const result state = static_cast<const recorded_event&>(*left.back()).query();
      if (state == not_ready) return false;
      if (state != success)
        task->withdraw(report({errc::gpu_failure, "waiting for a stream failed with " + name_of(state)}));
    }
    make_ready(task);
    return true;
  }) != 0;
}

// Pinning may block for long, and whoever waits for a copy that has begun must not wait with it.
bool copier::may_begin() const {
  const auto needs_pinning = [](const one_way& way) {
    staging_pages* const pages = way.ready.empty() ? nullptr : way.ready.front()->pages.get();
    return pages && !pages->is_locked;
  };
  return std::ranges::none_of(ways_, needs_pinning) ||
         std::ranges::all_of(ways_, [](const one_way& way) { return way.running.empty(); });
}

bool copier::advance(one_way& way) {
  bool progressed = false;
  for (; !way.running.empty(); way.running.pop_front(), progressed = true) {
    const running_task& first = way.running.front();
    const result state = first.end->query();
    if (state == not_ready) break;
    first.task->finish(state == success ? first.failure
                                        : report({errc::gpu_failure, "a copy failed with " + name_of(state)}));
  }
  for (; !way.ready.empty() && way.running.size() < most_running && may_begin();
       way.ready.pop_front(), progressed = true)
    begin(way, way.ready.front());
  return progressed;
}

// What may block for long comes first, while the task can still be withdrawn.
void copier::begin(one_way& way, std::shared_ptr<gpu_task> task) {
  try {
    if (task->over()) return;
    if (!way.on) way.on = make_stream();
    if (task->pages) lock_pages(*task->pages);
  } catch (const error& failure) {
    return task->withdraw(report(failure));
  }
  if (!task->begin()) return;
  running_task begun{std::move(task), nullptr, {}};
  try {
    enqueue(*begun.task, way.on.get());
  } catch (const error& failure) {
    begun.failure = report(failure);  // The pieces before it are still under way.
  }
  try {
    begun.end = std::make_unique<recorded_event>(gpu_, way.on.get());
    way.running.push_back(std::move(begun));
  } catch (const error& failure) {
    driver().synchronize_stream(way.on.get());
    begun.task->finish(report(failure));
  }
}

void copier::enqueue(const gpu_task& task, stream on) {
  std::vector<address> to;
  std::vector<address> from;
  std::vector<std::size_t> sizes;
  for (const gpu_task::piece& next : task.pieces) {
    to.push_back(address_of(next.device));
    from.push_back(address_of(next.host));
    sizes.push_back(next.size);
  }
  if (task.what == gpu_task::kind::load) to.swap(from);
  if (task.what == gpu_task::kind::clear)
    return check(driver().fill(to.front(), 0, sizes.front(), on), "clearing a block");
  if (to.size() > 1 && driver().copy_batch) {
    copy_attributes for_all;
    std::size_t first = 0;
    std::size_t failed = 0;
    return check(driver().copy_batch(to.data(), from.data(), sizes.data(), to.size(), &for_all, &first, 1, &failed, on),
                 "starting a batch of copies");
  }
  for (std::size_t index = 0; index < to.size(); ++index)
    check(driver().copy(to[index], from[index], sizes[index], on), "starting a copy");
}

void copier::lock_pages(staging_pages& pages) {
  const std::scoped_lock lock(pages.mutex);
  if (pages.is_locked) return;
  const std::span<std::byte> bytes = pages.memory->bytes();
  check(driver().lock_pages(bytes.data(), bytes.size(), host_register_portable), "pinning a staging block");
  pages.lock = {bytes.data(), [in = context_, kept = pages.memory](void* start) mutable {
                  release_later(in, [start, last = std::move(kept)] { driver().unlock_pages(start); });
                }};
  pages.is_locked = true;
}

// A context that cannot be entered runs nothing any more.
void copier::fail_all(const error& cause) {
  const std::error_code code = report(cause);
  for (const auto& task : std::exchange(awaiting_events_, {})) task->withdraw(code);
  for (one_way& way : ways_) {
    for (const auto& task : std::exchange(way.ready, {})) task->withdraw(code);
    for (const running_task& next : std::exchange(way.running, {})) next.task->finish(code);
  }
}

// After a kernel's fault every call fails in the same way, which is said once.
std::error_code copier::report(const error& failure) {
  if (std::exchange(last_failure_, failure.what()) != failure.what())
    log(log_level::warning, "on GPU {}, {}", gpu_.number, failure.what());
  return failure.code();
}

}  // namespace cofab::detail::cuda
