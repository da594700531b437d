#include <cofab/detail/deadline.hpp>

#include "rpc/connection.hpp"
#include "rpc/continuation.hpp"
#include "rpc/observation.hpp"
#include "session/listener_core.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

constexpr std::chrono::milliseconds second_look_delay{1};
constexpr std::size_t mebibyte = std::size_t{1} << 20U;

server_core& core_of(const handle& server) { return static_cast<server_core&>(server.checked("rpc::server")); }

quota::limits limits_from(const options& runtime, const server_options& given) {
  if (given.max_handlers == 0 || given.max_handlers_per_session == 0 || given.max_memory == 0) {
    raise(errc::invalid_option, "{} is 0, so no call would ever run: make it 1 or more",
          given.max_handlers == 0 ? "max_handlers"
          : given.max_memory == 0 ? "max_memory"
                                  : "max_handlers_per_session");
  }
  const std::size_t largest = std::min(*runtime.max_message_size, *runtime.max_received_bytes / 2);
  return {given.max_handlers, given.max_handlers != server_options().max_handlers, given.max_handlers_per_session,
          given.max_memory.value_or(std::min(*runtime.max_received_bytes, std::max(2048 * mebibyte, 2 * largest)))};
}

reply_forecast::rules rules_for(const quota& shares) {
  const std::size_t max_memory = shares.max_memory();
  if (shares.is_tight()) return {max_memory / 16, max_memory / 2, std::chrono::seconds(1)};
  return {mebibyte, max_memory / 2, std::chrono::milliseconds(200)};
}

}  // namespace

server_core::server_core(const runtime& on, const server_options& settings)
    : counted(loop_of(on.get_executor().context())),
      runtime_(on),
      quota_(limits_from(on.settings(), settings)),
      hook_(settings.hook),
      forecasting_(rules_for(quota_)),
      time_to_send_(2 * *on.settings().peer_timeout),
      second_look_(owner(), *this),
      next_slice_(*this) {
  unknown_.stats.name = "(unknown)";
}

server_core::~server_core() {
  if (word_from_group_) word_from_group_->close();
}

handle server_core::open(std::shared_ptr<ledger> group) {
  if (group) {
    word_from_group_ = std::make_shared<remote_wake>(owner(), [this] { on_word_from_group(); });
    quota_.join(std::move(group), [word = word_from_group_] { word->request(); });
  }
  self_ = shared_from_this();
  return handle(this);
}

void server_core::on_last_handle() noexcept {
  const std::shared_ptr<server_core> last = std::move(self_);
  close();
}

void server_core::add(std::string_view name, std::unique_ptr<procedure> handler) {
  wire::check_name(name);
  const std::scoped_lock lock(methods_mutex_);
  const auto [made, is_new] = methods_.try_emplace(std::string(name));
  if (!is_new) raise(errc::invalid_argument, "the server already has a method called {:?}", name);
  has_functions_ = has_functions_ || handler->shape == procedure::form::function;
  latest_ = &made->second;
  made->second.handler = std::move(handler);
  made->second.stats.name = name;
}

served_method& server_core::look_up(std::string_view name) {
  const auto found = methods_.find(name);
  return found == methods_.end() ? unknown_ : *(latest_ = &found->second);
}

void server_core::add_stats(server_stats& total) const {
  total.handlers += quota_.running();
  total.waiting += published(waiting_);
  total.memory += quota_.own_memory();
  total.expired += published(expired_);
  if (total.methods.empty()) total.methods.push_back({.name = unknown_.stats.name});
  add_calls(total.methods.back(), unknown_.stats);
  const std::scoped_lock lock(methods_mutex_);
  for (const auto& [name, next] : methods_) {
    auto place =
        std::ranges::lower_bound(total.methods.begin(), total.methods.end() - 1, name, {}, &method_stats::name);
    if (place == total.methods.end() - 1 || place->name != name) place = total.methods.insert(place, {.name = name});
    add_calls(*place, next.stats);
  }
}

void server_core::require_open() const {
  if (draining_) raise(errc::closed, "this server has been drained or closed, and serves nothing more: make another");
}

