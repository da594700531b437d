#include "rpc/client_core.hpp"
#include "rpc/observation.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

// Names may come from a user's input, and each is a label in someone's metrics.
constexpr std::size_t most_names = 256;
// `within` turns no limit into a century.
constexpr std::chrono::years for_ever{50};

void end_wait(call_operation& op, const outcome& how) noexcept {
  op.extras->lent_streams.reset();
  end_call(op, how);
}

}  // namespace

void delete_extras::operator()(call_extras* extras) const noexcept { delete extras; }

request::request(std::string_view method) : message(wire::begin_call(method, 0, {})) {}

request::request(loop& owner, std::string_view method, call_options options)
    : message(begin_call(method, options.lent)), extras(new call_extras(owner, std::move(options))) {}

outcome undecodable(const char* what) {
  return failed(errc::invalid_encoding, fmt::format("the {} did not decode: {:?}", what, text_of_exception()));
}

void call_extras::on_deadline() {
  timed_out = true;
  op->cancel(*op, cancellation::terminal);
}

void call_extras::on_grace_over() { op->cancel(*op, cancellation::overdue); }

void end_call(call_operation& op, const outcome& how) noexcept {
  std::error_code code = how.code();
  if (op.extras) {
    op.extras->deadline.stop();
    op.extras->grace.stop();
    if (op.extras->timed_out && code == cancelled()) code = errc::timed_out;
  }
  op.trouble = internals::core(how);
  op.caller.as<caller_core>().owner().complete(op, code);
}

void discard_call(call_operation& op) noexcept {
  op.unlink();
  op.cancel = nullptr;
  op.result = cancelled();
  op.finish(op, false);
}

method_stats& caller_core::stats_for(std::string_view method) {
  auto found = stats_.find(method);
  if (found == stats_.end()) {
    if (stats_.size() == most_names) return others_;
    found = stats_.emplace(method, method_stats{.name = std::string(method)}).first;
  }
  return *(latest_ = &found->second);
}

std::vector<method_stats> caller_core::stats() const {
  std::vector<method_stats> all;
  all.reserve(stats_.size() + 1);
  for (const auto& [name, next] : stats_) all.push_back(next);
  if (others_.calls != 0) all.push_back(others_);
  return all;
}

void caller_core::run_hook(call_operation& op) {
  if (!op.extras) op.extras.reset(new call_extras(owner(), {}));
  const auto deadline = op.due == time_point::max() ? std::nullopt : std::optional(op.due);
  op.extras->after =
      hook_({call_info::side::caller, wire::method_of(op.message), op.extras->options.metadata, deadline});
}

void caller_core::prepare(call_operation& op) {
  op.began = owner().now();
  const std::string_view method = wire::method_of(op.message);
  op.stats = wire::is_same_name(latest_->name, method) ? latest_ : &stats_for(method);
  if (op.extras) op.due = std::min(op.due, op.extras->options.deadline.value_or(op.due));
  if (op.due > op.began + for_ever) op.due = time_point::max();
  if (hook_) run_hook(op);
  const bool timed = op.due != time_point::max();
  if (!op.extras && !timed && !op.types.argument && !op.types.result && !op.types.item) return;
  op.flags |= wire::append_terms(op.message, op.extras ? &op.extras->options.metadata : nullptr, op.types, timed);
  if (!op.extras) return;
  op.extras->op = &op;
  if (timed && op.extras->options.deadline) op.extras->deadline.expire_at(op.due);
}

bool caller_core::awaits_streams(call_operation& op) {
  awaited_work work;
  for (const region& lent : regions_of(op.extras->options.lent)) work.add(internals::view(lent));
  std::shared_ptr<gpu_task> task = work.task();
  if (!task) return false;
  op.extras->lent_streams = std::make_unique<gpu_wait>(owner(), std::move(task), [this, &op](std::error_code result) {
    if (result) return end_wait(op, failed(result));
    op.extras->lent_streams.reset();
    op.unlink();
    submit(op);
  });
  op.cancel = [](operation& base, cancellation /*type*/) {
    end_wait(static_cast<call_operation&>(base), failed(cancelled()));
  };
  awaiting_streams_.push_back(op);
  return true;
}

void caller_core::end_awaiting_streams(const outcome& how) noexcept {
  while (!awaiting_streams_.empty()) end_wait(awaiting_streams_.front(), how);
}

void call_operation::start() noexcept {
  auto& through = caller.as<caller_core>();
  const auto unstarted = [] {
    return failed(errc::call_failed, fmt::format("the call did not start: {:?}", text_of_exception()));
  };
  try {
    through.prepare(*this);
    if (lends(*this) && due > began && through.takes_calls() && through.awaits_streams(*this)) return;
  } catch (const status&) {
    return end_call(*this, thrown_by_handler());
  } catch (const std::exception& cause) {
    const std::error_code code = code_of(cause).value_or(std::error_code());
    return end_call(*this, code ? failed(code, cause.what()) : unstarted());
  } catch (...) {
    return end_call(*this, unstarted());
  }
  due <= began ? end_call(*this, failed(errc::timed_out)) : through.submit(*this);
}

outcome call_operation::conclude_undecoded() {
  outcome refusal = undecodable("result");
  result = refusal.code();
  trouble = internals::core(refusal);
  return conclude();
}

outcome call_operation::conclude() noexcept {
  outcome how = internals::make<outcome>(result, result ? std::move(trouble) : nullptr);
  if (stats) count_call(*stats, caller.as<caller_core>().owner().recently() - began, static_cast<bool>(how));
  if (extras) run_after(extras->after, how);
  return how;
}

}  // namespace detail

std::vector<method_stats> caller::stats() const { return static_cast<detail::caller_core&>(core()).stats(); }

}  // namespace cofab::rpc
