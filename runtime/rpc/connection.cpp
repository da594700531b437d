// The server's side of one session, and of each of its calls.
#include <cofab/within.hpp>

#include "rpc/server_core.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

// A client that does not read what it is sent is not listened to either, and holds up nobody else.
constexpr std::size_t max_unsent = 16;
// More calls than a session's window holds.
constexpr std::size_t max_cancelled_early = 32768;
// What the fabric holds cannot be recalled, so a cancellation waits for no more than this of each batch.
constexpr std::size_t portion_bytes = std::size_t{4} << 20U;
constexpr std::size_t portion_entries = 1024;

struct discard_operation {
  void operator()(operation* op) const noexcept { op->finish(*op, false); }
};

// Never terminal, which would close the session if the portion outlasted cancel_grace.
void stop(loan_operation& op) {
  op.stopped = true;
  op.portion.emit(asio::cancellation_type::partial);
}

served_call& state_of(const handle& call) { return static_cast<served_call&>(call.checked("rpc::call")); }

}  // namespace

// connection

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
  for (unsigned count = 1; !closed_ && !receiving_calls_ && !held_ && unsent_replies_ < max_unsent; ++count) {
    std::optional<message> next =
        count < messages_per_turn || server_->draining() ? calls_.try_receive() : std::nullopt;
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
  const std::span<const std::byte> bytes = reply.bytes();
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
  try {
    cancel(wire::parse_notice(wire::kind::cancel, notice.bytes()));
  } catch (const wire::violation& cause) {
    return give_up(fmt::format("the client broke the RPC protocol: {}", cause.what()));
  }
  take_cancellations();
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
  const std::span<const std::byte> bytes = notice.bytes();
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

// served_call

served_call::served_call(connection& from, method& target, message request, wire::call parsed)
    : invocation(from.server().owner()),
      connection_(from.shared_from_this()),
      peer_(from.peer()),
      method_(target),
      request_(std::move(request)),
      id_(parsed.id),
      pieces_(std::move(parsed.pieces)) {
  argument = parsed.argument;
  reply = wire::begin_reply(id_);
}

served_call::~served_call() {
  if (connection_) connection_->forget(id_);
}

method* served_call::begin_handler(asio::cancellation_signal& signal) noexcept {
  if (cancelled_) return nullptr;
  handler_ = &signal;
  return &method_;
}

void served_call::fail(std::string_view text) {
  reply = wire::failure(id_, decoded ? wire::status::failed : wire::status::invalid_argument, text);
}

void served_call::end_handler() {
  handler_ = nullptr;
  returned_ = true;
  settle();
}

void served_call::cancel() {
  if (std::exchange(cancelled_, true)) return;
  const handle keep_alive(this);
  for (loan_operation& op : moving_) stop(op);
  if (handler_) handler_->emit(asio::cancellation_type::terminal);
  settle();
}

// A reply and a release both tell the caller that its memory is its own again. The release does not wait for the
// handler, which can start nothing more.
void served_call::settle() {
  if (!moving_.empty() || !connection_) return;
  if (cancelled_ && !std::exchange(released_, true)) connection_->send_released(id_);
  if (!returned_) return;
  const std::shared_ptr<connection> from = std::move(connection_);
  if (!cancelled_) from->send_reply(id_, std::move(reply));
  from->forget(id_);
  from->server().on_call_over();
}

std::error_code served_call::check(const transfer& entry) const noexcept {
  if (!entry.local) return errc::null_handle;
  if (entry.piece >= pieces_.size()) return errc::out_of_range;
  const std::size_t size = pieces_[entry.piece].size();
  if (entry.offset > size || entry.local.size() > size - entry.offset) return errc::out_of_range;
  return {};
}

void served_call::submit(loan_operation& op) {
  if (cancelled_ || returned_) return complete(owner(), op, cancelled());
  for (const transfer& entry : op.entries) {
    if (const std::error_code refusal = check(entry)) return complete(owner(), op, refusal);
  }
  op.cancel = [](operation& base, cancellation /*type*/) { stop(static_cast<loan_operation&>(base)); };
  moving_.push_back(op);
  move_portion(op);
}

std::vector<cofab::transfer> served_call::next_portion(loan_operation& op) const {
  std::vector<cofab::transfer> portion;
  portion.reserve(std::min(op.entries.size() - op.next_entry, portion_entries));
  std::size_t room = portion_bytes;
  while (op.next_entry < op.entries.size() && room != 0 && portion.size() < portion_entries) {
    const transfer& entry = op.entries[op.next_entry];
    const std::size_t size = std::min(entry.local.size() - op.next_byte, room);
    portion.emplace_back(entry.local.slice(op.next_byte, size),
                         pieces_[entry.piece].slice(entry.offset + op.next_byte, size));
    room -= size;
    op.next_byte += size;
    if (op.next_byte == entry.local.size()) {
      ++op.next_entry;
      op.next_byte = 0;
    }
  }
  return portion;
}

void served_call::move_portion(loan_operation& op) {
  auto moved = [this, owned = std::unique_ptr<loan_operation, discard_operation>(&op)](connection& /*from*/,
                                                                                       std::error_code result) mutable {
    on_portion_moved(*owned.release(), result);
  };
  continuation then(*connection_, std::move(moved), op.portion.slot());
  if (op.way == direction::write) {
    peer_.async_write_batch(next_portion(op), std::move(then));
  } else {
    peer_.async_read_batch(next_portion(op), std::move(then));
  }
}

void served_call::on_portion_moved(loan_operation& op, std::error_code result) {
  if (!result && op.next_entry != op.entries.size()) {
    if (!op.stopped) return move_portion(op);
    result = cancelled();
  }
  complete(owner(), op, result);
  settle();
}

void loan_operation::start() noexcept { call.as<served_call>().submit(*this); }

}  // namespace detail

session call::peer() const { return detail::state_of(state_).peer(); }

std::size_t call::pieces() const { return detail::state_of(state_).pieces().size(); }

std::size_t call::piece_size(std::size_t piece) const {
  const std::vector<remote_region>& lent = detail::state_of(state_).pieces();
  if (piece >= lent.size()) {
    detail::raise(errc::out_of_range, "there is no lent piece {}: the caller lent {}", piece, lent.size());
  }
  return lent[piece].size();
}

}  // namespace cofab::rpc
