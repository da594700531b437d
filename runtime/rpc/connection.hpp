#pragma once

#include "rpc/call_table.hpp"
#include "rpc/server_core.hpp"

namespace cofab::rpc::detail {

/// The serving side of one session: the calls that have come, and the answers that have not left. Calls wait in it
/// until it has a server. As a node, it is in line for one of them to start.
class connection final : public list_node, public message_gate {
 public:
  explicit connection(router& link) noexcept : link_(link) {}

  [[nodiscard]] router& link() const noexcept { return link_; }
  [[nodiscard]] bool has_server() const noexcept { return server_ != nullptr; }
  [[nodiscard]] server_core& server() const noexcept { return *server_; }
  [[nodiscard]] const std::shared_ptr<server_core>& shared_server() const noexcept { return server_; }
  [[nodiscard]] bool is_served() const noexcept { return server_ && !closed_; }

  // For the router.

  /// May run a handler. Throws a violation.
  void on_message(const wire::header& fields, message&& received);
  /// A large call is fetched once it has been admitted.
  [[nodiscard]] bool holds_back(std::uint64_t tag, std::size_t size, bool whole) const noexcept override;
  [[nodiscard]] bool has_room_to_spare() const noexcept override { return server_ && server_->shares().is_ample(); }
  void run_calls();
  /// Cancels the calls, and closes the session unless a client is using it: within `cancel_grace` if `hurried`.
  void close(bool hurried);
  void abandon() noexcept;

  // For the server.

  void join(server_core& server);
  [[nodiscard]] bool has_waiting() const noexcept;
  /// Starts the next call that may start, if any. It ends or admits those on the way that it should.
  handle start_call();
  void refuse_waiting();
  bool in_turn = false;  // In the server's line, and not set aside.

  // For its calls.

  [[nodiscard]] quota::share& share() noexcept { return share_; }
  [[nodiscard]] time_point deadline_of(const wire::timing& given, time_point now) noexcept {
    return now + duration_from(given.left) - clock_.delay_of(given.sent_at, now);
  }
  /// Throws a violation.
  void add(served_call& call, served_call::window_cost cost);
  void forget(std::uint64_t id) noexcept { calls_.erase(id); }
  void on_left_queues(served_call::window_cost cost);
  void on_room_freed();
  void recharge(std::size_t from, std::size_t to) noexcept { server_->shares().recharge(share_, from, to); }
  /// Its large amounts, without those of streams.
  [[nodiscard]] std::size_t owed() const noexcept { return share_.memory[quota::large] - streamed; }
  std::size_t streamed = 0;
  [[nodiscard]] bool is_behind() const noexcept { return unsent_bytes_ > quota::largest_small; }

  /// For anything but an item, or a large reply.
  void send(output message);
  /// Null if the session takes no more. Otherwise `then(result)` runs once the send is over.
  template <class Then>
  parcel* send_counted(unsigned lane, output message, Then then) {
    if (!link_.peer().is_open()) return nullptr;
    const std::size_t charged = server_ ? bytes_of(message).size() : 0;
    parcel& made = link_.send(lane, bytes_of(message), {}, [this, charged, then = std::move(then)](parcel& sent) {
      sent.kept = {};
      then(sent.result);
      on_sent(sent.lane, charged, sent.result);
    });
    made.kept = std::move(message);
    on_unsent(lane, charged);
    return &made;
  }

 private:
  struct window {
    std::size_t queued = 0;
    std::size_t freed = 0;  // And yet to be returned.
  };

  // A client that does not read what it is sent starts nothing more.
  static constexpr std::size_t most_unsent = 16;

  void on_call(const wire::header& fields, message&& received);
  /// Runs a plain function straight from its message, if nothing waits that should go first. Returns whether it did.
  bool answer_at_once(const wire::header& fields, message& received);
  void free_window(served_call::window_cost cost);
  void on_cancel(std::uint64_t id);
  /// Where the call must wait, or null if it has been given its memory.
  list<served_call>* obstacle_for(served_call& call, const list<served_call>& queue);
  void return_room();
  void on_unsent(unsigned lane, std::size_t charged) noexcept;
  void on_sent(unsigned lane, std::size_t charged, std::error_code result);
  void leave_if_done();

  router& link_;
  handle keep_link_;  // While it has a server.
  std::shared_ptr<server_core> server_;
  std::list<connection*>::iterator place_;
  quota::share share_;
  peer_clock clock_;

  call_table<served_call> calls_;
  list<served_call> waiting_;
  list<served_call> asked_;  // These three have been set aside, so that other calls can pass.
  list<served_call> needing_memory_;
  list<served_call> lingering_;
  std::uint64_t last_id_ = 0;
  std::size_t queued_ = 0;
  std::array<window, 2> windows_;

  std::size_t unsent_main_ = 0;
  std::size_t unsent_side_ = 0;
  std::size_t unsent_bytes_ = 0;
  unsigned closings_ = 0;  // That have begun and not ended.
  bool closed_ = false;
  bool leaving_ = false;
};

}  // namespace cofab::rpc::detail
