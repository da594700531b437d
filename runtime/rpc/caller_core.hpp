// What a client and a channel do alike with a call, before it is sent and after it has ended.
#pragma once

#include <cofab/rpc/caller.hpp>

#include "loop/loop.hpp"
#include "memory/gpu_order.hpp"
#include "rpc/outcomes.hpp"

namespace cofab::rpc::detail {

class stream_core;

struct call_extras : cached {
  call_extras(loop& on, call_options given) noexcept
      : options(std::move(given)), deadline(on, *this), grace(on, *this) {}

  void on_deadline();
  void on_grace_over();

  call_options options;
  std::function<void(const outcome&)> after;  // What the hook returned.
  call_operation* op = nullptr;
  stream_core* stream = nullptr;
  program_timer<call_extras, &call_extras::on_deadline> deadline;
  program_timer<call_extras, &call_extras::on_grace_over> grace;
  std::unique_ptr<gpu_wait> lent_streams;
  bool timed_out = false;
};

inline bool lends(const call_operation& op) noexcept { return op.extras && op.extras->options.lent.size() != 0; }
inline stream_core* stream_of(const call_operation& op) noexcept { return op.extras ? op.extras->stream : nullptr; }

/// Queues the call's handler.
void end_call(call_operation& op, const outcome& how) noexcept;
/// Destroys a call whose io_context is going.
void discard_call(call_operation& op) noexcept;

class caller_core : public counted {
 public:
  /// What is known of a call whose server did not answer it.
  enum class fate : std::uint8_t { not_run, unknown };

  caller_core(loop& on, rpc::hook around) : counted(on), hook_(std::move(around)) {}

  /// Everything up to `submit`. Throws.
  void prepare(call_operation& op);
  /// Returns whether the call is submitted later, as it lends GPU memory. Throws cofab::error.
  bool awaits_streams(call_operation& op);
  /// Ends the call, or holds it and sets its `cancel`.
  virtual void submit(call_operation& op) = 0;
  /// Otherwise `submit` ends each at once.
  [[nodiscard]] virtual bool takes_calls() const noexcept { return true; }
  /// Returns whether it has taken the call back, to send it again.
  virtual bool retry(call_operation& /*op*/, fate /*known*/) { return false; }

  [[nodiscard]] std::vector<method_stats> stats() const;

 protected:
  /// Ends the calls that have yet to be submitted for that reason.
  void end_awaiting_streams(const outcome& how) noexcept;

 private:
  method_stats& stats_for(std::string_view method);
  void run_hook(call_operation& op);

  rpc::hook hook_;
  list<call_operation> awaiting_streams_;
  std::map<std::string, method_stats, std::less<>> stats_;
  method_stats others_{.name = "(other)"};
  method_stats* latest_ = &others_;
};

}  // namespace cofab::rpc::detail
