#include <cofab/rpc/channel.hpp>

#include <deque>

#include <cofab/detail/deadline.hpp>

#include "link/address.hpp"
#include "rpc/client_core.hpp"
#include "rpc/continuation.hpp"
#include "rpc/stream_core.hpp"
#include "support/back_off.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

// How long calls that have been waiting hold out for the other servers once one is up, so that it does not get them
// all.
constexpr std::chrono::milliseconds spreading_pause{5};

class channel_core final : public caller_core, public std::enable_shared_from_this<channel_core> {
 public:
  channel_core(const runtime& on, const std::vector<std::string>& addresses, const channel_options& settings)
      : caller_core(loop_of(on.get_executor().context()), settings.hook),
        runtime_(on),
        settings_(settings),
        peer_timeout_(*on.settings().peer_timeout),
        alarm_(*this) {
    if (addresses.empty()) raise(errc::invalid_address, "a channel needs at least one address");
    if (settings.max_attempts == 0) raise(errc::invalid_option, "max_attempts is 0: make it 1 or more");
    for (const std::string& address : addresses) {
      (void)split_address(address);
      endpoints_.emplace_back().address = address;
    }
    // Otherwise every process that makes one call at a time would begin with the same server.
    turn_ = random_value<std::uint16_t>();
  }

  handle open() {
    self_ = shared_from_this();
    return handle(this);
  }

  void submit(call_operation& op) override {
    if (closed_) return end_call(op, closure());
    if (client_core* const chosen = waiting_.empty() ? choose() : nullptr) return chosen->submit(op);
    is_shut_out() ? end_call(op, unready(errc::not_admitted)) : park(op);
  }

  bool retry(call_operation& op, fate known) override {
    if (closed_) return false;
    if (known == fate::unknown) {
      if (!may_repeat(op) || ++op.attempts >= settings_.max_attempts) return false;
      op.waited = {};
    }
    park(op);
    return true;
  }

  [[nodiscard]] std::vector<session> peers() {
    std::vector<session> open;
    for (const client_core& next : clients_) {
      if (next.peer().is_open()) open.push_back(next.peer());
    }
    return open;
  }

  [[nodiscard]] bool takes_calls() const noexcept override { return !closed_; }

  void close() {
    if (std::exchange(closed_, true)) return;
    end_awaiting_streams(closure());
    end_waiting(closure());
    while (!clients_.empty()) {
      const handle client(&clients_.pop_front());
      client.as<client_core>().fail(errc::closed, closure().message());
    }
    for (endpoint& next : endpoints_) {
      next.client = {};
      next.dial.emit(asio::cancellation_type::terminal);
    }
  }

  void abandon() noexcept {
    const std::shared_ptr<channel_core> keep_alive = weak_from_this().lock();
    closed_ = true;
    while (!waiting_.empty()) discard_call(waiting_.front());
  }

 private:
  struct endpoint {
    std::string address;
    handle client;
    asio::cancellation_signal dial;
    back_off pauses;
    time_point next_dial = time_point::min();
    std::error_code trouble;  // Why the last dial failed.
    bool dialling = false;
  };

  /// Runs while calls wait.
  class alarm final : public timer {
   public:
    explicit alarm(channel_core& of) noexcept : timer(of.owner()), channel_(of) {}

   private:
    // At the program's end it stays pending, since only `on_abandoned` will let go of the calls.
    void on_expiry() override { owner().winding_down() ? expire_after(channel_.peer_timeout_) : channel_.advance(); }
    void on_abandoned() override { channel_.abandon(); }
    channel_core& channel_;
  };

  static outcome closure() { return failed(errc::closed, "the channel has been closed"); }

  void on_last_handle() noexcept override {
    const std::shared_ptr<channel_core> last = std::move(self_);
    close();
  }

  [[nodiscard]] bool may_repeat(const call_operation& op) const {
    if (stream_of(op) && stream_of(op)->has_begun()) return false;
    return op.repeats == repeat::safe || std::ranges::count(settings_.safe_to_repeat, wire::method_of(op.message)) != 0;
  }

  /// The least busy of those that are up, if any is. It dials those that are due.
  client_core* choose() {
    client_core* best = nullptr;
    ++turn_;
    for (std::size_t count = 0; count < endpoints_.size(); ++count) {
      endpoint& next = endpoints_[(turn_ + count) % endpoints_.size()];
      if (next.client && !next.client.as<client_core>().takes_calls()) retire(next);
      if (!next.client) {
        if (!next.dialling && next.next_dial <= owner().recently()) dial(next);
      } else if (auto& client = next.client.as<client_core>(); !best || client.load() < best->load()) {
        best = &client;
      }
    }
    return best;
  }

