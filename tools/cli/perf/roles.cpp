#include "cli/perf/roles.hpp"

#include <atomic>
#include <csignal>
#include <mutex>
#include <stdexcept>

#include <fmt/format.h>

#include "cli/failure_text.hpp"
#include "cli/perf/test_end.hpp"
#include "cli/perf/tests.hpp"

namespace cofab::cli::perf {
namespace {

/// Notes how late a timer of 1 ms is, again and again, for as long as the histogram lives.
void time_timers(const runtime& fabric, const std::weak_ptr<measure::histogram>& into) {
  constexpr std::chrono::milliseconds period{1};
  fabric.async_sleep(period, [fabric, into, due = fabric.now() + period](std::error_code failure) {
    const auto lateness = into.lock();
    if (failure || !lateness) return;
    lateness->add(fabric.now() - due);
    time_timers(fabric, into);
  });
}

/// Bounds the wait for an answer, which a program that is not `cofab perf` would never send.
constexpr std::chrono::seconds answer_limit{30};

/// Has the client's threads start each round together, and adds up their results.
class team {
 public:
  team(std::size_t threads, report& results) : threads_(threads), results_(results) {}

  void begin(venue where) {
    const std::scoped_lock lock(mutex_);
    where.threads = threads_;
    results_.begin(std::move(where));
  }

  /// Returns the round that the caller is about to start.
  std::size_t arrive() { return arrivals_++ / threads_; }
  [[nodiscard]] bool all_reached(std::size_t round) const { return arrivals_ / threads_ > round; }

  void add(const result& part) {
    const std::scoped_lock lock(mutex_);
    if (parts_++ % threads_ == 0) {
      total_ = part;
    } else {
      total_.merge(part);
    }
    if (parts_ % threads_ == 0) results_.add(total_);
  }

 private:
  std::size_t threads_;
  report& results_;
  std::atomic<std::size_t> arrivals_ = 0;
  std::mutex mutex_;
  std::size_t parts_ = 0;
  result total_;
};

class client {
 public:
  client(const runtime& fabric, const agenda& work, team& all, bool leads)
      : fabric_(fabric), work_(work), team_(all), leads_(leads) {}

  asio::awaitable<void> run(std::string address) {
    peer_ = co_await fabric_.async_connect(address);  // Its failure names the address.
    const char* step = "cannot open the idle sessions to";
    try {
      // The last is the one that is measured, as a runtime may favour its first.
      while (idle_.size() < work_.idle_sessions) {
        session next = co_await fabric_.async_connect(address);
        idle_.push_back(std::exchange(peer_, std::move(next)));
      }
      step = "the test failed with";
      if (leads_) team_.begin(describe_venue());
      for (const plan& wanted : work_.plans) {
        const result measured = co_await run_plan(wanted);
        team_.add(measured);
      }
      for (const session& spare : idle_) co_await spare.async_close();
      co_await peer_.async_close();
    } catch (const std::system_error& failure) {
      throw std::runtime_error(fmt::format("{} {:?}: {}", step, address, failure_text(failure, peer_)));
    }
  }

 private:
  [[nodiscard]] venue describe_venue() const {
    return {.address = peer_.peer_address(),
            .provider = peer_.provider(),
            .endpoints = fabric_.settings().endpoints,
            .event_loop = std::string(fabric_.stats().event_loop),
            .idle_sessions = idle_.size()};
  }

  asio::awaitable<result> run_plan(const plan& wanted) {
    const session control = peer_.lane(control_lane);
    const std::string request = encode(wanted);
    co_await control.async_send(request);
    std::error_code error;
    auto in_time = within(answer_limit, asio::redirect_error(asio::use_awaitable, error));
    const message answer = co_await control.async_receive(in_time);
    if (error == errc::timed_out) throw std::runtime_error("the server does not answer: is it cofab perf --listen?");
    if (error) throw std::system_error(error);
    const reply offer = decode_reply(answer.text());
    if (!offer.refusal.empty()) throw std::runtime_error(fmt::format("the server refused: {:?}", offer.refusal));

    const setting given{.fabric = fabric_,
                        .peer = peer_,
                        .wanted = wanted,
                        .target = offer.region.empty() ? remote_region() : remote_region::decode(offer.region),
                        .lasting = &lasting_};
    const std::unique_ptr<client_end> end = find_test(wanted.test).make_client(given);
    if (work_.warm_up.count() > 0) co_await run_round(*end, wanted, "warming up", work_.warm_up);
    co_return co_await run_round(*end, wanted, "measuring", work_.duration);
  }