void server_core::serve(const listener& from) {
  require_open();
  require_usable(internals::core(from).checked("listener").owner());  // Before a continuation exists to be abandoned.
  accept(listeners_.insert(listeners_.end(), from));
}

void server_core::accept(std::list<listener>::iterator from) {
  from->async_accept(continuation(*this, [from](server_core& self, std::error_code closed, session client) {
    if (closed || self.closed_) {
      self.listeners_.erase(from);
      return self.advance_drain();
    }
    self.on_accepted(client);
    self.accept(from);
  }));
}

// One that was being admitted when the draining began may have sent calls, and must hear that they did not run.
void server_core::on_accepted(const session& client) {
  const handle link = router::of(runtime_, client);
  connection& opened = link.as<router>().add_server();
  opened.join(*this);
  if (draining_) opened.close(false);
}

void server_core::serve(const session& client) {
  require_open();
  on_accepted(client);
}

std::list<connection*>::iterator server_core::join(connection& opened) {
  if (quota_.in_group()) ++quota_.in_group()->group().sessions;
  return connections_.insert(connections_.end(), &opened);
}

void server_core::leave(std::list<connection*>::iterator place) {
  connections_.erase(place);
  if (quota_.in_group()) --quota_.in_group()->group().sessions;
  report_to_group();
  if (connections_.empty()) {
    second_look_.stop();
    dismiss_idle_workers();
  }
  advance_drain();
}

void server_core::line_up(connection& waiting) noexcept {
  if (waiting.linked() && waiting.in_turn) return;
  waiting.in_turn = true;
  line_.push_back(waiting);
}

void server_core::on_room_freed() {
  if (!line_.empty() && !in_slice_) owner().defer(next_slice_);
  if (!set_aside_.empty()) look_again_within(second_look_delay);
  look_at_gates();
  advance_drain();
}

void server_core::look_again_within(duration delay) {
  const time_point latest = owner().recently() + delay;
  if (!second_look_.pending() || second_look_.expiry() > latest) second_look_.expire_at(latest);
}

void server_core::on_gate_closed(gate& closed) {
  closed_gates_.push_back(closed);
  report_to_group();
}

void server_core::look_at_gates() {
  if (!closed_gates_.empty()) look_again_within(second_look_delay);
}

void server_core::look_again() {
  const std::shared_ptr<server_core> keep_alive = shared_from_this();
  for (auto& [name, method] : methods_) {
    for (served_method::group& next : method.groups) {
      if (next.running.empty()) continue;
      next.forecast.update(forecasting_, true, owner().recently());
      next.revise();
    }
  }
  if (quota_.in_group()) quota_.in_group()->looked();
  list<gate> looked_at;
  while (!closed_gates_.empty()) looked_at.push_back(closed_gates_.front());
  while (!set_aside_.empty()) line_up(set_aside_.front());
  on_room_freed();
  while (!looked_at.empty()) looked_at.front().release();
  if (line_.empty()) report_to_group();
}

void server_core::on_word_from_group() {
  if (owner().winding_down()) return;
  const std::shared_ptr<server_core> keep_alive = shared_from_this();
  if (quota_.in_group()->awaits_room()) look_again_within(second_look_delay);
  run_calls();
  quota_.settle();
}

void server_core::report_to_group() {
  allowance* const held = quota_.in_group();
  if (held && held->report(!line_.empty(), !set_aside_.empty() || !closed_gates_.empty()))
    look_again_within(second_look_delay);
}

void server_core::run_calls() {
  if (in_slice_ || next_slice_.linked() || owner().winding_down()) return;
  const auto end_slice = [](server_core* self) { self->in_slice_ = false; };
  const std::unique_ptr<server_core, decltype(end_slice)> slice(this);
  in_slice_ = true;
  clock_ = owner().recently();
  slice_end_ = clock_ + time_slice;
  while (handle call = next_call()) {
    run(std::move(call));
    if (!line_.empty()) read_clock();
  }
  if (!quota_.in_group()) return;
  quota_.settle();
  report_to_group();
}

