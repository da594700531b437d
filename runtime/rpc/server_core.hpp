// A server has a connection for each session, which has a served_call for each call that is running.
#pragma once

#include <cofab/rpc/server.hpp>

#include <list>
#include <map>
#include <set>

#include "rpc/continuation.hpp"
#include "rpc/wire.hpp"

namespace cofab::rpc::detail {

/// Handlers that never suspend run one after another for this long, before the loop's other work gets a turn.
constexpr std::chrono::microseconds time_per_turn{100};

class connection;
class server_core;

/// A call is over once its handler has returned and none of its reads and writes is in flight.
class served_call final : public invocation, public cached {
 public:
  served_call(connection& from, method& target, message request, wire::call parsed);
  ~served_call() override;

  [[nodiscard]] const session& peer() const noexcept { return peer_; }
  [[nodiscard]] const std::vector<remote_region>& pieces() const noexcept { return pieces_; }

  /// The handler, which `signal` cancels; or nothing, if the call was cancelled before it began.
  [[nodiscard]] method* begin_handler(asio::cancellation_signal& signal) noexcept;
  void fail(std::string_view text);
  void end_handler();

  void cancel();
  void submit(loan_operation& op);

 private:
  void on_last_handle() noexcept override { delete this; }

  [[nodiscard]] std::error_code check(const transfer& entry) const noexcept;
  [[nodiscard]] std::vector<cofab::transfer> next_portion(loan_operation& op) const;
  void move_portion(loan_operation& op);
  void on_portion_moved(loan_operation& op, std::error_code result);
  void settle();

  std::shared_ptr<connection> connection_;  // Null once the call is over.
  session peer_;
  method& method_;
  message request_;
  std::uint64_t id_;
  std::vector<remote_region> pieces_;
  list<loan_operation> moving_;
  asio::cancellation_signal* handler_ = nullptr;
  bool returned_ = false;
  bool cancelled_ = false;
  bool released_ = false;
};

/// Its pending operations and its calls own it. As a node, it waits for room on the server.
class connection final : public list_node, public std::enable_shared_from_this<connection> {
 public:
  connection(server_core& server, const session& client);

  [[nodiscard]] server_core& server() const noexcept { return *server_; }
  [[nodiscard]] const session& peer() const noexcept { return calls_; }

  void open();
  /// Takes the call that was waiting for room, and goes on to those behind it.
  void resume();
  /// Cancels the calls that are running, and closes the session: within `cancel_grace` if `hurried`.
  void close(bool hurried);
  void abandon() noexcept;

  void send_reply(std::uint64_t id, output reply);
  void send_released(std::uint64_t id);
  void forget(std::uint64_t id) noexcept { running_.erase(id); }

 private:
  void take_calls();
  void on_call_received(std::error_code result, message request);
  void offer(message request);
  void admit(message request);
  void take_cancellations();
  void on_cancel_received(std::error_code result, message notice);
  void take_arrived_cancellations();
  void obey(const message& notice);
  void cancel(std::uint64_t id);
  void give_up(std::string_view reason);

  using entry = std::pair<const std::uint64_t, served_call*>;

  std::shared_ptr<server_core> server_;
  session calls_;
  session control_;
  std::list<connection*>::iterator place_;
  std::map<std::uint64_t, served_call*, std::less<>, cached_allocator<entry>> running_;
  std::set<std::uint64_t> cancelled_early_;  // Their cancellations overtook them.
  std::optional<message> held_;
  std::uint64_t last_id_ = 0;
  std::size_t unsent_replies_ = 0;
  std::size_t unsent_notices_ = 0;
  bool receiving_calls_ = false;
  bool receiving_cancellations_ = false;
  bool closed_ = false;
};

class server_core final : public counted, public std::enable_shared_from_this<server_core> {
 public:
  server_core(const runtime& on, const server_options& settings);
  handle open();

  void add(std::string_view name, std::unique_ptr<method> handler);
  [[nodiscard]] method* find(std::string_view name) const;

  void serve(const listener& from);
  void serve(const session& client);
  void submit(drain_operation& op);
  void close() noexcept;
  void abandon() noexcept;

  [[nodiscard]] time_point now() const noexcept { return runtime_.now(); }
  [[nodiscard]] bool draining() const noexcept { return draining_; }
  [[nodiscard]] bool must_wait() const noexcept {
    return !draining_ && (running_ == max_handlers_ || !waiting_.empty());
  }
  void wait_for_room(connection& full) noexcept { waiting_.push_back(full); }

  /// Runs the call's handler inside this call, as far as its first suspension.
  void run(handle call);
  void on_call_over();

  std::list<connection*>::iterator join(connection& opened);
  void leave(std::list<connection*>::iterator place);

 private:
  struct idle_worker;

  void on_last_handle() noexcept override;
  void require_open() const;
  void accept(const listener& from);
  void stop_listening() noexcept;
  void resume_soon();
  void resume_waiting(std::error_code /*unused*/);
  void advance_drain();
  asio::awaitable<void> work(asio::cancellation_signal& signal, handle call);

  runtime runtime_;
  std::size_t max_handlers_;
  std::shared_ptr<server_core> self_;  // Stands for the handles.
  std::map<std::string, std::unique_ptr<method>, std::less<>> methods_;
  std::vector<listener> listeners_;
  std::list<connection*> connections_;
  list<connection> waiting_;
  list<operation_with<handle>> idle_;
  list<drain_operation> drains_;
  std::size_t running_ = 0;
  bool resuming_ = false;
  bool draining_ = false;
  bool closing_sessions_ = false;
  bool closed_ = false;
};

}  // namespace cofab::rpc::detail
