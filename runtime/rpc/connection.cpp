#include "rpc/connection.hpp"

#include "rpc/observation.hpp"

namespace cofab::rpc::detail {

void connection::join(server_core& server) {
  place_ = server.join(*this);
  server_ = server.shared_from_this();
  keep_link_ = handle(&link_);
  server.count_waiting(0, queued_);
  // No handler runs inside `serve`.
  closed_ ? leave_if_done() : on_room_freed();
}

void connection::on_message(const wire::header& fields, message&& received) {
  if (closed_) return;
  if (fields.what == wire::kind::cancel) return on_cancel(fields.id);
  if (fields.what != wire::kind::more) return on_call(fields, std::move(received));
  if (served_call* const call = calls_.find(fields.id)) call->grant_items(fields.count);
}

void connection::on_call(const wire::header& fields, message&& received) {
  if (received.size() > wire::largest_small) {
    if (fields.what == wire::kind::ask) protocol::refuse("it sent an ask that is too long");
    served_call* const admitted = calls_.find(fields.id);
    // It may have been cancelled or refused meanwhile, or the session's end has let it through the gate.
    if (!admitted || admitted->now() != served_call::stage::admitted) return;
    admitted->on_body(fields, std::move(received));
    waiting_.push_front(*admitted);
    return server_->on_room_freed();
  }
  if (fields.id <= last_id_) protocol::refuse("its calls' numbers do not rise");
  last_id_ = fields.id;
  if (server_ && server_->may_answer_at_once() && answer_at_once(fields, received)) return;
  served_call& call = *new served_call(*this, fields, std::move(received));
  if (fields.what == wire::kind::ask) link_.look_at_large_calls();
  if (server_ && server_->draining()) return call.refuse(wire::status::draining);
  waiting_.push_back(call);
}

// Such a call is over before anything else can happen, so it needs no record, no queue and no memory set aside. It gets
// those only if it throws, or its reply cannot leave now.
bool connection::answer_at_once(const wire::header& fields, message& received) {
  const bool is_bare = fields.what == wire::kind::call && fields.count == 0 &&
                       !(fields.flags & (wire::flag::stream | wire::flag::metadata));
  if (!is_bare || queued_ != 0 || unsent_main_ + unsent_side_ != 0) return false;
  const wire::call parsed = wire::parse_call(fields, received.bytes());
  served_method& method = server_->find(parsed.method);
  if (!method.is_light() || ((fields.flags & wire::flag::types) && method.has_other_types(parsed.types))) return false;
  const bool is_timed = (fields.flags & wire::flag::timing) != 0;
  const time_point began = is_timed ? link_.owner().now() : link_.owner().recently();
  if (is_timed && deadline_of(parsed.timing, began) <= began) return false;
  quota& shares = server_->shares();
  if (shares.is_full() || !shares.has_place(share_, server_->sessions()) ||
      shares.memory() + received.size() > shares.max_memory() || !shares.secure_place())
    return false;

  shares.take_place(share_, false);
  call_bytes current{parsed.argument, wire::begin_reply(fields.id)};
  std::exception_ptr thrown;
  try {
    static_cast<function_procedure&>(*method.handler).run(current);
  } catch (...) {
    thrown = std::current_exception();
  }
  if (thrown || !link_.try_send(wire::main_lane, bytes_of(current.reply))) {
    (new served_call(*this, fields, std::move(received)))->take_over(method, std::move(current), thrown);
    return true;
  }
  shares.leave_place(share_, false);
  const time_point now = server_->read_clock();
  if (is_timed) method.note_run(now - began);
  count_call(method.stats, now - link_.owner().recently(), true);
  free_window({0, wire::call_cost(received.size())});
  if (server_->draining() || closed_) on_room_freed();
  return true;
}

// The offer of a call that has ended waits for its client to withdraw it. A whole call waits while its ask is in line,
// or has yet to come; otherwise it is read, if only to be dropped.
bool connection::holds_back(std::uint64_t tag, std::size_t size, bool whole) const noexcept {
  const served_call* const call = calls_.find(tag);
  if (!whole) return !call || call->now() != served_call::stage::admitted || call->request_size() != size;
  return call ? call->now() == served_call::stage::asked : tag > last_id_ && !closed_;
}

void connection::add(served_call& call, served_call::window_cost cost) {
  window& used = windows_.at(cost.window);
  if (used.queued + used.freed + cost.bytes > wire::call_window) protocol::refuse("it sent calls past its window");
  calls_.add(call.id(), call);
  used.queued += cost.bytes;
  ++queued_;
  if (server_) server_->count_waiting(0, 1);
}

void connection::on_cancel(std::uint64_t id) {
  if (served_call* const call = calls_.find(id)) return call->cancel(served_call::stop::by_caller);
  // Otherwise it has had its one answer.
  if (id > last_id_) protocol::refuse("it cancels calls that it never made");
}

void connection::run_calls() {
  if (!is_served()) return;
  if (has_waiting()) server_->line_up(*this);
  server_->run_calls();
}

bool connection::has_waiting() const noexcept {
  return !waiting_.empty() || !asked_.empty() || !needing_memory_.empty() || !lingering_.empty();
}

list<served_call>* connection::obstacle_for(served_call& call, const list<served_call>& queue) {
  const bool is_ask = call.now() == served_call::stage::asked;
  list<served_call>& like_it = is_ask ? asked_ : lingering_;
  const bool overtakes = &queue == &waiting_ && !like_it.empty();
  if (call.lingers() && (overtakes || !server_->shares().may_linger(share_))) return &like_it;
  if (call.reserve_memory()) return nullptr;
  return is_ask ? &asked_ : &needing_memory_;
}

handle connection::start_call() {
  if (share_.starved) server_->shares().set_waiting_for_memory(share_, false);
  for (list<served_call>* const queue : {&asked_, &needing_memory_, &lingering_, &waiting_}) {
    while (!queue->empty() && unsent_main_ < most_unsent && server_->shares().has_place(share_, server_->sessions())) {
      served_call& call = queue->front();
      if (call.refuse_if_hopeless(server_->waiting() > 1)) continue;
      list<served_call>* const aside = obstacle_for(call, *queue);
      if (aside == queue) break;
      if (aside) {
        aside->push_back(call);
      } else if (!server_->shares().secure_place()) {
        return {};
      } else if (call.now() == served_call::stage::asked) {
        call.admit();
      } else {
        return call.start();
      }
    }
  }
  return {};
}

void connection::refuse_waiting() {
  calls_.each(0, [](served_call& call) {
    if (call.now() < served_call::stage::running) call.refuse(wire::status::draining);
  });
}

void connection::on_left_queues(served_call::window_cost cost) {
  windows_[cost.window].queued -= cost.bytes;
  --queued_;
  if (server_) server_->count_waiting(1, 0);
  if (server_ && share_.starved && asked_.empty() && needing_memory_.empty()) {
    server_->shares().set_waiting_for_memory(share_, false);
    if (allowance* const shared = server_->shares().in_group()) shared->wake_the_others();
  }
  free_window(cost);
}

void connection::free_window(served_call::window_cost cost) {
  windows_[cost.window].freed += cost.bytes;
  if (windows_[cost.window].freed >= wire::call_window / 4) return_room();
}

void connection::return_room() {
  for (std::size_t index = 0; index < windows_.size() && unsent_main_ < most_unsent && !closed_; ++index) {
    if (windows_[index].freed < wire::call_window / 4) continue;
    send(wire::room(index, std::exchange(windows_[index].freed, 0)));
  }
}

void connection::on_room_freed() {
  if (!server_) return;
  if (has_waiting()) server_->line_up(*this);
  server_->on_room_freed();
  leave_if_done();
}

void connection::send(output message) {
  if (!link_.try_send(wire::main_lane, bytes_of(message)))
    send_counted(wire::main_lane, std::move(message), [](std::error_code /*result*/) {});
}

void connection::on_unsent(unsigned lane, std::size_t charged) noexcept {
  ++(lane == wire::main_lane ? unsent_main_ : unsent_side_);
  if (charged == 0) return;
  recharge(0, charged);
  unsent_bytes_ += charged;
  server_->unsent_bytes += charged;
}

void connection::on_sent(unsigned lane, std::size_t charged, std::error_code result) {
  --(lane == wire::main_lane ? unsent_main_ : unsent_side_);
  if (charged != 0) {
    recharge(charged, 0);
    unsent_bytes_ -= charged;
    server_->unsent_bytes -= charged;
  }
  if (result && result != cancelled()) close(false);
  return_room();
  on_room_freed();
}

void connection::close(bool hurried) {
  const bool first = !std::exchange(closed_, true);
  ++closings_;
  if (first) refuse_waiting();
  if (first && server_ && server_->draining()) send(wire::failure(last_id_ + 1, wire::status::rest_refused, {}));
  if (server_ && !link_.client() && (first || hurried)) {
    ++closings_;
    link_.close(hurried, [this] {
      --closings_;
      leave_if_done();
    });
  }
  unlink();
  // Cancelling can run a handler's own code, which may end any of the calls.
  if (first) calls_.each(0, [](served_call& call) { call.cancel(served_call::stop::by_closing); });
  --closings_;
  leave_if_done();
}

// Not at once, since the server may be going through its connections.
void connection::leave_if_done() {
  if (!closed_ || !server_ || closings_ != 0 || share_.handlers != 0 || unsent_main_ + unsent_side_ != 0) return;
  if (std::exchange(leaving_, true)) return;
  link_.after({}, [this] {
    assert(unsent_bytes_ == 0 && share_.memory == decltype(share_.memory)());
    if (const std::shared_ptr<server_core> last = std::move(server_)) last->leave(place_);
    keep_link_ = {};
  });
}

void connection::abandon() noexcept {
  closed_ = true;
  unlink();
  calls_.each(0, [](served_call& call) { call.abandon(); });
  if (const std::shared_ptr<server_core> last = std::move(server_)) last->abandon();
  keep_link_ = {};
}

}  // namespace cofab::rpc::detail