// One call from each in turn: a connection that has more goes to the back.
handle server_core::next_call() {
  if (passed_on_) return std::move(passed_on_);
  while (!line_.empty()) {
    if (clock_ >= slice_end_) {
      owner().defer(next_slice_);
      break;
    }
    if (quota_.is_full()) break;
    connection& from = line_.front();
    handle call = from.start_call();
    from.in_turn = static_cast<bool>(call);
    from.has_waiting() ? (call ? line_ : set_aside_).push_back(from) : from.unlink();
    if (call) return call;
  }
  return {};
}

void server_core::begin_draining() noexcept {
  draining_ = true;
  while (!awaiting_drain_.empty()) awaiting_drain_.front().end({});
}

void server_core::each_running(auto visit) {
  for (auto& [name, method] : methods_) {
    for (served_method::group& next : method.groups) {
      for (served_call& call : next.running) visit(call);
    }
  }
}

void server_core::submit(drain_operation& op) {
  op.cancel = [](operation& base, cancellation /*type*/) {
    auto& self = static_cast<drain_operation&>(base);
    complete(self.server.as<server_core>().owner(), self, cancelled());
  };
  each_running([&op](served_call& call) {
    if (call.awaits_in(op.awaited_in)) op.for_handler = call.has_asked_to_drain = true;
  });
  (op.for_handler ? handlers_drains_ : drains_).push_back(op);
  begin_draining();
  for (const listener& open : listeners_) internals::core(open).as<listener_core>().retire();
  for (connection* const open : connections_) open->refuse_waiting();
  advance_drain();
}

void server_core::advance_drain() {
  if (!draining_) return;
  std::size_t others = quota_.running();
  if (!handlers_drains_.empty())
    each_running([&others](const served_call& call) { others -= call.has_asked_to_drain ? 1 : 0; });
  while (others == 0 && !handlers_drains_.empty()) complete(owner(), handlers_drains_.front(), {});
  if (quota_.running() != 0) return;
  if (!std::exchange(closing_sessions_, true)) {
    for (connection* const open : connections_) open->close(false);
  }
  while (connections_.empty() && listeners_.empty() && !drains_.empty()) complete(owner(), drains_.front(), {});
}

void server_core::close() noexcept {
  if (std::exchange(closed_, true)) return;
  closing_sessions_ = true;
  begin_draining();
  for (const listener& open : listeners_) internals::core(open).as<listener_core>().close();
  for (connection* const open : connections_) open->close(true);
}

void server_core::abandon() noexcept {
  closed_ = draining_ = true;
  for (auto& workers : idle_) {
    while (!workers.empty()) workers.front().finish(workers.front(), false);
  }
  for (list<drain_operation>* const drains : {&drains_, &handlers_drains_}) {
    while (!drains->empty()) drains->front().finish(drains->front(), false);
  }
  while (!closed_gates_.empty()) closed_gates_.front().abandon();
  for (connection* const open : std::exchange(connections_, {})) open->abandon();
}

void drain_operation::start() noexcept { server.as<server_core>().submit(*this); }

void draining_operation::start() noexcept {
  if (!server) return end({});
  cancel = [](operation& base, cancellation /*type*/) { static_cast<draining_operation&>(base).end(cancelled()); };
  try {
    expire_after(clamped(std::chrono::hours::max()));
    server->submit(*this);
  } catch (const std::bad_alloc&) {
    end(errc::out_of_resources);
  }
}

void draining_operation::end(std::error_code outcome) noexcept {
  stop();
  complete(owner(), *this, outcome);
}

}  // namespace detail

server::server(const runtime& on, const server_options& settings)
    : core_(std::make_shared<detail::server_core>(on, settings)->open()) {}

void server::add_procedure(std::string_view name, std::unique_ptr<detail::procedure> handler) const {
  detail::core_of(core_).add(name, std::move(handler));
}

void server::serve(const listener& from) const { detail::core_of(core_).serve(from); }
void server::serve(const session& client) const { detail::core_of(core_).serve(client); }

std::shared_ptr<detail::server_core> server::shared() const { return detail::core_of(core_).shared_from_this(); }

server_stats server::stats() const {
  server_stats now;
  static_cast<detail::server_core&>(core_.on_any_thread("rpc::server")).add_stats(now);
  return now;
}

void server::close() const {
  if (core_) shared()->close();
}

}  // namespace cofab::rpc
