// What a call's handler runs in, for each of its three forms.
#include <asio/bind_executor.hpp>
#include <asio/co_spawn.hpp>
#include <asio/post.hpp>
#include <asio/this_coro.hpp>

#include <cofab/task.hpp>

#include "rpc/connection.hpp"
#include "rpc/continuation.hpp"

namespace cofab::rpc::detail {
namespace {

void run_function(served_call& current) {
  try {
    if (procedure* const handler = current.begin_handler(nullptr, {}))
      static_cast<function_procedure*>(handler)->run(current);
  } catch (...) {
    current.fail();
  }
  current.end_handler();
}

bool suits(const served_call& call, bool gated) noexcept {
  return call.shape() == procedure::form::awaitable && call.may_pause() == gated;
}

}  // namespace

/// What a chain needs to exist before it does.
struct chain_supports {
  asio::cancellation_signal signal;
  std::shared_ptr<gate> way;
};

/// It owns itself while its task runs. If it is destroyed then, the io_context is going.
class server_core::task_worker final : chain_supports, public hosted_chain {
 public:
  task_worker(loop& owner, const std::shared_ptr<gate>& behind)
      : chain_supports{{}, behind},
        hosted_chain(behind ? behind->executor(owner) : executor_of(owner), signal.slot()),
        owner_(owner) {
    if (way) detour = &pass_gate;
  }
  ~task_worker() override {
    if (way) way->call = nullptr;
    if (server_) server_->abandon();
    destroy_task();  // Its locals may use the handler's captures and the call's argument.
  }

  void run(server_core& server, handle call) {
    server_ = server.shared_from_this();
    work_.emplace(asio::prefer(io_executor_of(owner_), asio::execution::outstanding_work.tracked));
    call_ = std::move(call);
    auto& current = call_.as<served_call>();
    if (way) way->call = &current;
    try {
      if (procedure* const handler = current.begin_handler(&signal, cancellation.slot()))
        return static_cast<task_procedure*>(handler)->run(current, *this);
    } catch (...) {
      current.fail();
    }
    end();
  }

 private:
  static void pass_gate(task_chain& chain, std::coroutine_handle<> waiting) {
    const std::shared_ptr<gate> through = static_cast<task_worker&>(chain).way;
    auto step = [self = std::unique_ptr<task_chain>(&chain), waiting]() mutable {
      std::ignore = self.release();
      waiting.resume();
    };
    through->pass(step);
  }

  // The reply is counted at once, since the next handler's gate depends on it.
  void finish() noexcept override {
    const tracked home = *work_;  // NOLINT(bugprone-unchecked-optional-access): it is running
    if (!owner_.thread.is_this() && !home.running_in_this_thread())
      return asio::post(executor, [self = std::unique_ptr<task_worker>(this)]() mutable { self.release()->finish(); });
    try {
      try {
        take_result();
      } catch (...) {
        call_.as<served_call>().fail();
      }
      end();
    } catch (...) {
      asio::post(home, [failure = std::current_exception()] { std::rethrow_exception(failure); });
    }
  }

  // A chain stays cancelled, so such a one is not used again.
  void end() {
    const std::shared_ptr<server_core> server = std::move(server_);
    std::unique_ptr<task_worker> self(this);
    const auto work = std::exchange(work_, std::nullopt);
    if (way) way->call = nullptr;
    std::exchange(call_, {}).as<served_call>().end_handler();
    if (cancellation.cancelled() == asio::cancellation_type::none)
      server->idle_chains_[way ? 1 : 0].push_back(std::move(self));
  }

  using tracked = tracked_executor<asio::io_context::executor_type>;

  loop& owner_;
  std::shared_ptr<server_core> server_;
  std::optional<tracked> work_;
  handle call_;
};

/// Completes with a worker's next call, or with none to dismiss it.
struct server_core::idle_worker : operation_with<handle> {
  explicit idle_worker(list<operation_with<handle>>* among) noexcept : others(*among) {}
  void start() noexcept { others.push_back(*this); }

  list<operation_with<handle>>& others;
};

void server_core::run(handle call) {
  auto& current = call.as<served_call>();
  if (current.shape() == procedure::form::function) return run_function(current);
  if (current.shape() == procedure::form::awaitable) return run_awaitable(std::move(call));
  auto& idle = idle_chains_[current.may_pause() ? 1 : 0];
  if (idle.empty())
    idle.push_back(std::make_unique<task_worker>(owner(), current.may_pause() ? std::make_shared<gate>() : nullptr));
  auto* const worker = static_cast<task_worker*>(idle.back().release());
  idle.pop_back();
  worker->run(*this, std::move(call));
}

// An idle awaitable would keep io_context::run from returning.
void server_core::dismiss_idle_workers() {
  for (auto& workers : idle_) {
    while (!workers.empty()) complete(owner(), workers.front(), {});
  }
  for (auto& chains : idle_chains_) chains.clear();
}

// Workers are kept between calls: co_spawn allocates, and puts off a coroutine's end to a later turn.
void server_core::run_awaitable(handle call) {
  const bool gated = call.as<served_call>().may_pause();
  if (auto& workers = idle_[gated ? 1 : 0]; !workers.empty()) {
    operation_with<handle>& worker = workers.pop_front();
    worker.value = std::move(call);
    return worker.finish(worker, true);
  }
  auto signal = std::make_unique<asio::cancellation_signal>();
  const asio::cancellation_slot slot = signal->slot();
  const std::shared_ptr<gate> way = gated ? std::make_shared<gate>() : nullptr;
  asio::awaitable<void> worker = work(*signal, way, std::move(call));
  auto ended = [kept = std::move(signal)](server_core& /*self*/, const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  };
  asio::co_spawn(way ? way->executor(owner()) : executor_of(owner()), std::move(worker),
                 continuation(*this, std::move(ended), slot));
}

asio::awaitable<void> server_core::work(asio::cancellation_signal& signal, std::shared_ptr<gate> way, handle call) {
  // An idle worker's gate is open, so it is woken without the cost of passing that.
  auto token = asio::bind_executor(io_executor_of(owner()), default_token());
  const std::unique_ptr<gate, void (*)(gate*)> leave_gate(way.get(), [](gate* left) { left->call = nullptr; });
  while (call) {
    auto& current = call.as<served_call>();
    asio::cancellation_state state = co_await asio::this_coro::cancellation_state;
    if (way) way->call = &current;
    try {
      if (procedure* const handler = current.begin_handler(&signal, state.slot()))
        co_await static_cast<awaitable_procedure*>(handler)->run(current);
    } catch (...) {
      current.fail();
    }
    if (way) way->call = nullptr;
    current.end_handler();
    call = {};
    // The next handler inherits neither this one's cancellation nor its settings.
    co_await asio::this_coro::reset_cancellation_state();
    co_await asio::this_coro::throw_if_cancelled(true);
    if (in_slice_) call = next_call();
    if (call && !suits(call.as<served_call>(), way != nullptr)) passed_on_ = std::exchange(call, {});
    if (!call && !connections_.empty())
      call = co_await initiate_with<idle_worker, decltype(token)&>(owner(), token, &idle_[way ? 1 : 0]);
  }
}

}  // namespace cofab::rpc::detail
