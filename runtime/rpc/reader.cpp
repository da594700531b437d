#include "rpc/client_core.hpp"
#include "rpc/stream_core.hpp"
#include "support/log.hpp"

namespace cofab::rpc::detail {
namespace {

stream_core& stream_in(const handle& reader) { return static_cast<stream_core&>(reader.checked("rpc::reader")); }

std::size_t cost_of(const payload& item) noexcept { return wire::item_cost(wire::header_size + item.size()); }

}  // namespace

stream_core::stream_core(const handle& caller, request what)
    : counted(caller.as<counted>().owner()), loop_(owner().shared_from_this()), call_(caller, std::move(what)) {
  call_.flags = wire::flag::stream;
  call_.extras->stream = this;
  call_.finish = [](operation& base, bool invoke) {
    stream_core& self = *stream_of(static_cast<call_operation&>(base));
    const handle keep_alive(&self);
    self.on_call_over();
    if (invoke) return self.deliver();
    for (list<next_operation>* const pending : {&self.waiting_, &self.closing_}) {
      while (!pending->empty()) pending->front().finish(pending->front(), false);
    }
  };
}

void stream_core::on_last_handle() noexcept {
  if (!over_) {
    stop(cancellation::abandon, failed(cancelled()));
    call_.unlink();
    on_call_over();
  }
  delete this;
}

void stream_core::on_call_over() noexcept {
  over_ = true;
  if (ending_.code() && call_.result != errc::timed_out) {
    call_.result = ending_.code();
    call_.trouble = internals::core(ending_);
  }
  ending_ = call_.conclude();
  call_.extras.reset();
  call_.client = {};
  call_.caller = {};
}

void stream_core::on_item(payload item) {
  if (unread_ + read_ >= wire::item_window) protocol::refuse("it sent items past a stream's window");
  begun_ = true;
  if (ending_.code()) return;
  unread_ += cost_of(item);
  items_.push_back(std::move(item));
  deliver();
}

void stream_core::submit(next_operation& op) {
  if (op.closes) {
    closing_.push_back(op);
    stop(cancellation::terminal, failed(cancelled()));
    return deliver();
  }
  op.cancel = [](operation& base, cancellation type) {
    auto& self = static_cast<next_operation&>(base);
    self.stream.as<stream_core>().cancel(self, type);
  };
  waiting_.push_back(op);
  deliver();
}

void stream_core::cancel(next_operation& op, cancellation type) {
  if (std::exchange(op.claim, nullptr)) --promised_;
  // Whoever gives up on a stream that lends will reuse its memory.
  if (is_terminal(type) && lends(call_)) {
    waiting_.push_back(op);
    return stop(type, failed(cancelled()));
  }
  owner().complete(op, cancelled());
  deliver();
}

void stream_core::stop(cancellation type, const outcome& how) {
  if (!ending_.code() && (!over_ || !items_.empty() || how.code() != cancelled())) ending_ = how;
  items_.resize(promised_);
  if (call_.cancel) call_.cancel(call_, type);
}

void stream_core::claim(next_operation& op) noexcept {
  const std::size_t cost = cost_of(op.item.emplace(std::move(items_.front())));
  items_.pop_front();
  --promised_;
  unread_ -= cost;
  read_ += cost;
  if (read_ >= wire::item_window / 4 && call_.id != 0)
    call_.client.as<client_core>().grant_items(call_, std::exchange(read_, 0));
  deliver();
}

void stream_core::deliver() {
  for (; !waiting_.empty() && promised_ < items_.size(); ++promised_) {
    complete_unclaimed(owner(), waiting_.front(), [](operation& base) noexcept {
      auto& self = static_cast<next_operation&>(base);
      self.stream.as<stream_core>().claim(self);
    });
  }
  if (!over_) return;
  while (items_.empty() && !waiting_.empty()) owner().complete(waiting_.front(), ending_.code());
  while (!closing_.empty()) owner().complete(closing_.front(), {});
}

handle open_stream(const handle& caller, request what) {
  (void)executor_of(caller.as<counted>().owner());  // Throws once the io_context is gone.
  handle made(new stream_core(caller, std::move(what)));
  made.as<stream_core>().start();
  return made;
}

const payload& stream_result(const handle& stream) {
  const stream_core& state = stream_in(stream);
  if (!state.is_over()) raise(errc::invalid_argument, "this stream has not ended: read until async_next gives nothing");
  if (!state.ending()) std::rethrow_exception(state.ending().exception());
  return state.result();
}

outcome stream_outcome(const handle& stream) { return stream_in(stream).ending(); }

void next_operation::start() noexcept { stream.as<stream_core>().submit(*this); }

std::exception_ptr next_operation::exception() const {
  const outcome& ending = stream.as<stream_core>().ending();
  return (result == ending.code() ? ending : failed(result)).exception();
}

std::exception_ptr next_operation::reject_item() const {
  const outcome how = undecodable("item");
  stream.as<stream_core>().stop(cancellation::overdue, how);
  return how.exception();
}

}  // namespace cofab::rpc::detail
