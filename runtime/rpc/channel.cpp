#include <cofab/rpc/channel.hpp>

#include <map>

#include <cofab/detail/deadline.hpp>

#include "rpc/address_book.hpp"
#include "rpc/client_core.hpp"
#include "rpc/continuation.hpp"
#include "rpc/key_score.hpp"
#include "rpc/stream_core.hpp"
#include "support/back_off.hpp"
#include "support/log.hpp"
#include "support/marks.hpp"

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
        patience_for_keys_(*on.settings().connect_timeout / 5),
        book_(owner(), clamped(settings.lookup_interval), [this] { on_addresses_changed(); }),
        alarm_(*this) {
    if (addresses.empty()) raise(errc::invalid_address, "a channel needs at least one address");
    if (settings.max_attempts == 0) raise(errc::invalid_option, "max_attempts is 0: make it 1 or more");
    if (settings.lookup_interval.count() <= 0) raise(errc::invalid_option, "lookup_interval must be more than 0");
    book_.set(addresses);
    follow_book();
    // Otherwise every process that makes one call at a time would begin with the same server.
    turn_ = random_value<std::uint16_t>();
  }

  handle open() {
    self_ = shared_from_this();
    return handle(this);
  }

  void submit(call_operation& op) override {
    if (closed_) return end_call(op, closure());
    if (waiting_.empty()) {
      op.parked = owner().recently() - op.waited;
      if (place(op)) return;
    }
    is_shut_out() ? end_call(op, unready(errc::not_admitted)) : park(op);
  }

  void set_addresses(const std::vector<std::string>& addresses) {
    if (closed_) return;
    book_.set(addresses);
    on_addresses_changed();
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
    book_.set({});
    follow_book();
  }

  void abandon() noexcept {
    const std::shared_ptr<channel_core> keep_alive = weak_from_this().lock();
    closed_ = true;
    waiting_.splice(held_);
    while (!waiting_.empty()) discard_call(waiting_.front());
  }

 private:
  struct endpoint {
    explicit endpoint(std::string numbers) : address(std::move(numbers)), score(address) {}

    [[nodiscard]] client_core& server() const noexcept { return client.as<client_core>(); }

    std::string address;
    std::string given;  // The address that led to it. Empty once it has been removed.
    key_score score;
    handle client;
    asio::cancellation_signal dial;
    back_off pauses;
    time_point next_dial = time_point::min();
    std::optional<time_point> expected_by;  // Until then its keys wait for it. Set by its first dial.
    std::error_code trouble;                // Why the last dial failed.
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

  // The servers.

  // A removed server's calls keep its client until they have ended.
  void follow_book() {
    std::map<std::string_view, std::string_view> wanted;
    for (const address_book::entry& next : book_.entries()) {
      for (const std::string& server : next.servers) wanted.emplace(server, next.given);
    }
    std::erase_if(endpoints_, [&wanted](const std::shared_ptr<endpoint>& known) {
      const auto kept = wanted.extract(known->address);
      known->given = kept ? kept.mapped() : "";
      if (kept) return false;
      known->client = {};
      known->dial.emit(asio::cancellation_type::terminal);
      return true;
    });
    for (const auto& [server, given] : wanted)
      endpoints_.emplace_back(std::make_shared<endpoint>(std::string(server)))->given = given;
  }

  void on_addresses_changed() {
    if (closed_) return;
    follow_book();
    advance();
  }

  /// Returns whether it is up. If not, it is dialled when that is due.
  bool tend(const std::shared_ptr<endpoint>& next, time_point now) {
    if (next->client && !next->server().takes_calls()) retire(*next);
    if (!next->client && !next->dialling && next->next_dial <= now) dial(next);
    return static_cast<bool>(next->client);
  }

  // A server that has drained may have a successor on its port, so it is dialled at once, and its keys wait for that.
  void retire(endpoint& lost) {
    if (lost.server().has_been_served()) lost.pauses = {};
    const bool was_well = lost.server().has_been_served() && !lost.server().answers().is_stuck();
    lost.expected_by = was_well ? owner().now() + patience_for_keys_ : time_point::min();
    lost.client = {};
    lost.next_dial = owner().now() + (was_well ? duration::zero() : duration(lost.pauses.next()));
    book_.doubt(lost.given);
  }

  void dial(const std::shared_ptr<endpoint>& target) {
    const auto dialled = [target](channel_core& self, std::error_code result, const session& made) {
      self.on_dialled(*target, result, made);
    };
    runtime_.async_connect(target->address, continuation(*this, dialled, target->dial.slot()));
    target->dialling = true;
    if (target->expected_by) return mark<"a channel dials a server again">();
    target->expected_by = owner().now() + patience_for_keys_;
  }

  void on_dialled(endpoint& target, std::error_code result, const session& made) {
    target.dialling = false;
    if (closed_ || target.given.empty()) return;
    target.trouble = result;
    if (result) {
      log(log_level::debug, "a channel did not reach {:?}: {}", target.address, result.message());
      target.next_dial = owner().now() + target.pauses.next();
      target.expected_by = time_point::min();
      book_.doubt(target.given);
    } else {
      target.client = client_core::make(runtime_, made);
      clients_.push_back(target.server());
      if (spread_until_ <= owner().now()) spread_until_ = owner().now() + spreading_pause;
    }
    if (is_shut_out()) end_waiting(unready(errc::not_admitted));
    advance();
  }

  /// No wait will cure that. A name may have other addresses too, on which nothing listens.
  [[nodiscard]] bool is_shut_out() const {
    const auto has_failed = [](const auto& next) { return next->trouble && !next->dialling; };
    const auto refuses = [this](const address_book::entry& given) {
      return std::ranges::any_of(endpoints_, [&given](const auto& next) {
        return next->trouble == errc::not_admitted && std::ranges::binary_search(given.servers, next->address);
      });
    };
    return !endpoints_.empty() && std::ranges::all_of(endpoints_, has_failed) &&
           std::ranges::all_of(book_.entries(), refuses);
  }

  // The choice among them.

  /// Gives the call to a server, or holds it for one that is expected. Returns false if none is up or expected.
  bool place(call_operation& op) {
    const time_point now = owner().recently();
    book_.look_up_if_due(now);
    const std::string* const key = op.extras && op.extras->options.key ? &*op.extras->options.key : nullptr;
    const endpoint* const best = choose(op, key, now);
    const time_point awaited = !key ? time_point::min() : hold_until(op, best);
    if (awaited > now) {
      hold(op, awaited);
      return true;
    }
    if (!best) return false;
    if (answer_watch& answers = best->server().answers();
        answers.is_stuck() && answers.wants_probe(now, has_deadline(op))) {
      mark<"a channel probes a server that had stopped answering">();
      answers.on_probe(now);
    }
    op.unlink();
    op.waited = now - op.parked;
    best->server().submit(op);
    return true;
  }

  /// The one that has the key, or else the least busy. One that is stuck is chosen only for a probe, or for lack of any
  /// other. For a key, it may be one that is not up yet.
  const endpoint* choose(const call_operation& op, const std::string* key, time_point now) {
    enum standing : std::uint8_t { down, left_out, usable, to_be_probed };
    const endpoint* best = nullptr;
    std::pair<standing, std::uint64_t> highest{down, UINT64_MAX};
    ++turn_;
    for (std::size_t count = 0; count < endpoints_.size(); ++count) {
      const std::shared_ptr<endpoint>& next = endpoints_[(turn_ + count) % endpoints_.size()];
      standing its = usable;
      if (!tend(next, now)) {
        if (!key || std::min(next->expected_by.value_or(now), end_of_patience(op)) <= now) continue;
      } else if (const answer_watch& answers = next->server().answers(); answers.is_stuck()) {
        its = !answers.wants_probe(now, has_deadline(op)) ? left_out : key ? usable : to_be_probed;
      }
      const std::pair rank(its, key ? next->score(*key) : ~std::uint64_t{next->server().load()});
      if (rank <= highest) continue;
      highest = rank;
      best = next.get();
    }
    return best;
  }

  static bool has_deadline(const call_operation& op) noexcept { return op.due != time_point::max(); }

  /// A call keeps half of its time for another server than its key's.
  [[nodiscard]] time_point end_of_patience(const call_operation& op) const noexcept {
    return op.parked + ((std::min(op.due, limit_of(op)) - op.parked) / 2);
  }

  /// A name that has had no answer yet may stand for the key's server.
  [[nodiscard]] time_point hold_until(const call_operation& op, const endpoint* best) const noexcept {
    const time_point dialled = best && !best->client ? *best->expected_by : time_point::min();
    return std::min(std::max(dialled, book_.unanswered_since() + patience_for_keys_), end_of_patience(op));
  }

  // The calls that wait.

  void keep(call_operation& op, list<call_operation>& among) {
    op.client = {};
    op.cancel = [](operation& base, cancellation type) {
      auto& self = static_cast<call_operation&>(base);
      auto& channel = self.caller.as<channel_core>();
      if (type == cancellation::total) return;
      end_call(self, channel.unready(cancelled()));
      if (channel.waiting_.empty() && channel.held_.empty()) channel.alarm_.stop();
    };
    among.push_back(op);
  }

  void park(call_operation& op) {
    op.parked = owner().now() - op.waited;
    keep(op, waiting_);
    alarm_.expire_after({});
  }

  void hold(call_operation& op, time_point until) {
    keep(op, held_);
    wake_by(std::min(until, next_attempt()));
  }

  void wake_by(time_point when) {
    if (when != time_point::max() && (!alarm_.pending() || alarm_.expiry() > when)) alarm_.expire_at(when);
  }

  [[nodiscard]] time_point next_attempt() const noexcept {
    time_point next = book_.next_lookup();
    for (const auto& down : endpoints_) next = down->client || down->dialling ? next : std::min(next, down->next_dial);
    return next;
  }

  [[nodiscard]] time_point limit_of(const call_operation& op) const noexcept {
    if (settings_.max_wait) return op.parked + clamped(*settings_.max_wait);
    return has_deadline(op) ? time_point::max() : op.parked + peer_timeout_;
  }

  void advance() {
    const time_point now = owner().now();
    alarm_.stop();
    held_.splice(waiting_);  // They came first.
    waiting_.splice(held_);
    if (waiting_.empty()) return;
    const bool several = &waiting_.front() != &waiting_.back();
    if (several && now < spread_until_ && std::ranges::any_of(endpoints_, &endpoint::dialling))
      return alarm_.expire_at(spread_until_);
    while (!waiting_.empty() && place(waiting_.front())) {
    }
    time_point next = time_point::max();
    for (auto each = waiting_.begin(); each != waiting_.end() && next == time_point::max();) {
      call_operation& op = *each;
      ++each;
      limit_of(op) <= now ? end_call(op, unready({})) : static_cast<void>(next = limit_of(op));
    }
    // With nothing else to wait for, the alarm is still how the calls hear of the io_context's end.
    if (!waiting_.empty()) wake_by(std::min({next, next_attempt(), now + peer_timeout_}));
  }

  /// Without a code, it has that of a dial or a lookup.
  [[nodiscard]] outcome unready(std::error_code code) const {
    std::string text = "no server was ready for the call";
    const auto add = [&](const std::string& which, std::error_code trouble, const char* otherwise) {
      text += fmt::format("; {}: {}", which, trouble ? trouble.message() : otherwise);
      code = code ? code : trouble;
    };
    for (const auto& next : endpoints_) {
      const std::string given = fmt::format("{:?}", next->given);
      add(next->given == next->address ? given : given + " at " + next->address, next->trouble,
          next->client ? "up" : "connecting");
    }
    for (const address_book::entry& next : book_.entries()) {
      if (next.servers.empty()) add(fmt::format("{:?}", next.given), next.trouble, "being looked up");
    }
    if (book_.entries().empty()) text += "; the channel has no addresses";
    return failed(code ? code : errc::timed_out, std::move(text));
  }

  void end_waiting(const outcome& how) {
    waiting_.splice(held_);
    while (!waiting_.empty()) end_call(waiting_.front(), how);
    alarm_.stop();
  }

  runtime runtime_;
  channel_options settings_;
  std::chrono::milliseconds peer_timeout_;
  std::chrono::milliseconds patience_for_keys_;
  std::shared_ptr<channel_core> self_;  // Stands for the handles.
  address_book book_;
  std::vector<std::shared_ptr<endpoint>> endpoints_;
  list<client_core> clients_;     // The retired too.
  list<call_operation> waiting_;  // For any server.
  list<call_operation> held_;     // For the server that has their key.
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

void channel::set_addresses(const std::vector<std::string>& addresses) const {
  static_cast<detail::channel_core&>(core()).set_addresses(addresses);
}

void channel::close() const { static_cast<detail::channel_core&>(core()).close(); }

}  // namespace cofab::rpc
