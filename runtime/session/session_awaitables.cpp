// A session's sends and receives with the default token. One that finishes at once costs a coroutine frame, and not
// also a handler and a trip through the loop.
#include <cofab/session.hpp>

#include "session/session_core.hpp"

namespace cofab::detail {
namespace {

template <class State, class... Args>
auto through_loop(handle session, Args... args) {
  default_token token;
  const initiation<State> start{&session.as<counted>().owner()};
  return asio::async_initiate<default_token, typename State::signature>(start, token, std::move(session), args...);
}

asio::awaitable<message> receive_what_is_there(handle session, unsigned lane) {
  message ready;
  if (!receive_now(session, lane, ready)) ready = co_await through_loop<receive_operation>(std::move(session), lane);
  co_return ready;
}

}  // namespace

asio::awaitable<void> in_place<default_token, send_operation>::make(loop& /*owner*/, handle session, unsigned lane,
                                                                    std::span<const std::byte> bytes) {
  if (!send_now(session, lane, bytes)) co_await through_loop<send_operation>(std::move(session), lane, bytes);
}

asio::awaitable<message> in_place<default_token, receive_operation>::make(loop& /*owner*/, const handle& session,
                                                                          unsigned lane) {
  if (session.as<session_core>().has_message(lane)) return receive_what_is_there(session, lane);
  return through_loop<receive_operation>(session, lane);
}

}  // namespace cofab::detail