  /// The clock stops at the server's reply, so whatever is counted has been delivered.
  asio::awaitable<result> run_round(client_end& end, const plan& wanted, const char* phase, measure::seconds length) {
    const session control = peer_.lane(control_lane);
    const std::size_t round = team_.arrive();
    while (!team_.all_reached(round)) co_await fabric_.async_sleep(std::chrono::microseconds(100));
    co_await control.async_send(start_round);
    measure::meter pace(length, leads_ ? progress_display(wanted, phase, length) : nullptr);
    const double cpu_before = measure::cpu_seconds();
    const auto lateness = std::make_shared<measure::histogram>();
    if (wanted.gpu) time_timers(fabric_, lateness);
    const tally ours = co_await end.run_round(pace);
    const message answer = co_await control.async_receive();

    result measured{
        .wanted = wanted, .operations = pace.admitted() * wanted.layout().entries, .elapsed = pace.elapsed()};
    measured.client_cpu_seconds = measure::cpu_seconds() - cpu_before;
    measured.timer_lateness = *lateness;
    measured.fabric = fabric_.stats();
    const reply theirs = decode_reply(answer.text());
    measured.server_cpu_seconds = theirs.cpu_seconds;
    measured.latencies = pace.latencies();
    require_intact(measured, ours.corrupt + theirs.seen.corrupt, theirs.seen.delivered.value_or(measured.operations));
    co_return measured;
  }

  static void require_intact(const result& measured, std::uint64_t corrupt, std::uint64_t delivered) {
    if (corrupt == 0 && delivered == measured.operations) return;
    throw std::runtime_error(fmt::format("{} of size {} failed verification: {} sent, {} delivered, {} corrupt",
                                         measured.wanted.test, size_text(measured.wanted.size), measured.operations,
                                         delivered, corrupt));
  }

  runtime fabric_;
  const agenda& work_;
  team& team_;
  bool leads_;
  session peer_;
  std::vector<session> idle_;
  std::any lasting_;
};

/// A share of the memory that a server gives to all its clients together.
class memory_claim {
 public:
  memory_claim(std::atomic<std::size_t>& claimed, std::size_t amount) : claimed_(claimed), amount_(amount) {
    const std::size_t others = claimed_.fetch_add(amount);
    if (others + amount <= max_memory) return;
    claimed_ -= amount;
    throw std::runtime_error(fmt::format("other clients hold {} of its {} of memory, and this takes {}",
                                         size_text(others), size_text(max_memory), size_text(amount)));
  }
  memory_claim(const memory_claim&) = delete;
  memory_claim& operator=(const memory_claim&) = delete;
  ~memory_claim() { claimed_ -= amount_; }

 private:
  std::atomic<std::size_t>& claimed_;
  std::size_t amount_;
};

/// The server's side of one session.
class visit {
 public:
  visit(const runtime& fabric, session peer, std::atomic<std::size_t>& claimed)
      : fabric_(fabric), peer_(std::move(peer)), claimed_(claimed) {}

  asio::awaitable<void> run() {
    const session control = peer_.lane(control_lane);
    for (;;) {
      const message request = co_await control.async_receive();
      std::string answer;
      if (end_ && request.text() == start_round) {
        answer = co_await run_round();
      } else {
        answer = prepare(request.text());
      }
      co_await control.async_send(answer);
    }
  }

 private:
  std::string prepare(std::string_view request) {
    end_.reset();
    claim_.reset();
    try {
      const plan wanted = decode_plan(request);
      claim_.emplace(claimed_, wanted.memory());
      end_ = find_test(wanted.test)
                 .make_server({.fabric = fabric_, .peer = peer_, .wanted = wanted, .target = {}, .lasting = &lasting_});
      const remote_region exposed = end_->exposed();
      return encode(exposed ? reply{.region = exposed.encode()} : reply{});
    } catch (const std::exception& failure) {
      claim_.reset();
      return encode(reply{.refusal = failure.what()});
    }
  }

  asio::awaitable<std::string> run_round() {
    const double cpu_before = measure::cpu_seconds();
    const tally seen = co_await end_->run_round();
    co_return encode(reply{.seen = seen, .cpu_seconds = measure::cpu_seconds() - cpu_before});
  }

