// The Asio side of server_group::async_drain, which may start on any thread.
#pragma once

#include <functional>

#include <cofab/detail/posted_handler.hpp>
#include <cofab/rpc/server.hpp>

namespace cofab::rpc::detail {

struct server_set;

/// Returns what cancels the wait.
std::function<void()> start_drain(const server_set& servers, std::unique_ptr<remote_waiter> waiter,
                                  asio::cancellation_slot awaited_in);

struct group_drain_initiation {
  std::shared_ptr<const server_set> servers;
  asio::any_io_executor home;

  template <class Handler>
  [[nodiscard]] auto executor_for(const Handler& handler) const {
    return asio::get_associated_executor(handler, home);
  }

  template <class Handler>
  void operator()(Handler&& handler) const {
    asio::cancellation_slot slot = asio::get_associated_cancellation_slot(handler);
    // The slot is filled first: once the draining starts, the handler may run on another thread.
    const auto cancel = std::make_shared<std::function<void()>>();
    if (slot.is_connected()) slot.assign([cancel](asio::cancellation_type /*type*/) { (*cancel)(); });
    const asio::cancellation_slot awaited_in = outermost_slot(handler);
    *cancel = start_drain(*servers,
                          std::make_unique<posted_handler<std::decay_t<Handler>>>(std::forward<Handler>(handler), home),
                          awaited_in);
  }
};

}  // namespace cofab::rpc::detail