  // Its calls keep the client until they have ended.
  void retire(endpoint& lost) {
    if (lost.client.as<client_core>().has_been_served()) lost.pauses = {};
    lost.client = {};
    lost.next_dial = owner().now() + lost.pauses.next();
  }

  void dial(endpoint& target) {
    const auto dialled = [&target](channel_core& self, std::error_code result, const session& made) {
      self.on_dialled(target, result, made);
    };
    runtime_.async_connect(target.address, continuation(*this, dialled, target.dial.slot()));
    target.dialling = true;
  }

  void on_dialled(endpoint& target, std::error_code result, const session& made) {
    target.dialling = false;
    if (closed_) return;
    target.trouble = result;
    if (result) {
      log(log_level::debug, "a channel did not reach {:?}: {}", target.address, result.message());
      target.next_dial = owner().now() + target.pauses.next();
    } else {
      target.client = client_core::make(runtime_, made);
      clients_.push_back(target.client.as<client_core>());
      if (spread_until_ <= owner().now()) spread_until_ = owner().now() + spreading_pause;
    }
    if (is_shut_out()) end_waiting(unready(errc::not_admitted));
    advance();
  }

  /// No wait will cure that.
  [[nodiscard]] bool is_shut_out() const {
    return std::ranges::all_of(
        endpoints_, [](const endpoint& next) { return next.trouble == errc::not_admitted && !next.dialling; });
  }

  void park(call_operation& op) {
    op.client = {};
    op.parked = owner().now() - op.waited;
    op.cancel = [](operation& base, cancellation type) {
      auto& self = static_cast<call_operation&>(base);
      auto& channel = self.caller.as<channel_core>();
      if (type == cancellation::total) return;
      end_call(self, channel.unready(cancelled()));
      if (channel.waiting_.empty()) channel.alarm_.stop();
    };
    waiting_.push_back(op);
    alarm_.expire_after({});
  }

  [[nodiscard]] time_point limit_of(const call_operation& op) const noexcept {
    if (settings_.max_wait) return op.parked + clamped(*settings_.max_wait);
    return op.due == time_point::max() ? op.parked + peer_timeout_ : time_point::max();
  }

  void advance() {
    const time_point now = owner().now();
    time_point next = time_point::max();
    const bool several = !waiting_.empty() && &waiting_.front() != &waiting_.back();
    if (several && now < spread_until_ && std::ranges::any_of(endpoints_, &endpoint::dialling))
      return alarm_.expire_at(spread_until_);
    while (client_core* const chosen = waiting_.empty() ? nullptr : choose()) {
      waiting_.front().waited = now - waiting_.front().parked;
      chosen->submit(waiting_.pop_front());
    }
    for (auto each = waiting_.begin(); each != waiting_.end() && next == time_point::max();) {
      call_operation& op = *each;
      ++each;
      limit_of(op) <= now ? end_call(op, unready({})) : static_cast<void>(next = limit_of(op));
    }
    for (const endpoint& down : endpoints_) next = down.dialling ? next : std::min(next, down.next_dial);
    waiting_.empty() || next == time_point::max() ? alarm_.stop() : alarm_.expire_at(next);
  }

  /// Without a code, it has that of a dial.
  [[nodiscard]] outcome unready(std::error_code code) const {
    std::string text = "no server was ready for the call";
    for (const endpoint& next : endpoints_) {
      text += fmt::format("; {:?}: {}", next.address, next.trouble ? next.trouble.message() : "connecting");
      code = code ? code : next.trouble;
    }
    return failed(code ? code : errc::timed_out, std::move(text));
  }

  void end_waiting(const outcome& how) {
    while (!waiting_.empty()) end_call(waiting_.front(), how);
    alarm_.stop();
  }

  runtime runtime_;
  channel_options settings_;
  std::chrono::milliseconds peer_timeout_;
  std::shared_ptr<channel_core> self_;  // Stands for the handles.
  std::deque<endpoint> endpoints_;
  list<client_core> clients_;  // The retired too.
  list<call_operation> waiting_;
  alarm alarm_;
  time_point spread_until_ = time_point::min();
  std::size_t turn_ = 0;
  bool closed_ = false;
};

}  // namespace
}  // namespace detail

channel::channel(const runtime& on, const std::vector<std::string>& addresses, const channel_options& settings)
    : caller(std::make_shared<detail::channel_core>(on, addresses, settings)->open()) {}

std::vector<session> channel::peers() const { return static_cast<detail::channel_core&>(core()).peers(); }

void channel::close() const { static_cast<detail::channel_core&>(core()).close(); }

}  // namespace cofab::rpc
