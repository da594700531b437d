#include <cofab/rpc/client.hpp>

#include <algorithm>
#include <map>

#include <cofab/within.hpp>

#include "rpc/continuation.hpp"
#include "rpc/wire.hpp"
#include "session/loans.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {

/// Shared with the send and the timer, either of which may outlast the call.
struct call_progress {
  output request;
  asio::cancellation_signal send;
  asio::cancellation_signal grace;
  bool sending = false;
  bool cancelled = false;
  bool in_grace = false;
};

namespace {

class client_core final : public counted, public std::enable_shared_from_this<client_core> {
 public:
  client_core(const runtime& on, const session& server)
      : counted(loop_of(on.get_executor().context())),
        runtime_(on),
        calls_(server.lane(0)),
        control_(server.lane(wire::control_lane)),
        grace_(*on.settings().cancel_grace) {}

  handle open() {
    receive<&client_core::calls_>();
    receive<&client_core::control_>();
    self_ = shared_from_this();
    return handle(this);
  }

  [[nodiscard]] const session& peer() const noexcept { return calls_; }

  void submit(call_operation& op) {
    if (refusal_ || failure_) return conclude(op, refusal_ ? refusal_ : failure_);
    op.id = ++last_id_;
    wire::set_id(op.request, op.id);
    op.cancel = [](operation& base, cancellation type) {
      auto& self = static_cast<call_operation&>(base);
      if (type != cancellation::total) self.client.as<client_core>().cancel(self, type);
    };
    pending_.emplace_hint(pending_.end(), op.id, &op);
    output request = std::move(op.request);
    if (!calls_.try_send(bytes_of(request))) send_when_possible(op, std::move(request));
  }

  void abandon() noexcept {
    abandoned_ = true;
    for (const auto& [id, op] : std::exchange(pending_, {})) op->finish(*op, false);
  }

 private:
  void on_last_handle() noexcept override {
    const std::shared_ptr<client_core> last = std::move(self_);
    if (failure_ || abandoned_) return;
    try {
      calls_.async_close([](std::error_code) {});
    } catch (const error&) {  // The io_context is going, and has closed the session.
    }
  }

  static call_progress& progress_of(call_operation& op) {
    if (!op.progress) op.progress = std::allocate_shared<call_progress>(cached_allocator<call_progress>());
    return *op.progress;
  }

  call_operation* find(std::uint64_t id) const {
    const auto found = pending_.find(id);
    return found == pending_.end() ? nullptr : found->second;
  }

  void send_when_possible(call_operation& op, output request) {
    call_progress& progress = progress_of(op);
    progress.request = std::move(request);
    progress.sending = true;
    auto sent = [id = op.id, kept = op.progress](client_core& self, std::error_code result) {
      self.on_sent(id, *kept, result);
    };
    calls_.async_send(bytes_of(progress.request), continuation(*this, std::move(sent), progress.send.slot()));
  }

  void on_sent(std::uint64_t id, call_progress& progress, std::error_code result) {
    const std::size_t size = bytes_of(std::exchange(progress.request, {})).size();
    progress.sending = false;
    if (!result && progress.cancelled) return send_cancel(id);
    call_operation* const op = find(id);
    if (result && progress.cancelled) forget_loan(internals::core(calls_), id);
    if (!op) return;
    // After these two the server never sees the call. Any other failure is the session's, and ends the receive too.
    if (result == cancelled()) conclude(*op, cancellation_failure());
    if (result == errc::message_too_large) {
      const std::string text = fmt::format("a call of {} bytes is past the session's max_message_size", size);
      conclude(*op, std::make_exception_ptr(error(result, text)));
    }
  }

  static std::exception_ptr cancellation_failure() {
    return std::make_exception_ptr(error(cancelled(), "the call was cancelled"));
  }

  void cancel(call_operation& op, cancellation type) {
    call_progress& progress = progress_of(op);
    if (!std::exchange(progress.cancelled, true)) {
      // The server hears only of calls that reach it, which bounds what it must remember.
      if (progress.sending) {
        withdraw(progress);
      } else {
        send_cancel(op.id);
      }
    }
    if (op.lent.size() == 0) return conclude(op, cancellation_failure());
    if (type == cancellation::abandon) return recall(op, "a coroutine was destroyed while it lent memory");
    if (!is_terminal(type) || std::exchange(progress.in_grace, true)) return;
    auto expired = [id = op.id, kept = op.progress](client_core& self, std::error_code) { self.on_grace_over(id); };
    runtime_.async_sleep(grace_, continuation(*this, std::move(expired), progress.grace.slot()));
  }

  // Terminal cancellation of a message on the move could close an older peer's session.
  static void withdraw(call_progress& progress) { progress.send.emit(asio::cancellation_type::partial); }

  void send_cancel(std::uint64_t id) {
    output notice = wire::notice(wire::kind::cancel, id);
    const std::span<const std::byte> bytes = bytes_of(notice);
    if (!control_.try_send(bytes)) control_.async_send(bytes, [kept = std::move(notice)](std::error_code) {});
  }

  void on_grace_over(std::uint64_t id) {
    if (call_operation* const op = find(id))
      recall(*op, "the server did not release a cancelled call's memory within cancel_grace");
  }

