#pragma once

#include "rpc/answer_watch.hpp"
#include "rpc/call_table.hpp"
#include "rpc/caller_core.hpp"
#include "rpc/router.hpp"

namespace cofab::rpc::detail {

/// The calling side of one session. As a node, it is among its channel's.
class client_core final : public caller_core, public list_node {
 public:
  static handle make(const runtime& on, const session& server, rpc::hook around = {});

  [[nodiscard]] const session& peer() const noexcept { return link().peer(); }
  [[nodiscard]] bool takes_calls() const noexcept override { return !refusal_.code() && peer().is_open(); }
  /// Whether its server has run a call for it.
  [[nodiscard]] bool has_been_served() const noexcept { return served_; }
  /// Calls that are unanswered, including those that a silent server has been told to cancel.
  [[nodiscard]] std::size_t load() const noexcept { return queued_ + std::max(sent_.size(), unanswered_); }
  [[nodiscard]] answer_watch& answers() noexcept { return answers_; }

  void submit(call_operation& op) override;
  /// Lets a stream's handler send that much more.
  void grant_items(const call_operation& op, std::size_t bytes);

  /// Throws a violation.
  void on_message(const wire::header& fields, message&& received);
  /// The server has taken none of the calls from `first` on, and will take no more.
  void refuse_from(std::uint64_t first);
  /// Ends every call, now and later.
  void fail(std::error_code code, const std::string& text);
  void abandon() noexcept;

 private:
  client_core(const runtime& on, handle link, rpc::hook around);
  void on_last_handle() noexcept override;
  [[nodiscard]] router& link() const noexcept { return router_.as<router>(); }

  [[nodiscard]] bool may_send(const call_operation& op) const noexcept;
  void send_queued();
  void send(call_operation& op);
  void on_sent(std::uint64_t id, bool whole);

  void cancel(call_operation& op, cancellation type);
  void note_miss(const call_operation& op);

  void on_result(call_operation& op, message&& received);
  void on_failure(call_operation& op, wire::status status, const message& received);
  void end_queued(const outcome& how);
  void end_unanswered(call_operation& op, const outcome& how, fate known);
  void let_go(call_operation& op, bool needs_message = false);
  void conclude(call_operation& op, const outcome& how);

  handle router_;
  std::chrono::milliseconds grace_;
  call_table<call_operation> sent_;
  std::array<list<call_operation>, 3> queues_;  // For room at the server: in each window, and for large calls.
  std::size_t queued_ = 0;
  std::array<std::size_t, 2> room_{wire::call_window, wire::call_window};
  std::size_t asks_ = 0;
  std::size_t unanswered_ = 0;
  std::uint64_t last_id_ = 0;
  outcome refusal_;  // What new calls get, once the server or the session takes no more.
  answer_watch answers_;
  bool served_ = false;
};

}  // namespace cofab::rpc::detail
