// The operations with the default token, compiled once for every program.
#include <cofab/mesh.hpp>
#include <cofab/pool.hpp>
#include <cofab/rpc.hpp>
#include <cofab/stream.hpp>
#include <cofab/within.hpp>

#include "session/session_core.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

using byte_span = std::span<const std::byte>;
using connecting = yielding_session<connect_operation>;

template <class State, class Token = default_token, class... Args>
auto through_loop(loop& owner, Token token, Args&&... args) {
  return initiate_with<State, Token>(owner, token, std::forward<Args>(args)...);
}

// A coroutine that ends without ever having waited reports that only later, by a post. If it is one side of an `||`,
// the other could win meanwhile, and the message would be dropped. So a coroutine that can be cancelled goes through
// the loop once, and an idle handler in its slot then says that it has.
asio::awaitable<message> receive_what_is_there(loop& owner, handle session, unsigned lane) {
  asio::cancellation_slot slot = (co_await asio::this_coro::cancellation_state).slot();
  const bool may_be_racing = slot.is_connected() && !slot.has_handler();
  message ready;
  if (may_be_racing || !receive_now(session, lane, ready)) {
    ready = co_await through_loop<receive_operation>(owner, {}, std::move(session), lane);
    if (slot.is_connected()) slot.assign([](asio::cancellation_type /*type*/) {});
  }
  co_return ready;
}

template <class Token>
asio::awaitable<session> connect_or_explain(loop& owner, Token token, std::shared_ptr<runtime_core> runtime,
                                            std::string address) {
  std::string cause;
  auto attempt = through_loop<connecting>(owner, token, std::move(runtime), address, &cause);
  try {
    co_return co_await std::move(attempt);
  } catch (const asio_exception& failure) {
    if (failure.code() == asio::error::operation_aborted) throw;
    const std::string meaning = failure.code().message();
    const std::string words = cause.empty() || cause == meaning ? meaning : fmt::format("{} ({})", meaning, cause);
    throw error(failure.code(), fmt::format("cannot connect to {:?}: {}", address.substr(0, 300), words));
  }
}

}  // namespace

// A send or receive that finishes at once costs a coroutine frame, and not also a handler and a trip through the loop.

template <>
asio::awaitable<void> compiled<send_operation, handle, unsigned, byte_span>::start(loop& owner, handle session,
                                                                                   unsigned lane, byte_span bytes) {
  if (!send_now(session, lane, bytes))
    co_await through_loop<send_operation>(owner, {}, std::move(session), lane, bytes);
}

template <>
asio::awaitable<message> compiled<receive_operation, handle, unsigned>::start(loop& owner, handle session,
                                                                              unsigned lane) {
  if (session.as<session_core>().has_message(lane)) return receive_what_is_there(owner, std::move(session), lane);
  return through_loop<receive_operation>(owner, {}, std::move(session), lane);
}

template <class State, class... Args>
awaitable_of<State> compiled<State, Args...>::start(loop& owner, Args... args) {
  if constexpr (std::same_as<State, connecting>) {
    return connect_or_explain(owner, default_token(), std::move(args)...);
  } else {
    return through_loop<State>(owner, {}, std::move(args)...);
  }
}

template <class State, class... Args>
awaitable_of<State> compiled<State, Args...>::start_within(loop& owner, time_limit limit, Args... args) {
  const within_token<default_token> token(limit, {});
  if constexpr (std::same_as<State, connecting>) {
    return connect_or_explain(owner, token, std::move(args)...);
  } else {
    return through_loop<State>(owner, token, std::move(args)...);
  }
}

template struct compiled<send_operation, handle, unsigned, byte_span>;
template struct compiled<owning_send<std::string>, handle, unsigned, std::string>;
template struct compiled<owning_send<std::vector<std::byte>>, handle, unsigned, std::vector<std::byte>>;
template struct compiled<region_send, handle, unsigned, region>;
template struct compiled<gather_send_operation, handle, unsigned, gather_send_operation::part_list>;
template struct compiled<receive_operation, handle, unsigned>;
template struct compiled<region_receive, handle, unsigned, region>;
template struct compiled<wait_readable_operation, handle, unsigned>;
template struct compiled<single_transfer, handle, unsigned, direction, region, remote_region>;
template struct compiled<batch_transfer, handle, unsigned, direction, std::vector<transfer>, std::optional<byte_span>>;
template struct compiled<owning_batch<std::string>, handle, unsigned, std::vector<transfer>, std::string>;
template struct compiled<owning_batch<std::vector<std::byte>>, handle, unsigned, std::vector<transfer>,
                         std::vector<std::byte>>;
template struct compiled<atomic_operation, handle, remote_region, atomic_kind, std::uint64_t, std::uint64_t>;
template struct compiled<close_operation, handle, bool>;
template struct compiled<stream_operation, handle, buffer_list, bool>;
template struct compiled<yielding_session<accept_operation>, handle>;
template struct compiled<connecting, std::shared_ptr<runtime_core>, std::string>;
template struct compiled<sleep_operation, std::shared_ptr<runtime_core>, duration>;
template struct compiled<ready_operation, std::shared_ptr<runtime_core>, region>;
template struct compiled<acquire_operation, std::reference_wrapper<loop>, std::shared_ptr<pool_core>>;
template struct compiled<mesh_ready_operation, handle>;
template struct compiled<yielding_session<mesh_peer_operation>, handle, unsigned>;
template struct compiled<mesh_event_operation, handle>;
template struct compiled<collective_operation, handle>;
template struct compiled<gather_operation, handle, std::vector<std::byte>>;
template struct compiled<broadcast_operation, handle, unsigned, std::vector<region>>;
template struct compiled<mesh_close_operation, handle>;
template struct compiled<rpc::detail::drain_operation, handle>;
template struct compiled<rpc::detail::draining_operation, std::reference_wrapper<loop>,
                         std::shared_ptr<rpc::detail::server_core>>;
template struct compiled<rpc::detail::next_operation, handle, bool>;
template struct compiled<with_sink<rpc::detail::next_operation>, result_sink, handle, bool>;
template struct compiled<with_sink<rpc::detail::call_operation>, result_sink, handle, rpc::detail::request>;
template struct compiled<rpc::detail::yield_operation, handle, rpc::output, byte_span>;
template struct compiled<rpc::detail::loan_operation, handle, direction, std::vector<rpc::transfer>>;

}  // namespace cofab::detail
