// The server's side of one session.
#include <cofab/within.hpp>

#include "rpc/server_core.hpp"
#include "support/log.hpp"

namespace cofab::rpc::detail {
namespace {

// A client that does not read what it is sent is not listened to either, and holds up nobody else.
constexpr std::size_t max_unsent = 16;
// More calls than a session's window holds.
constexpr std::size_t max_cancelled_early = 32768;

}  // namespace

connection::connection(server_core& server, const session& client)
    : server_(server.shared_from_this()), calls_(client.lane(0)), control_(client.lane(wire::control_lane)) {}

void connection::open() {
  // No handler runs inside `serve`.
  receiving_calls_ = true;
  calls_.async_receive(continuation(*this, &connection::on_call_received));
  take_cancellations();
  place_ = server_->join(*this);
}

void connection::abandon() noexcept { server_->abandon(); }

void connection::take_calls() {
  const time_point limit = server_->now() + time_per_turn;
  for (unsigned count = 1; !closed_ && !receiving_calls_ && !held_ && unsent_replies_ < max_unsent; ++count) {
    const bool in_share = count == 1 || (count < messages_per_turn && server_->now() < limit);
    std::optional<message> next = in_share || server_->draining() ? calls_.try_receive() : std::nullopt;
    if (next) {
      offer(std::move(*next));
    } else {
      receiving_calls_ = true;
      calls_.async_receive(continuation(*this, &connection::on_call_received));
    }
  }
}

void connection::on_call_received(std::error_code result, message request) {
  receiving_calls_ = false;
  if (closed_) return;
  if (result) return calls_.is_open() ? give_up("a call could not be received: " + result.message()) : close(false);
  offer(std::move(request));
  take_calls();
}

void connection::offer(message request) {
  if (!server_->must_wait()) return admit(std::move(request));
  held_ = std::move(request);
  server_->wait_for_room(*this);
}

void connection::resume() {
  admit(*std::exchange(held_, std::nullopt));
  take_calls();
}

void connection::admit(message request) {
  take_arrived_cancellations();  // This call's may be among them.
  if (closed_) return;
  wire::call parsed;
  try {
    parsed = wire::parse_call(request.bytes());
    if (parsed.id <= last_id_) throw wire::violation("its calls' numbers do not rise");
  } catch (const wire::violation& cause) {
    return give_up(fmt::format("the client broke the RPC protocol: {}", cause.what()));
  }
  const std::uint64_t id = last_id_ = parsed.id;
  if (!cancelled_early_.empty()) {
    const bool cancelled = cancelled_early_.contains(id);
    cancelled_early_.erase(cancelled_early_.begin(), cancelled_early_.upper_bound(id));
    if (cancelled) return;
  }
  if (server_->draining()) return send_reply(id, wire::failure(id, wire::status::draining, {}));
  method* const target = server_->find(parsed.method);
  if (!target) return send_reply(id, wire::failure(id, wire::status::unknown_method, parsed.method));
  handle call(new served_call(*this, *target, std::move(request), std::move(parsed)));
  running_.emplace_hint(running_.end(), id, &call.as<served_call>());
  server_->run(std::move(call));
}

void connection::send_reply(std::uint64_t id, output reply) {
  const std::span<const std::byte> bytes = bytes_of(reply);
  if (closed_ || calls_.try_send(bytes)) return;
  ++unsent_replies_;
  auto sent = [id, kept = std::move(reply)](connection& self, std::error_code result) {
    --self.unsent_replies_;
    if (result == errc::message_too_large) {
      // Without text, which fits wherever the call did.
      self.send_reply(id, wire::failure(id, wire::status::result_too_large, {}));
    } else if (result) {
      self.close(false);
    }
    self.take_calls();
  };
  calls_.async_send(bytes, continuation(*this, std::move(sent)));
}

void connection::take_cancellations() {
  if (closed_ || unsent_notices_ >= max_unsent || std::exchange(receiving_cancellations_, true)) return;
  control_.async_receive(continuation(*this, &connection::on_cancel_received));
}

void connection::on_cancel_received(std::error_code result, message notice) {
  receiving_cancellations_ = false;
  if (closed_) return;
  if (result) return close(false);
  obey(notice);
  take_cancellations();
}

void connection::take_arrived_cancellations() {
  while (!closed_ && unsent_notices_ < max_unsent) {
    const std::optional<message> notice = control_.try_receive();
    if (!notice) return;
    obey(*notice);
  }
}

void connection::obey(const message& notice) {
  try {
    cancel(wire::parse_notice(wire::kind::cancel, notice.bytes()));
  } catch (const wire::violation& cause) {
    give_up(fmt::format("the client broke the RPC protocol: {}", cause.what()));
  }
}

void connection::cancel(std::uint64_t id) {
  if (const auto found = running_.find(id); found != running_.end()) return found->second->cancel();
  if (id > last_id_) {
    if (cancelled_early_.size() == max_cancelled_early) throw wire::violation("it cancels calls that it never made");
    cancelled_early_.insert(id);
  }
  send_released(id);
}

void connection::send_released(std::uint64_t id) {
  output notice = wire::notice(wire::kind::released, id);
  const std::span<const std::byte> bytes = bytes_of(notice);
  if (closed_ || control_.try_send(bytes)) return;
  ++unsent_notices_;
  auto sent = [kept = std::move(notice)](connection& self, std::error_code result) {
    --self.unsent_notices_;
    result ? self.close(false) : self.take_cancellations();
  };
  control_.async_send(bytes, continuation(*this, std::move(sent)));
}

void connection::give_up(std::string_view reason) {
  log(log_level::info, "aborting the session with {}: {}", calls_.peer_address(), reason);
  calls_.abort();
  close(false);
}

void connection::close(bool hurried) {
  if (server_->draining()) send_reply(last_id_ + 1, wire::failure(last_id_ + 1, wire::status::rest_refused, {}));
  if (hurried) calls_.async_close(within(duration::zero(), [](std::error_code) {}));
  if (std::exchange(closed_, true)) return;
  unlink();
  held_.reset();
  calls_.async_close(continuation(*this, [](connection& self, std::error_code) { self.server_->leave(self.place_); }));
  // Cancelling can run a handler's own code, which may end any of the calls.
  for (auto next = running_.begin(); next != running_.end();) {
    const auto [id, call] = *next;
    call->cancel();
    next = running_.upper_bound(id);
  }
}

}  // namespace cofab::rpc::detail
