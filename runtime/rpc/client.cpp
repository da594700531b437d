#include <cofab/rpc/client.hpp>

#include "rpc/client_core.hpp"
#include "rpc/stream_core.hpp"
#include "support/log.hpp"
#include "support/marks.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

// The asks of large calls that wait for memory take room at the server, and must leave most of it to small calls.
constexpr std::size_t most_asks = 16;

bool is_large(const call_operation& op) noexcept { return bytes_of(op.message).size() > wire::largest_small; }

std::size_t cost_of(const call_operation& op) noexcept {
  if (!is_large(op)) return wire::call_cost(bytes_of(op.message).size());
  return wire::call_cost(wire::size_of_ask(op.message, (op.flags & wire::flag::timing) != 0));
}

std::size_t window_of(const call_operation& op) noexcept {
  return op.extras && !is_large(op) && (lends(op) || stream_of(op)) ? 1 : 0;
}

// Whether it is a large call that has not reached its server whole, and now never will.
bool was_held_back(const call_operation& op) noexcept {
  return op.unsent && (!op.sending || (op.sending->result && !op.sending->done));
}

// Withdraws a large call that has not left, which fails only while a rail holds part of it.
void take_back(const call_operation& op) {
  if (op.unsent && op.sending && !op.sending->withdrawn) op.sending->withdraw(cancellation::partial);
}

std::uint64_t nanoseconds_in(duration length) noexcept {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(std::max(length, duration::zero())).count());
}

}  // namespace

client_core::client_core(const runtime& on, handle link, rpc::hook around)
    : caller_core(link.as<router>().owner(), std::move(around)),
      router_(std::move(link)),
      grace_(*on.settings().cancel_grace) {}

handle client_core::make(const runtime& on, const session& server, rpc::hook around) {
  handle made(new client_core(on, router::of(on, server), std::move(around)));
  made.as<client_core>().link().add_client(made.as<client_core>());
  return made;
}

void client_core::on_last_handle() noexcept {
  if (link().client() == this) link().remove_client();
  delete this;
}

void client_core::submit(call_operation& op) {
  if (refusal_.code()) return end_call(op, refusal_);
  const std::size_t size = bytes_of(op.message).size();
  if (size > message_limit(link().core())) {
    const std::string text = fmt::format("a call of {} bytes is past the session's max_message_size", size);
    return end_call(op, failed(errc::message_too_large, text));
  }
  op.client = handle(this);
  op.cancel = [](operation& base, cancellation type) {
    auto& self = static_cast<call_operation&>(base);
    if (type != cancellation::total) self.client.as<client_core>().cancel(self, type);
  };
  list<call_operation>& queue = is_large(op) ? queues_.back() : queues_[window_of(op)];
  if (queue.empty() && may_send(op)) return send(op);
  queue.push_back(op);
  ++queued_;
}

bool client_core::may_send(const call_operation& op) const noexcept {
  return cost_of(op) <= room_[window_of(op)] && (asks_ < most_asks || !is_large(op));
}

void client_core::send_queued() {
  for (list<call_operation>& queue : queues_) {
    for (; !queue.empty() && may_send(queue.front()); --queued_) send(queue.pop_front());
  }
}

void client_core::send(call_operation& op) {
  sent_.add(op.id = ++last_id_, op);
  room_[window_of(op)] -= cost_of(op);
  ++unanswered_;
  wire::address(op.message, op.id, op.flags);
  const bool timed = (op.flags & wire::flag::timing) != 0;
  if (timed) {
    const time_point now = owner().now();
    wire::set_timing(op.message, {nanoseconds_in(now.time_since_epoch()), nanoseconds_in(now - op.began),
                                  nanoseconds_in(op.due - now)});
  }
  const std::span<const std::byte> bytes = bytes_of(op.message);
  op.unsent = is_large(op);
  if (op.unsent) {
    ++asks_;
    output ask = wire::ask(op.message, timed);
    wire::address(ask, op.id, op.flags & (wire::flag::stream | wire::flag::timing));
    link().send(wire::main_lane, std::move(ask));
  } else if (link().try_send(wire::main_lane, bytes)) {
    return;
  }
  const auto then = [&over = link(), id = op.id](const parcel& sent) {
    const handle client(over.client());
    if (client) client.as<client_core>().on_sent(id, sent.done);
  };
  op.sending = &link().send(op.unsent ? wire::call_lane : wire::main_lane, bytes, {}, then, op.id);
}

// A failure other than cancellation is the session's, and the router hears of it too.
void client_core::on_sent(std::uint64_t id, bool whole) {
  call_operation* const op = sent_.find(id);
  if (!op) return;
  op->sending = nullptr;
  if (op->caller == op->client) op->message = {};  // Only a channel sends one again.
  if (!whole || !std::exchange(op->unsent, false)) return;
  --asks_;
  send_queued();
}

void client_core::note_miss(const call_operation& op) {
  if (op.given_up || op.caller == op.client || !answers_.on_miss(op.began + op.waited, owner().now())) return;
  mark<"a channel's server stops answering">();
  log(log_level::info, "{} has stopped answering calls, so its channel prefers any other server",
      peer().peer_address());
}

void client_core::cancel(call_operation& op, cancellation type) {
  note_miss(op);
  if (op.id == 0) {
    --queued_;
    end_call(op, failed(cancelled()));
    return send_queued();
  }
  if (!std::exchange(op.given_up, true)) {
    // A small call has been paid for, and so goes all the same.
    if (op.sending && op.unsent) op.sending->withdraw(cancellation::terminal);
    link().send(wire::main_lane, wire::notice(wire::kind::cancel, op.id));
  }
  if (!lends(op) || was_held_back(op)) return conclude(op, failed(cancelled()));
  if (!is_final(type)) {
    if (is_terminal(type) && !op.extras->grace.pending()) op.extras->grace.expire_after(grace_);
  } else if (recall_loan(link().core(), op.id)) {
    conclude(op, failed(cancelled()));
  } else {
    link().give_up(errc::closed, "the server has not released the memory of too many cancelled calls");
  }
}

