#include <cofab/runtime_group.hpp>
#include <cofab/within.hpp>

#include <sched.h>
#include <asio/bind_cancellation_slot.hpp>
#include <asio/co_spawn.hpp>
#include <asio/multiple_exceptions.hpp>

#include <deque>
#include <thread>

#include "link/interfaces.hpp"
#include "loop/service.hpp"
#include "session/listener_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {
namespace {

using detail::internals;
using detail::raise;

constexpr std::size_t most_threads = 1024;

cpu_set_t allowed_cpus() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) detail::raise_errno("the CPUs could not be listed");
  return allowed;
}

std::vector<std::size_t> cpus_for(std::size_t threads) {
  const cpu_set_t allowed = allowed_cpus();
  std::vector<std::size_t> cpus;
  for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  if (threads > cpus.size()) {
    raise(errc::invalid_argument,
          "{} threads cannot have a CPU each, since only {} may be used: run fewer, or unpinned", threads, cpus.size());
  }
  return cpus;
}

void pin_this_thread(std::size_t cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  if (::sched_setaffinity(0, sizeof only, &only) != 0) detail::raise_errno(fmt::format("CPU {} cannot be used", cpu));
}

bool is_system_error(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const asio::multiple_exceptions& several) {  // Cancelling `a() || b()` ends in this.
    return is_system_error(several.first_exception());
  } catch (const std::exception& thrown) {
    return detail::code_of(thrown).has_value();
  } catch (...) {
    return false;
  }
}

}  // namespace

namespace {

/// Work that a coroutine has given to another thread reports back to its io_context, however late that is. So one that
/// ends with work outstanding is shut down but never freed.
class lingering_context {
 public:
  lingering_context() = default;
  lingering_context(const lingering_context&) = delete;
  lingering_context& operator=(const lingering_context&) = delete;
  ~lingering_context() {
    if (!has_work_) return;
    const std::shared_ptr<detail::loop> hosted = detail::loop_of(*io_).shared_from_this();
    io_->shutdown();
    hosted->detach();
    static std::atomic<context*> newest = nullptr;
    io_->older = newest.exchange(io_.get());
    std::ignore = io_.release();
  }

  [[nodiscard]] asio::io_context& get() const noexcept { return *io_; }

  void run_last(std::chrono::milliseconds limit) {
    has_work_ = true;
    io_->restart();
    io_->run_for(limit);
    has_work_ = !io_->stopped();
  }

 private:
  struct context : asio::io_context {
    using io_context::io_context;
    using io_context::shutdown;

    context* older = nullptr;  // So that a leak checker sees them all.
  };

  std::unique_ptr<context> io_ = std::make_unique<context>(1);
  bool has_work_ = false;
};

}  // namespace

class runtime_group::core {
 public:
  using body_type = std::function<asio::awaitable<void>(std::size_t)>;

  struct member {
    member(const detail::shared_resources& shared, std::size_t place)
        : index(place),
          handle(internals::make<runtime>(std::make_shared<detail::runtime_core>(
              detail::loop_for(io, nullptr, shared.config.event_loop), shared, place))) {}

    std::size_t index;
    asio::cancellation_signal cancel_body;
    lingering_context context;
    asio::io_context& io = context.get();
    runtime handle;
    bool begun = false;
    bool cancelled = false;
  };

  core(std::size_t threads, const detail::settings& config, affinity placement) {
    if (placement == affinity::one_cpu_each) cpus_ = cpus_for(threads);
    const detail::shared_resources shared(config, threads);
    for (std::size_t index = 0; index < threads; ++index) members.emplace_back(shared, index);
  }

  void require_not_run(std::string_view call) const {
    if (has_run_) raise(errc::closed, "{} was called after run: a group runs once, and is set up before", call);
  }

  void run(const body_type& body) {
    require_not_run("runtime_group::run");
    for (member& next : members) internals::core(next.handle)->owner().require_own();
    has_run_ = true;
    bodies_left_ = threads_left_ = members.size();
    const std::optional<cpu_set_t> before = cpus_.empty() ? std::nullopt : std::optional(allowed_cpus());
    std::vector<std::jthread> others;
    others.reserve(members.size());
    try {
      for (std::size_t index = 1; index < members.size(); ++index)
        others.emplace_back([this, index, &body] { work(members[index], body); });
    } catch (const std::system_error& failure) {
      fail(std::make_exception_ptr(
          error(errc::out_of_resources, fmt::format("no thread could be started: {}", failure.what()))));
      const std::size_t missing = members.size() - 1 - others.size();
      bodies_left_ -= missing;
      threads_left_ -= missing;
    }
    work(members.front(), body);
    others.clear();
    if (before) ::sched_setaffinity(0, sizeof *before, &*before);
    if (failure_) std::rethrow_exception(failure_);
  }

