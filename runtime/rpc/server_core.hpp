#pragma once

#include <list>
#include <map>

#include <cofab/detail/task_promise.hpp>

#include "loop/remote_wake.hpp"
#include "rpc/gate.hpp"
#include "rpc/quota.hpp"
#include "rpc/served_call.hpp"

namespace cofab::rpc::detail {

/// A server's methods, listeners and workers, and the order in which its connections start calls.
class server_core final : public counted, public std::enable_shared_from_this<server_core> {
 public:
  server_core(const runtime& on, const server_options& settings);
  ~server_core() override;
  /// With a `group`, the limits hold for all of its servers together.
  handle open(std::shared_ptr<ledger> group = {});

  void add(std::string_view name, std::unique_ptr<procedure> handler);
  /// For an unknown name, one without a handler.
  [[nodiscard, gnu::always_inline]] served_method& find(std::string_view name) {
    return wire::is_same_name(latest_->stats.name, name) ? *latest_ : look_up(name);
  }
  /// Adds its figures to those of its group's other servers. Any thread may call it.
  void add_stats(server_stats& total) const;

  void serve(const listener& from);
  void serve(const session& client);
  void submit(drain_operation& op);
  void submit(draining_operation& op) noexcept { draining_ ? op.end({}) : awaiting_drain_.push_back(op); }
  void close() noexcept;
  void abandon() noexcept;

  // For its connections and their calls.

  std::list<connection*>::iterator join(connection& opened);
  void leave(std::list<connection*>::iterator place);
  void line_up(connection& waiting) noexcept;
  /// Runs handlers inside this call, each as far as its first suspension.
  void run_calls();
  /// Whether a call that arrives now would overtake none, and the loop can spare the time.
  [[nodiscard]] bool may_answer_at_once() const noexcept {
    return has_functions_ && !draining_ && !hook_ && line_.empty() && clock_ < owner().recently() + time_slice;
  }
  void on_room_freed();
  /// Gives the connections that were set aside another turn.
  void look_again_within(duration delay);
  void on_gate_closed(gate& closed);
  /// A handler that was paused may now be able to go on.
  void look_at_gates();

  [[nodiscard]] bool draining() const noexcept { return draining_; }
  /// In its whole group.
  [[nodiscard]] std::size_t sessions() const noexcept {
    return quota_.in_group() ? quota_.in_group()->group().sessions.load() : connections_.size();
  }
  [[nodiscard]] std::size_t waiting() const noexcept { return waiting_; }
  [[nodiscard]] quota& shares() noexcept { return quota_; }
  [[nodiscard]] const rpc::hook& hook() const noexcept { return hook_; }
  [[nodiscard]] const reply_forecast::rules& forecasting() const noexcept { return forecasting_; }
  [[nodiscard]] duration time_to_send() const noexcept { return time_to_send_; }
  time_point read_clock() noexcept { return clock_ = owner().now(); }
  void count_waiting(std::size_t left, std::size_t came) noexcept { publish(waiting_, waiting_ + came - left); }
  void count_expired() noexcept { publish(expired_, expired_ + 1); }

  std::size_t unsent_bytes = 0;

 private:
  struct idle_worker;
  class task_worker;

  // Handlers that never suspend run one after another for this long, before the loop's other work gets a turn.
  static constexpr std::chrono::microseconds time_slice{100};

  void on_last_handle() noexcept override;
  served_method& look_up(std::string_view name);
  void require_open() const;
  void accept(std::list<listener>::iterator from);
  void on_accepted(const session& client);
  void begin_draining() noexcept;
  void advance_drain();
  void each_running(auto visit);

  void on_word_from_group();
  void report_to_group();

  handle next_call();
  void look_again();

  // In workers.cpp.
  void run(handle call);
  void run_awaitable(handle call);
  void dismiss_idle_workers();
  asio::awaitable<void> work(asio::cancellation_signal& signal, std::shared_ptr<gate> way, handle call);

  runtime runtime_;
  quota quota_;
  rpc::hook hook_;
  reply_forecast::rules forecasting_;
  duration time_to_send_;
  std::shared_ptr<server_core> self_;  // Stands for the handles.
  std::shared_ptr<remote_wake> word_from_group_;
  mutable std::mutex methods_mutex_;  // Against adding one while another thread reads the statistics.
  std::map<std::string, served_method, std::less<>> methods_;
  served_method unknown_;
  served_method* latest_ = &unknown_;
  std::list<listener> listeners_;

  std::list<connection*> connections_;
  list<connection> line_;
  // Those whose calls cannot start. Each is looked at when it frees something itself, and all together by a timer, so
  // that the end of a call costs the same however many there are.
  list<connection> set_aside_;
  program_timer<server_core, &server_core::look_again> second_look_;
  member_work<server_core, &server_core::run_calls> next_slice_;
  time_point clock_;
  time_point slice_end_;
  std::array<list<operation_with<handle>>, 2> idle_;                     // Workers without a gate, and with one.
  std::array<std::vector<std::unique_ptr<task_chain>>, 2> idle_chains_;  // Likewise, for tasks.
  handle passed_on_;  // A call whose turn came in a worker of the other kind.
  list<gate> closed_gates_;
  list<drain_operation> drains_;
  list<drain_operation> handlers_drains_;
  list<draining_operation> awaiting_drain_;
  std::size_t waiting_ = 0;
  std::uint64_t expired_ = 0;
  bool has_functions_ = false;
  bool in_slice_ = false;
  bool draining_ = false;
  bool closing_sessions_ = false;
  bool closed_ = false;
};

}  // namespace cofab::rpc::detail