  // An older server lets go only when its session ends.
  void recall(call_operation& op, const char* cause) {
    recall_loan(internals::core(calls_), op.id) ? conclude(op, cancellation_failure()) : give_up(errc::closed, cause);
  }

  template <session client_core::* Lane>
  void receive() {
    (this->*Lane).async_receive(continuation(*this, &client_core::on_received<Lane>));
  }

  template <session client_core::* Lane>
  void on_received(std::error_code result, message first) {
    constexpr bool replies = Lane == &client_core::calls_;
    if (result) {
      // The control lane may end while replies are still to be read.
      if (replies) on_receive_failed(result);
      return;
    }
    try {
      const auto take = [this](message& next) { replies ? on_reply(std::move(next)) : on_released(next); };
      take(first);
      for (unsigned count = 1; count < messages_per_turn; ++count) {
        std::optional<message> next = (this->*Lane).try_receive();
        if (!next) break;
        take(*next);
      }
    } catch (const wire::violation& cause) {
      return give_up(errc::protocol_violation, fmt::format("the server broke the RPC protocol: {}", cause.what()));
    }
    receive<Lane>();
  }

  void on_receive_failed(std::error_code result) {
    if (calls_.is_open()) return give_up(result, "a reply could not be received: " + result.message());
    fail_all(result, "the session has ended: " + calls_.close_reason());
  }

  /// Null for a call that has ended, as an answer can cross a cancellation.
  call_operation* find_answered(std::uint64_t id) const {
    if (id > last_id_) throw wire::violation("it answered a call that was never made");
    return find(id);
  }

  void on_reply(message received) {
    const wire::reply header = wire::parse_reply(received.bytes());
    if (header.outcome == wire::status::rest_refused) return refuse_from(header.id);
    call_operation* const op = find_answered(header.id);
    if (!op) return;
    auto body = internals::make<payload>(std::move(received), wire::header_size);
    if (header.outcome != wire::status::ok) {
      return conclude(*op, std::make_exception_ptr(wire::error_of(header.outcome, body.text())));
    }
    op->reply = std::move(body);
    conclude(*op, nullptr);
  }

  void refuse_from(std::uint64_t first) {
    refusal_ = std::make_exception_ptr(wire::error_of(wire::status::rest_refused, {}));
    for (auto next = pending_.lower_bound(first); next != pending_.end(); next = pending_.lower_bound(first)) {
      conclude_unanswered(*next->second, refusal_);
    }
  }

  void on_released(const message& received) {
    const std::uint64_t id = wire::parse_notice(wire::kind::released, received.bytes());
    call_operation* const op = find_answered(id);
    forget_loan(internals::core(calls_), id);
    if (!op) return;
    if (!op->progress || !op->progress->cancelled) throw wire::violation("it released a call that was not cancelled");
    conclude(*op, cancellation_failure());
  }

  void conclude(call_operation& op, std::exception_ptr failure) {
    pending_.erase(op.id);
    if (op.progress) {
      withdraw(*op.progress);
      op.progress->grace.emit(asio::cancellation_type::terminal);
    }
    op.failure = std::move(failure);
    complete(owner(), op, {});
  }

  void conclude_unanswered(call_operation& op, const std::exception_ptr& cause) {
    conclude(op, op.progress && op.progress->cancelled ? cancellation_failure() : cause);
  }

  void give_up(std::error_code code, const std::string& text) {
    log(log_level::info, "aborting the session with {}: {}", calls_.peer_address(), text);
    calls_.abort();
    fail_all(code, text);
  }

  void fail_all(std::error_code code, const std::string& text) {
    if (failure_) return;
    failure_ = std::make_exception_ptr(error(code, text));
    while (!pending_.empty()) {
      call_operation& op = *pending_.begin()->second;
      // A session that is only closing still lets the server's reads and writes through.
      if (op.lent.size() != 0) calls_.abort();
      conclude_unanswered(op, failure_);
    }
  }

  using entry = std::pair<const std::uint64_t, call_operation*>;

  runtime runtime_;
  session calls_;
  session control_;
  std::chrono::milliseconds grace_;
  std::shared_ptr<client_core> self_;  // Stands for the handles.
  std::map<std::uint64_t, call_operation*, std::less<>, cached_allocator<entry>> pending_;
  std::uint64_t last_id_ = 0;
  std::exception_ptr refusal_;  // Set once the server has said that it takes no more.
  std::exception_ptr failure_;
  bool abandoned_ = false;
};

}  // namespace

void call_operation::start() noexcept { client.as<client_core>().submit(*this); }

std::exception_ptr undecodable_result() {
  std::string text = "the result did not decode";
  try {
    throw;
  } catch (const std::exception& cause) {
    text += fmt::format(": {:?}", std::string_view(cause.what()));
  } catch (...) {  // It has no text to add.
  }
  return std::make_exception_ptr(error(errc::invalid_encoding, text));
}

}  // namespace detail

client::client(const runtime& on, const session& server)
    : core_(std::make_shared<detail::client_core>(on, server)->open()) {}

session client::peer() const { return static_cast<detail::client_core&>(core_.checked("rpc::client")).peer(); }

}  // namespace cofab::rpc