  void stop() {
    if (stopping_.exchange(true)) return;
    for (member& next : members) {
      asio::post(next.io, [&next] {
        next.cancelled = true;
        // Boost 1.81's co_spawn loses its handler if it is cancelled before its coroutine has begun.
        if (next.begun) next.cancel_body.emit(asio::cancellation_type::terminal);
      });
    }
  }

  std::deque<member> members;

 private:
  void work(member& self, const body_type& body) {
    asio::co_spawn(self.io, run_body(self, body),
                   asio::bind_cancellation_slot(self.cancel_body.slot(), [this](const std::exception_ptr& failure) {
                     if (failure && !(stopping_ && is_system_error(failure))) fail(failure);
                     if (--bodies_left_ == 0) close_all();
                   }));
    // A thread with nothing of its own must stay for the others, whose revocations and clients pass through it.
    auto stay = asio::make_work_guard(self.io);
    while (threads_left_ != 0) {
      guarded([&self] { self.io.run(); });
      stop();  // In case it was the program that stopped this io_context.
      self.io.restart();
    }
    stay.reset();
    all_stopped_.wait(false);
    guarded([&self] { self.context.run_last(internals::core(self.handle)->config().cancel_grace); });
  }

  asio::awaitable<void> run_body(member& self, const body_type& body) const {
    self.begun = true;
    if (!cpus_.empty()) pin_this_thread(cpus_[self.index]);
    if (!self.cancelled) co_await body(self.index);
  }

  void close_all() {
    for (member& next : members)
      asio::post(next.io, [this, &next] { internals::core(next.handle)->close_all([this] { on_closed(); }); });
  }

  void on_closed() {
    if (--threads_left_ != 0) return;
    for (member& next : members) next.io.stop();
    all_stopped_ = true;
    all_stopped_.notify_all();
  }

  void guarded(const std::function<void()>& step) {
    try {
      step();
    } catch (...) {
      fail(std::current_exception());
    }
  }

  void fail(const std::exception_ptr& failure) {
    if (!failed_.exchange(true)) failure_ = failure;
    stop();
  }

  std::vector<std::size_t> cpus_;
  std::atomic<bool> has_run_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> all_stopped_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<std::size_t> bodies_left_ = 0;
  std::atomic<std::size_t> threads_left_ = 0;
  std::exception_ptr failure_;
};

runtime_group::runtime_group(std::size_t threads, const options& settings, affinity placement) {
  if (threads == 0 || threads > most_threads) {
    raise(errc::invalid_argument, "a runtime_group cannot have {} threads: give it from 1 to {}", threads,
          most_threads);
  }
  core_ = std::make_unique<core>(threads, detail::resolve_settings(settings), placement);
}

runtime_group::~runtime_group() = default;

std::size_t runtime_group::size() const noexcept { return core_->members.size(); }

const runtime& runtime_group::operator[](std::size_t index) const {
  if (index >= size()) raise(errc::out_of_range, "there is no runtime {}: this group has 0 to {}", index, size() - 1);
  return core_->members[index].handle;
}

std::vector<listener> runtime_group::listen(const std::string& address, const listen_options& how) {
  require_not_run("runtime_group::listen");
  std::vector<std::shared_ptr<detail::runtime_core>> runtimes;
  runtimes.reserve(size());
  for (core::member& next : core_->members) runtimes.push_back(internals::core(next.handle));
  std::vector<listener> made;
  for (detail::handle& next : detail::listener_core::open(runtimes, address, how))
    internals::core(made.emplace_back()) = std::move(next);
  return made;
}

void runtime_group::run(const std::function<asio::awaitable<void>(std::size_t)>& body) { core_->run(body); }

void runtime_group::stop() const { core_->stop(); }

void runtime_group::require_not_run(std::string_view call) const { core_->require_not_run(call); }

runtime_stats runtime_group::sum(std::span<const runtime_stats> each) {
  if (each.empty()) return {};
  runtime_stats total = each.front();
  constexpr std::array<std::uint64_t runtime_stats::*, 5> shared{
      &runtime_stats::pinned_bytes, &runtime_stats::domains, &runtime_stats::registrations,
      &runtime_stats::internal_registrations, &runtime_stats::staging_bytes};
  for (const auto& row : detail::statistics_of(total)) {
    if (std::ranges::find(shared, row.field) != shared.end()) continue;
    for (const runtime_stats& next : each.subspan(1)) total.*row.field += next.*row.field;
  }
  return total;
}

}  // namespace cofab
