// A server's methods, listeners, workers and end.
#include <asio/co_spawn.hpp>
#include <asio/this_coro.hpp>

#include <cofab/within.hpp>

#include "rpc/server_core.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

/// Completes behind the handlers that are ready, in the same turn of the loop.
struct yield_operation : operation {
  explicit yield_operation(loop& on) noexcept : owner(on) {}
  void start() noexcept { complete(owner, *this, {}); }

  loop& owner;
};

server_core& core_of(const handle& server) { return static_cast<server_core&>(server.checked("rpc::server")); }

}  // namespace

/// Completes with a worker's next call, or with none to dismiss it.
struct server_core::idle_worker : operation_with<handle> {
  explicit idle_worker(server_core* of) noexcept : server(*of) {}
  void start() noexcept { server.idle_.push_back(*this); }

  server_core& server;
};

server_core::server_core(const runtime& on, const server_options& settings)
    : counted(loop_of(on.get_executor().context())), runtime_(on), max_handlers_(settings.max_handlers) {
  if (max_handlers_ == 0)
    raise(errc::invalid_option, "max_handlers is 0, so no call would ever run: make it 1 or more");
}

handle server_core::open() {
  self_ = shared_from_this();
  return handle(this);
}

void server_core::on_last_handle() noexcept {
  const std::shared_ptr<server_core> last = std::move(self_);
  close();
}

void server_core::add(std::string_view name, std::unique_ptr<method> handler) {
  wire::check_name(name);
  if (!methods_.emplace(name, std::move(handler)).second) {
    raise(errc::invalid_argument, "the server already has a method called {:?}", name);
  }
}

method* server_core::find(std::string_view name) const {
  const auto found = methods_.find(name);
  return found == methods_.end() ? nullptr : found->second.get();
}

void server_core::require_open() const {
  if (draining_) raise(errc::closed, "this server has been drained or closed, and serves nothing more: make another");
}

void server_core::serve(const listener& from) {
  require_open();
  (void)from.get_executor();  // Throws for a null one, before a continuation exists to be abandoned.
  accept(listeners_.emplace_back(from));
}

void server_core::accept(const listener& from) {
  from.async_accept(continuation(*this, [from](server_core& self, std::error_code closed, session client) {
    if (closed || self.draining_) return;
    self.serve(client);
    self.accept(from);
  }));
}

void server_core::serve(const session& client) {
  require_open();
  std::make_shared<connection>(*this, client)->open();
}

std::list<connection*>::iterator server_core::join(connection& opened) {
  return connections_.insert(connections_.end(), &opened);
}

void server_core::leave(std::list<connection*>::iterator place) {
  connections_.erase(place);
  // An idle worker would keep io_context::run from returning.
  while (connections_.empty() && !idle_.empty()) complete(owner(), idle_.front(), {});
  advance_drain();
}

// Workers are kept between calls: co_spawn allocates, and puts off a coroutine's end to a later turn.
void server_core::run(handle call) {
  ++running_;
  if (!idle_.empty()) {
    operation_with<handle>& worker = idle_.pop_front();
    worker.value = std::move(call);
    return worker.finish(worker, true);
  }
  auto signal = std::make_unique<asio::cancellation_signal>();
  const asio::cancellation_slot slot = signal->slot();
  asio::awaitable<void> worker = work(*signal, std::move(call));
  auto ended = [kept = std::move(signal)](server_core& /*self*/, const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  };
  asio::co_spawn(executor_of(owner()), std::move(worker), continuation(*this, std::move(ended), slot));
}

asio::awaitable<void> server_core::work(asio::cancellation_signal& signal, handle call) {
  default_token token;
  while (call) {
    auto& current = call.as<served_call>();
    try {
      if (method* const handler = current.begin_handler(signal)) co_await handler->run(current);
    } catch (const std::exception& failure) {
      current.fail(failure.what());
    } catch (...) {
      current.fail("it threw something that is not a std::exception");
    }
    current.end_handler();
    call = {};
    // The next handler inherits neither this one's cancellation nor its settings.
    co_await asio::this_coro::reset_cancellation_state();
    co_await asio::this_coro::throw_if_cancelled(true);
    if (!connections_.empty()) call = co_await initiate<idle_worker, default_token>(owner(), token, this);
  }
}

void server_core::on_call_over() {
  --running_;
  resume_soon();
  advance_drain();
}

void server_core::resume_soon() {
  if (waiting_.empty() || running_ == max_handlers_ || std::exchange(resuming_, true)) return;
  continuation then(*this, &server_core::resume_waiting);
  initiate<yield_operation, decltype(then)>(owner(), then, std::ref(owner()));
}

// One call from each in turn: a connection that has more goes to the back.
void server_core::resume_waiting(std::error_code /*unused*/) {
  const time_point limit = now() + time_per_turn;
  while (running_ < max_handlers_ && !waiting_.empty()) {
    waiting_.pop_front().resume();
    if (now() >= limit) break;
  }
  resuming_ = false;
  resume_soon();
}

void server_core::stop_listening() noexcept {
  draining_ = true;
  for (const listener& open : std::exchange(listeners_, {})) open.close();
}

void server_core::submit(drain_operation& op) {
  op.cancel = [](operation& base, cancellation /*type*/) {
    auto& self = static_cast<drain_operation&>(base);
    complete(self.server.as<server_core>().owner(), self, cancelled());
  };
  drains_.push_back(op);
  stop_listening();
  while (!waiting_.empty()) waiting_.pop_front().resume();
  advance_drain();
}

void server_core::advance_drain() {
  if (!draining_ || running_ != 0) return;
  if (!std::exchange(closing_sessions_, true)) {
    for (connection* const open : connections_) open->close(false);
  }
  while (connections_.empty() && !drains_.empty()) complete(owner(), drains_.front(), {});
}

void server_core::close() noexcept {
  if (std::exchange(closed_, true)) return;
  closing_sessions_ = true;
  stop_listening();
  try {
    for (connection* const open : connections_) open->close(true);
  } catch (const error&) {  // The io_context is going, and has closed the sessions.
  }
}

void server_core::abandon() noexcept {
  closed_ = draining_ = true;
  while (!idle_.empty()) idle_.front().finish(idle_.front(), false);
  while (!drains_.empty()) drains_.front().finish(drains_.front(), false);
}

void drain_operation::start() noexcept { server.as<server_core>().submit(*this); }

}  // namespace detail

server::server(const runtime& on, const server_options& settings)
    : core_(std::make_shared<detail::server_core>(on, settings)->open()) {}

void server::add_method(std::string_view name, std::unique_ptr<detail::method> handler) const {
  detail::core_of(core_).add(name, std::move(handler));
}

void server::serve(const listener& from) const { detail::core_of(core_).serve(from); }
void server::serve(const session& client) const { detail::core_of(core_).serve(client); }

void server::close() const noexcept {
  if (const detail::handle held = core_) held.as<detail::server_core>().close();
}

}  // namespace cofab::rpc
