#pragma once

#include <cofab/rpc/server.hpp>

#include "loop/loop.hpp"
#include "rpc/forecasts.hpp"
#include "rpc/router.hpp"

namespace cofab::rpc::detail {

class served_call;

struct served_method {
  /// Calls whose replies are expected to be alike.
  struct group {
    /// Charges the running calls anew, if the forecast has moved far.
    void revise() noexcept;

    reply_forecast forecast;
    list<served_call> running;
    std::size_t largest_lately = 0;  // Of its replies, since the server last had no large one unsent.
  };

  [[nodiscard]] bool has_other_types(const wire::types& theirs) const noexcept;
  /// Whether it is a function of its argument alone, whose replies have been small.
  [[nodiscard]] bool is_light() const noexcept {
    return handler && handler->shape == procedure::form::function && !handler->takes_call &&
           std::max(groups[0].forecast.size(), handler->result_size.value_or(0)) <= quota::largest_small;
  }
  void note_run(duration length) noexcept { typical_run += (length - typical_run) / 8; }

  std::unique_ptr<procedure> handler;  // Null for the one that stands for unknown names.
  method_stats stats;
  duration typical_run{};       // Of calls with a deadline.
  std::array<group, 2> groups;  // With small requests, and with large.
};

/// The server's side of one call. Until it starts it owns itself, and is a node in one of its connection's queues; then
/// its worker and its operations own it, and it is a node among its method's.
class served_call final : public invocation, public list_node, public cached {
 public:
  enum class stage : std::uint8_t {
    asked,     // A large call that has only been offered,
    admitted,  // and one that has been given memory and a handler's place.
    waiting,
    running,
    returned,  // It is over once its reads, writes and items are.
    over,
  };
  enum class stop : std::uint8_t { none, by_caller, by_deadline, by_closing };

  /// What it takes of its client's windows, until it leaves the queues.
  struct window_cost {
    std::size_t window = 0;
    std::size_t bytes = 0;
  };

  served_call(connection& from, const wire::header& fields, message request);
  ~served_call() override;

  [[nodiscard]] std::uint64_t id() const noexcept { return parsed_.id; }
  [[nodiscard]] stage now() const noexcept { return stage_; }
  [[nodiscard]] std::size_t request_size() const noexcept { return request_size_; }
  [[nodiscard]] const connection& from() const noexcept { return from_; }
  [[nodiscard]] server_core& server() const noexcept;
  [[nodiscard]] const session& peer() const noexcept { return router_.as<router>().peer(); }
  [[nodiscard]] const std::vector<remote_region>& pieces() const noexcept { return parsed_.pieces; }
  [[nodiscard]] std::optional<time_point> deadline() const noexcept;
  [[nodiscard]] const rpc::metadata& metadata() const noexcept { return metadata_; }
  [[nodiscard]] bool lingers() const noexcept {
    return stage_ < stage::waiting || is_stream() || !parsed_.pieces.empty();
  }

  // Before it starts. A call that ends then is destroyed.

  /// Ends it if it cannot or should not run, and returns whether it did.
  bool refuse_if_hopeless(bool others_wait);
  void refuse(wire::status status, std::string_view text = {});
  /// Charges its memory to its session, if that has room.
  bool reserve_memory();
  /// Lets the session fetch it.
  void admit();
  /// Throws a violation.
  void on_body(const wire::header& fields, message request);
  /// Takes a handler's place, and gives up its own handle.
  handle start();
  /// In place of that, for one whose function has run in a place that it still has, and gave `done` or threw.
  void take_over(served_method& method, call_bytes done, const std::exception_ptr& thrown);
  void abandon() noexcept;

  // In its worker.

  [[nodiscard]] procedure::form shape() const noexcept { return method_->handler->shape; }
  /// The handler, which any `signal` cancels; or nothing, if the call was cancelled before it began. Throws what the
  /// hook does.
  [[nodiscard]] procedure* begin_handler(asio::cancellation_signal* signal, asio::cancellation_slot awaits_in);
  [[nodiscard]] bool awaits_in(const asio::cancellation_slot& slot) const noexcept { return handler_ && slot == slot_; }
  /// Whether nothing but its handler decides how large its reply is.
  [[nodiscard]] bool may_pause() const noexcept { return !is_stream() && !method_->handler->result_size; }
  /// Whether a reply like its method's latest would find no room until others have been sent.
  [[nodiscard]] bool must_pause() const noexcept;
  /// With the exception being handled.
  void fail();
  void end_handler();
  bool has_asked_to_drain = false;  // So another handler that does is not kept waiting for it.

  /// Charges what it now expects, as far as its session has room.
  void revise() noexcept;
  void cancel(stop why);
  void submit(loan_operation& op);
  void check_item(const description& item) const;
  void submit(yield_operation& op);
  void grant_items(std::size_t bytes);

 private:
  void on_last_handle() noexcept override { delete this; }
  [[nodiscard]] bool is_stream() const noexcept { return (parsed_.flags & wire::flag::stream) != 0; }
  [[nodiscard]] served_method::group& group() const noexcept;
  [[nodiscard]] std::size_t memory_needed() const noexcept;
  void enter_running();
  void parse(const wire::header& fields, message request);
  void recharge(std::size_t amount) noexcept;
  [[nodiscard]] bool may_expect(std::size_t amount) const noexcept;
  void measure(std::size_t size) noexcept;
  void on_timer();

  void end_unstarted(output answer);
  [[nodiscard]] output answer_for(stop why) const;
  void settle();
  void send_reply();
  void reply_too_large(std::string_view what, std::size_t size);

  [[nodiscard]] std::error_code check(const transfer& entry) const noexcept;
  [[nodiscard]] std::vector<cofab::transfer> next_portion(loan_operation& op) const;
  void move_portion(loan_operation& op);
  void on_portion_moved(loan_operation& op, std::error_code result);
  void stop_operations();

  void send_items();
  void end_item(yield_operation& op, std::error_code result);

  handle router_;
  connection& from_;  // The router owns it.
  handle self_;
  served_method* method_ = nullptr;
  message request_;
  wire::call parsed_;
  rpc::metadata metadata_;
  std::size_t request_size_ = 0;
  window_cost window_cost_;
  std::size_t charged_ = 0;
  time_point arrived_;
  time_point started_;
  time_point due_ = time_point::max();
  program_timer<served_call, &served_call::on_timer> timer_;

  list<loan_operation> moving_;
  list<yield_operation> items_;
  std::size_t item_bytes_ = 0;
  std::size_t refused_item_size_ = 0;
  std::int64_t item_room_ = wire::item_window;
  parcel* sending_ = nullptr;  // The first item, or a large reply.

  asio::cancellation_signal* handler_ = nullptr;
  asio::cancellation_slot slot_;               // That of the operations which the handler awaits.
  std::function<void(const outcome&)> after_;  // What the hook returned.
  outcome outcome_;
  stage stage_;
  stop stopped_ = stop::none;
  bool answered_ = false;
};

}  // namespace cofab::rpc::detail