  runtime fabric_;
  session peer_;
  std::atomic<std::size_t>& claimed_;
  std::optional<memory_claim> claim_;
  std::any lasting_;
  std::unique_ptr<server_end> end_;
};

asio::awaitable<void> serve_one(runtime fabric, session peer, std::atomic<std::size_t>& claimed) {
  const std::string address = peer.peer_address();
  try {
    visit guest(fabric, peer, claimed);
    co_await guest.run();
  } catch (const std::system_error& failure) {
    // A client that left, in whatever way, is its own user's business.
    if (failure.code() == asio::error::eof || failure.code() == errc::peer_lost || failure.code() == errc::closed)
      co_return;
    print_warning(fmt::format("dropped {}: {}", address, failure_text(failure, peer)));
  } catch (const std::exception& failure) {
    print_warning(fmt::format("dropped {}: {}", address, failure.what()));
  }
}

asio::awaitable<void> serve_all(runtime fabric, listener door, std::atomic<std::size_t>& claimed) {
  for (;;) {
    session peer = co_await door.async_accept();
    asio::co_spawn(fabric.get_executor(), serve_one(fabric, std::move(peer), claimed), asio::detached);
  }
}

/// Stops a group at one of the signals.
class stopper {
 public:
  stopper(const runtime_group& group, std::initializer_list<int> signals) : requests_(group[0].get_executor()) {
    for (const int signal : signals) requests_.add(signal);
    requests_.async_wait([this, &group](std::error_code error, int signal) {
      if (error) return;
      signal_ = signal;
      group.stop();
    });
  }

  /// Zero if there was none.
  [[nodiscard]] int signal() const noexcept { return signal_; }

 private:
  asio::signal_set requests_;
  int signal_ = 0;
};

affinity affinity_of(const layout& how) { return how.pinned ? affinity::one_cpu_each : affinity::any_cpu; }

}  // namespace

asio::awaitable<void> test_end::run_started(const starter& start) const {
  asio::steady_timer all_done(peer_.get_executor(), asio::steady_timer::time_point::max());
  std::size_t running = plan_.depth;
  std::exception_ptr first_failure;
  for (std::size_t index = 0; index < plan_.depth; ++index) {
    start(index, [&](const std::exception_ptr& failure) {
      if (failure && !first_failure) {
        first_failure = failure;
        if (peer_.is_open()) peer_.abort();  // One that is ending has a better reason to give.
      }
      if (--running == 0) all_done.cancel();
    });
  }
  std::error_code cancelled;
  // The workers use this frame, so cancellation must end them and not the wait.
  asio::cancellation_slot slot = (co_await asio::this_coro::cancellation_state).slot();
  if (slot.is_connected()) slot.assign([peer = peer_](asio::cancellation_type /*type*/) { peer.abort(); });
  auto regardless =
      asio::bind_cancellation_slot(asio::cancellation_slot(), asio::redirect_error(asio::use_awaitable, cancelled));
  if (running != 0) co_await all_done.async_wait(regardless);
  slot.clear();
  if (first_failure) std::rethrow_exception(first_failure);
}

void run_client(const layout& how, const std::string& address, const agenda& work, report& results) {
  team all(how.threads, results);
  runtime_group group(how.threads, how.settings, affinity_of(how));
  const stopper stop(group, {SIGINT, SIGTERM});
  try {
    group.run([&](std::size_t index) -> asio::awaitable<void> {
      client tester(group[index], work, all, index == 0);
      co_await tester.run(address);
    });
  } catch (const std::runtime_error&) {
    if (stop.signal() == 0) throw;
  }
  if (stop.signal() == 0) return;
  show_status({});
  throw interrupted(stop.signal());
}

void run_server(const layout& how, const std::string& address, const measure::announce& listening,
                std::initializer_list<int> signals) {
  std::atomic<std::size_t> claimed = 0;  // Outlives the coroutines that the group destroys.
  runtime_group group(how.threads, how.settings, affinity_of(how));
  const stopper stop(group, signals);
  const std::vector<listener> doors = group.listen(address);
  listening(doors.front().address());
  group.run([&](std::size_t index) { return serve_all(group[index], doors[index], claimed); });
}

}  // namespace cofab::cli::perf
