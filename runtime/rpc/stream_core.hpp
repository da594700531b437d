#pragma once

#include <deque>

#include "rpc/caller_core.hpp"

namespace cofab::rpc::detail {

/// A reader's state: its call, and the items that have come.
class stream_core final : public counted {
 public:
  stream_core(const handle& caller, request what);
  void start() noexcept { call_.start(); }

  /// Throws a violation.
  void on_item(payload item);
  [[nodiscard]] bool has_begun() const noexcept { return begun_; }

  void submit(next_operation& op);
  /// Drops the items, and cancels the call. Unless it was over and read, it then ends with `how`.
  void stop(cancellation type, const outcome& how);

  [[nodiscard]] bool is_over() const noexcept { return over_; }
  [[nodiscard]] const outcome& ending() const noexcept { return ending_; }
  [[nodiscard]] const payload& result() const noexcept { return call_.reply; }

 private:
  void on_last_handle() noexcept override;
  void on_call_over() noexcept;
  void deliver();
  void claim(next_operation& op) noexcept;
  void cancel(next_operation& op, cancellation type);

  std::shared_ptr<loop> loop_;  // Outlives the caller, which is let go of when the call ends.
  call_operation call_;
  std::deque<payload> items_;
  std::size_t promised_ = 0;  // Of those, to operations whose handlers are queued.
  list<next_operation> waiting_;
  list<next_operation> closing_;
  std::size_t unread_ = 0;  // Of the window: what `items_` take, and
  std::size_t read_ = 0;    // what has yet to be returned.
  outcome ending_;
  bool begun_ = false;
  bool over_ = false;
};

}  // namespace cofab::rpc::detail
