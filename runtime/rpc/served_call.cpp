// The server's side of one call, and its reads and writes of what was lent.
#include "rpc/server_core.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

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
    auto& self = static_cast<loan_operation&>(base);
    stop(self);
    if (type == cancellation::abandon) self.call.as<served_call>().peer().abort();
  };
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
