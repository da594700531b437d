// The server's side of one call, and its reads and writes of what was lent.
#include "rpc/server_core.hpp"
#include "session/loans.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

// A batch is checked and sliced in portions, so that a long one does not hold up the loop.
constexpr std::size_t portion_entries = 1024;

struct discard_operation {
  void operator()(operation* op) const noexcept { op->finish(*op, false); }
};

void stop(loan_operation& op, cancellation type = cancellation::terminal) {
  op.stopped = true;
  op.portion.emit(static_cast<asio::cancellation_type>(type));
}

served_call& state_of(const handle& call) { return static_cast<served_call&>(call.checked("rpc::call")); }

}  // namespace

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
  op.cancel = [](operation& base, cancellation type) {
    // An abandoned portion's handler would be dropped, and the call must hear of its end.
    stop(static_cast<loan_operation&>(base), is_final(type) ? cancellation::overdue : cancellation::terminal);
  };
  moving_.push_back(op);
  move_portion(op);
}

std::vector<cofab::transfer> served_call::next_portion(loan_operation& op) const {
  std::vector<cofab::transfer> portion;
  portion.reserve(std::min(op.entries.size() - op.next_entry, portion_entries));
  while (op.next_entry < op.entries.size() && portion.size() < portion_entries) {
    const transfer& entry = op.entries[op.next_entry++];
    portion.emplace_back(entry.local, pieces_[entry.piece].slice(entry.offset, entry.local.size()));
  }
  return portion;
}

void served_call::move_portion(loan_operation& op) {
  auto moved = [this, owned = std::unique_ptr<loan_operation, discard_operation>(&op)](connection& /*from*/,
                                                                                       std::error_code result) mutable {
    on_portion_moved(*owned.release(), result);
  };
  continuation then(*connection_, std::move(moved), op.portion.slot());
  initiate<loan_transfer, decltype(then)>(owner(), then, internals::core(peer_), op.way, next_portion(op), id_);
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