void client_core::grant_items(const call_operation& op, std::size_t bytes) {
  link().send(wire::main_lane, wire::notice(wire::kind::more, op.id, static_cast<std::uint32_t>(bytes)));
}

void client_core::on_message(const wire::header& fields, message&& received) {
  const auto status = static_cast<wire::status>(fields.word);
  if (fields.what == wire::kind::room) {
    if (fields.count > wire::call_window - room_.at(fields.word))
      protocol::refuse("it returned room that was never taken");
    room_.at(fields.word) += fields.count;
    return send_queued();
  }
  if (fields.id > last_id_) protocol::refuse("it answered a call that was never made");
  // Null for a call that has ended, as an answer can cross a cancellation.
  call_operation* const op = sent_.find(fields.id);
  // A server says that a call was cancelled or has expired without any help from its handler.
  if (fields.what == wire::kind::item || (fields.what == wire::kind::reply && status != wire::status::expired))
    answers_.on_answer(owner().recently());
  if (fields.what == wire::kind::reply || fields.what == wire::kind::released) {
    unanswered_ -= unanswered_ != 0 ? 1 : 0;
    if (!op) forget_loan(link().core(), fields.id);
  }
  if (!op) return;
  if (fields.what == wire::kind::reply)
    return status == wire::status::ok ? on_result(*op, std::move(received)) : on_failure(*op, status, received);
  if (fields.what == wire::kind::released) {
    if (!op->given_up) protocol::refuse("it released a call that was not cancelled");
    conclude(*op, failed(cancelled()));
  } else {
    if (!stream_of(*op)) protocol::refuse("it sent an item for a call that is not a stream");
    stream_of(*op)->on_item(internals::make<payload>(std::move(received), wire::header_size));
  }
}

void client_core::on_result(call_operation& op, message&& received) {
  served_ = true;
  op.reply = internals::make<payload>(std::move(received), wire::header_size);
  if (op.extras || op.sending || op.unsent) return conclude(op, {});
  sent_.erase(std::exchange(op.id, 0));
  owner().complete(op);
}

[[gnu::noinline]] void client_core::on_failure(call_operation& op, wire::status status, const message& received) {
  outcome how = decode_failure(status, received.bytes().subspan(wire::header_size));
  if (status == wire::status::other_types)
    how = failed(how.code(), fmt::format("{}; the caller has {:?}", how.message(), text_of(op.types)));
  if (status == wire::status::expired) note_miss(op);
  if (status == wire::status::stopped) return end_unanswered(op, how, fate::unknown);
  if (status != wire::status::draining) {
    served_ = true;
    return conclude(op, how);
  }
  if (!refusal_.code()) refusal_ = how;
  end_unanswered(op, how, fate::not_run);
  end_queued(how);
}

void client_core::refuse_from(std::uint64_t first) {
  refusal_ = decode_failure(wire::status::rest_refused, {});
  sent_.each(first, [this](call_operation& op) { end_unanswered(op, refusal_, fate::not_run); });
  end_queued(refusal_);
}

void client_core::fail(std::error_code code, const std::string& text) {
  const outcome how = failed(code, text);
  if (!refusal_.code()) refusal_ = how;
  sent_.each(0, [&](call_operation& op) {
    // A session that is only closing still lets the server's reads and writes through.
    if (lends(op)) peer().abort();
    take_back(op);
    end_unanswered(op, how, was_held_back(op) ? fate::not_run : fate::unknown);
  });
  end_queued(how);
}

void client_core::end_queued(const outcome& how) {
  end_awaiting_streams(how);
  for (list<call_operation>& queue : queues_) {
    for (; !queue.empty(); --queued_) end_unanswered(queue.pop_front(), how, fate::not_run);
  }
}

void client_core::end_unanswered(call_operation& op, const outcome& how, fate known) {
  const bool may_retry = !op.given_up && op.caller != op.client;
  let_go(op, may_retry);
  if (!may_retry || !op.caller.as<caller_core>().retry(op, known))
    end_call(op, op.given_up ? failed(cancelled()) : how);
}

void client_core::let_go(call_operation& op, bool needs_message) {
  sent_.erase(std::exchange(op.id, 0));
  take_back(op);
  if (std::exchange(op.unsent, false)) --asks_;
  parcel* const sending = std::exchange(op.sending, nullptr);
  // A send that is still pending can be cancelled, and it then needs the bytes after the call has ended.
  if (!sending || !sending->cancel) return;
  sending->kept = std::move(op.message);
  if (needs_message) op.message.append(bytes_of(sending->kept));
}

void client_core::conclude(call_operation& op, const outcome& how) {
  const bool asked = op.unsent;
  let_go(op);
  end_call(op, how);
  if (asked && !refusal_.code()) send_queued();
}

void client_core::abandon() noexcept {
  const auto discard = [this](call_operation& op) {
    let_go(op);
    discard_call(op);
  };
  sent_.each(0, discard);
  for (list<call_operation>& queue : queues_) {
    while (!queue.empty()) discard(queue.front());
  }
}

}  // namespace detail

client::client(const runtime& on, const session& server, const client_options& settings)
    : caller(detail::client_core::make(on, server, settings.hook)) {}

session client::peer() const { return static_cast<detail::client_core&>(core()).peer(); }

}  // namespace cofab::rpc
