// A call from its arrival to its answer. What its handler does through `rpc::call` is in served_call_operations.cpp.
#include "rpc/connection.hpp"
#include "rpc/observation.hpp"

namespace cofab::rpc::detail {
namespace {

// Replies that one session may be owed at once, however large max_memory is.
constexpr std::size_t most_expected = std::size_t{128} << 20U;
// What a reply needs to reach its caller in time, beyond its handler's run.
constexpr std::chrono::milliseconds way_back{5};

}  // namespace

served_call::served_call(connection& from, const wire::header& fields, message request)
    : invocation(from.link().owner()),
      router_(&from.link()),
      from_(from),
      arrived_(owner().recently()),
      timer_(owner(), *this),
      stage_(fields.what == wire::kind::ask ? stage::asked : stage::waiting) {
  parse(fields, std::move(request));
  window_cost_ = {stage_ == stage::waiting && lingers() ? 1U : 0U, wire::call_cost(request_.size())};
  from_.add(*this, window_cost_);
  self_ = handle(this);
}

served_call::~served_call() { from_.forget(id()); }

void served_call::parse(const wire::header& fields, message request) {
  parsed_ = wire::parse_call(fields, request.bytes());
  request_ = std::move(request);
  request_size_ = fields.what == wire::kind::ask ? parsed_.asked_size : request_.size();
  argument = parsed_.argument;
  if (!(parsed_.flags & wire::flag::timing) || stage_ == stage::admitted) return;  // Its ask had the timing.
  due_ = from_.deadline_of(parsed_.timing, owner().now());
}

std::optional<time_point> served_call::deadline() const noexcept {
  return due_ == time_point::max() ? std::nullopt : std::optional(due_);
}

server_core& served_call::server() const noexcept { return from_.server(); }

bool served_method::has_other_types(const wire::types& theirs) const noexcept {
  const auto differ = [](std::uint32_t hash, const description* ours) {
    return hash != 0 && ours && hash != ours->hash;
  };
  const signature& ours = handler->types;
  return differ(theirs.argument, ours.argument) || differ(theirs.result, ours.result) || differ(theirs.item, ours.item);
}

bool served_call::refuse_if_hopeless(bool others_wait) {
  if (!method_) method_ = &server().find(parsed_.method);
  if (!method_->handler) {
    refuse(wire::status::unknown_method, parsed_.method);
  } else if (method_->has_other_types(parsed_.types)) {
    refuse(wire::status::other_types, fmt::format("{}: {}", parsed_.method, text_of(method_->handler->types)));
  } else if (request_size_ > server().shares().max_memory() ||
             (stage_ == stage::asked && request_size_ > receive_room(from_.link().core()))) {
    refuse(wire::status::call_too_large,
           fmt::format("its {} bytes are past the server's max_memory or max_received_bytes", request_size_));
  } else if (due_ != time_point::max()) {
    // Under overload the oldest call has always nearly run out of time, and running each would answer none.
    started_ = owner().now();
    const duration left = due_ - started_;
    const duration whole = duration_from(parsed_.timing.waited) + duration_from(parsed_.timing.left);
    const bool doomed =
        others_wait && left < whole / 2 && left < method_->typical_run + std::min<duration>(whole / 4, way_back);
    if (left > duration::zero() && !doomed) return false;
    server().count_expired();
    refuse(wire::status::expired);
  } else {
    return false;
  }
  return true;
}

void served_call::refuse(wire::status status, std::string_view text) {
  end_unstarted(wire::failure(id(), status, text));
}

void served_call::end_unstarted(output answer) {
  const handle last = std::move(self_);
  unlink();
  if (from_.has_server()) {
    count_call((method_ ? *method_ : server().find(parsed_.method)).stats, owner().recently() - arrived_, false);
  }
  from_.forget(id());
  from_.send(std::move(answer));
  from_.on_left_queues(window_cost_);
  if (stage_ < stage::waiting) from_.link().look_at_large_calls();
  if (charged_ == 0) return;
  if (stage_ == stage::admitted) server().shares().leave_place(from_.share(), true);
  recharge(0);
  from_.on_room_freed();
}

void served_call::abandon() noexcept {
  const handle last = self_ ? std::move(self_) : handle(this);
  timer_.stop();
  stopped_ = stop::by_closing;
  if (sending_) std::exchange(sending_, nullptr)->withdraw(cancellation::abandon);
  while (!items_.empty()) items_.front().finish(items_.front(), false);
}

served_method::group& served_call::group() const noexcept {
  return method_->groups[request_size_ > wire::largest_small ? 1 : 0];
}

// A reply takes the place of its request, but items do not.
std::size_t served_call::memory_needed() const noexcept {
  const std::size_t request = request_size_ + (parsed_.pieces.size() * sizeof(remote_region));
  const std::optional<std::size_t>& fixed = method_->handler->result_size;
  const std::size_t needed = is_stream() ? request + std::max(group().forecast.size(), item_bytes_)
                                         : std::max(request, fixed.value_or(group().forecast.size()));
  return std::min(needed, server().shares().max_memory());
}

void served_call::recharge(std::size_t amount) noexcept {
  const auto large_part = [](std::size_t bytes) { return bytes > quota::largest_small ? bytes : 0; };
  if (is_stream()) from_.streamed += large_part(amount) - large_part(charged_);
  from_.recharge(std::exchange(charged_, amount), amount);
}

bool served_call::may_expect(std::size_t amount) const noexcept {
  const bool is_forecast = !is_stream() && amount > std::max(request_size_, quota::largest_small);
  if (is_forecast && from_.owed() != 0 && from_.owed() + amount > most_expected) return false;
  return server().shares().secure_memory(from_.share(), amount);
}

// A session with nothing unsent is not held to its share, since it has nothing of its own to wait for.
bool served_call::must_pause() const noexcept {
  if (stopped_ != stop::none || !may_pause() || server().unsent_bytes <= quota::largest_small) return false;
  const std::size_t feared = group().largest_lately;
  if (feared <= std::max(charged_, quota::largest_small)) return false;
  const quota& shares = server().shares();
  return from_.is_behind() ? !shares.has_memory(from_.share(), feared)
                           : shares.memory() - charged_ + feared > shares.max_memory();
}

void served_call::revise() noexcept {
  const std::size_t needed = memory_needed();
  const std::size_t certain = std::min(needed, request_size_ + item_bytes_);
  recharge(needed <= charged_ || may_expect(needed) ? needed : std::max(charged_, certain));
}

void served_method::group::revise() noexcept {
  if (!forecast.take_revision()) return;
  for (served_call& next : running) next.revise();
}

void served_call::measure(std::size_t size) noexcept {
  const time_point now = owner().recently();
  std::size_t& largest = group().largest_lately;
  largest = server().unsent_bytes > quota::largest_small ? std::max(largest, size) : size;
  // An idle stream has shown that its items are rare, so its age says nothing of when the next will come.
  group().forecast.measure(server().forecasting(), size, is_stream() ? duration() : now - started_, now);
  group().revise();
}

bool served_call::reserve_memory() {
  if (is_stream() || !method_->handler->result_size) {
    group().forecast.update(server().forecasting(), !group().running.empty(), owner().recently());
    group().revise();
  }
  const std::size_t needed = memory_needed();
  if (charged_ != 0) {  // It was let in when it was admitted.
    revise();
    return true;
  }
  // A session that has yet to take large replies gains nothing by a forecast that has faded.
  if (!(from_.is_behind() && (group().forecast.has_faded() || must_pause())) && may_expect(needed)) {
    recharge(needed);
    return true;
  }
  if (needed > quota::largest_small) server().shares().set_waiting_for_memory(from_.share(), true);
  server().look_again_within(server().forecasting().interval / 4);
  return false;
}

void served_call::admit() {
  stage_ = stage::admitted;
  server().shares().take_place(from_.share(), true);
  unlink();
  timer_.expire_after(server().time_to_send());
  from_.link().look_at_large_calls();
}

void served_call::on_body(const wire::header& fields, message request) {
  assert(stage_ == stage::admitted);
  if (request.size() != request_size_) protocol::refuse("it sent a call of another size than it had asked to");
  parse(fields, std::move(request));
  if (parsed_.method != method_->stats.name) protocol::refuse("it sent another call than it had asked to");
  timer_.stop();
  server().shares().leave_place(from_.share(), true);
  stage_ = stage::waiting;
}

void served_call::on_timer() {
  if (stage_ != stage::admitted) return cancel(stop::by_deadline);
  // Its turn may be behind other large calls, whose own progress the session watches.
  if (is_fetching_call(from_.link().core())) return timer_.expire_after(server().time_to_send());
  refuse(wire::status::expired, "the call was not sent when it was admitted");
}

void served_call::enter_running() {
  stage_ = stage::running;
  if (due_ == time_point::max()) started_ = owner().recently();
  group().running.push_back(*this);
  from_.on_left_queues(window_cost_);
}

handle served_call::start() {
  server().shares().take_place(from_.share(), lingers());
  enter_running();
  return std::move(self_);
}

void served_call::take_over(served_method& method, call_bytes done, const std::exception_ptr& thrown) {
  const handle last = std::move(self_);
  method_ = &method;
  started_ = arrived_;
  enter_running();
  static_cast<call_bytes&>(*this) = std::move(done);
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (...) {
    fail();
  }
  end_handler();
}

procedure* served_call::begin_handler(asio::cancellation_signal* signal, asio::cancellation_slot awaits_in) {
  if (stopped_ != stop::none) return nullptr;
  reply = wire::begin_reply(id());
  if (!parsed_.metadata.empty()) metadata_ = wire::parse_metadata(parsed_.metadata);
  if (due_ != time_point::max()) timer_.expire_at(due_);
  if (const hook& around = server().hook()) {
    decoded = true;  // What it throws is not the argument's fault.
    after_ = around({call_info::side::handler, parsed_.method, metadata_, deadline()});
    decoded = false;
  }
  handler_ = signal;
  slot_ = awaits_in;
  return stopped_ == stop::none ? method_->handler.get() : nullptr;
}

void served_call::fail() {
  outcome_ = thrown_by_handler();
  // The handler has most likely thrown because its caller has gone, which is nothing to log.
  if (stopped_ != stop::none || !peer().is_open()) {
    reply = answer_for(stop::by_closing);
    return;
  }
  if (refused_item_size_ != 0 && outcome_.cause() == errc::message_too_large)
    return reply_too_large("an item", refused_item_size_);
  // cofab's own words about an argument say nothing of the server.
  const bool is_ours = !decoded && outcome_.cause().category() == error_category();
  const outcome told = is_ours ? outcome_ : disclosed(outcome_, method_->stats.name, peer().peer_address());
  reply = decoded ? encode_failure(id(), told) : wire::failure(id(), wire::status::invalid_argument, told.text());
  if (!decoded) outcome_ = failed(errc::invalid_encoding, outcome_.text());
}

void served_call::end_handler() {
  handler_ = nullptr;
  stage_ = stage::returned;
  settle();
}

output served_call::answer_for(stop why) const {
  if (why == stop::by_caller) return wire::notice(wire::kind::released, id());
  return wire::failure(id(), why == stop::by_deadline ? wire::status::expired : wire::status::stopped, {});
}

void served_call::cancel(stop why) {
  if (stage_ < stage::running) {
    if (due_ <= owner().recently() && from_.has_server()) server().count_expired();
    return why == stop::by_caller ? end_unstarted(answer_for(why)) : refuse(wire::status::draining);
  }
  if (stage_ == stage::over) {
    if (sending_ && why == stop::by_caller) sending_->withdraw(cancellation::terminal);
    return;
  }
  if (stopped_ != stop::none) return;
  stopped_ = why;
  const handle keep_alive(this);
  stop_operations();
  if (handler_) handler_->emit(asio::cancellation_type::terminal);
  server().look_at_gates();
  settle();
}

// Any answer tells the caller that its memory is its own again. That of a stopped call does not wait for the handler,
// which can start nothing more.
void served_call::settle() {
  if (!moving_.empty() || stage_ == stage::over) return;
  if (stopped_ != stop::none && !std::exchange(answered_, true)) from_.send(answer_for(stopped_));
  if (stage_ != stage::returned || !items_.empty()) return;
  stage_ = stage::over;
  timer_.stop();
  unlink();
  recharge(0);
  request_ = {};
  server().shares().leave_place(from_.share(), lingers());
  if (stopped_ == stop::none) {
    send_reply();
  } else {
    outcome_ = failed(stopped_ == stop::by_deadline ? errc::timed_out : cancelled());
  }
  if (!sending_) from_.forget(id());
  const time_point now = server().read_clock();
  if (due_ != time_point::max()) method_->note_run(now - started_);
  count_call(method_->stats, now - arrived_, static_cast<bool>(outcome_));
  run_after(after_, outcome_);
  from_.on_room_freed();
}

void served_call::reply_too_large(std::string_view what, std::size_t size) {
  const std::size_t of_session = message_limit(from_.link().core());
  const std::size_t of_server = server().shares().max_memory();
  const std::string text =
      fmt::format("{} takes {} bytes, and {} is {}: split it, have memory lent, or raise that limit", what, size,
                  of_server < of_session ? "the server's max_memory" : "the session's max_message_size",
                  std::min(of_server, of_session));
  outcome_ = failed(errc::message_too_large, text);
  reply = wire::failure(id(), wire::status::result_too_large, text.substr(0, of_session - wire::header_size));
}

void served_call::send_reply() {
  const std::size_t size = bytes_of(reply).size();
  const bool fits = size <= std::min(message_limit(from_.link().core()),
                                     std::max(server().shares().max_memory(), wire::largest_small));
  if (outcome_ && fits) measure(size);
  if (!fits) reply_too_large("the result", size);
  if (bytes_of(reply).size() <= wire::largest_small) return from_.send(std::move(reply));
  sending_ = from_.send_counted(wire::side_lane, std::move(reply), [this, kept = handle(this)](std::error_code result) {
    sending_ = nullptr;
    from_.forget(id());
    if (result == cancelled()) from_.send(answer_for(stop::by_caller));
  });
}

}  // namespace cofab::rpc::detail
