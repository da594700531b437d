// Services on several threads: server groups, offload, and use from the wrong thread. CI also runs this file under
// ThreadSanitizer.
#include <csignal>
#include <future>
#include <latch>
#include <set>
#include <thread>

#include <cofab/task.hpp>

#include "rpc/allowance.hpp"
#include "rpc/fixture.hpp"

namespace test {
namespace {

constexpr std::size_t cores = 3;

/// A group of servers that runs in the background, from `start` for as long as this lives.
struct running_group {
  explicit running_group(const rpc::server_options& limits = {}) : servers(group, limits) {
    servers.add("echo", [](std::string_view text) -> task<std::string_view> { co_return text; });
    servers.add("hold", [](rpc::call call) { return call.async_wait_draining(); });
  }
  running_group(const running_group&) = delete;
  running_group& operator=(const running_group&) = delete;
  ~running_group() { group.stop(); }

  void start(std::chrono::milliseconds grace = 1h) {
    drained = std::async(std::launch::async, [this, grace] { return servers.run(grace); });
  }

  /// A client of each thread.
  task<std::vector<rpc::client>> dial(cofab::runtime from) const {
    std::vector<rpc::client> clients;
    while (clients.size() < cores) {
      const cofab::session made = co_await from.async_connect(address);
      co_await check_echo(clients.emplace_back(from, made));
    }
    co_return clients;
  }

  task<> until_there_are(cofab::runtime on, std::size_t handlers, std::size_t waiting) const {
    while (servers.stats().handlers != handlers || servers.stats().waiting != waiting) co_await on.async_sleep(200us);
  }

  task<bool> end(cofab::runtime on) {
    while (drained.wait_for(0s) != std::future_status::ready) co_await on.async_sleep(200us);
    co_return drained.get();
  }

  cofab::runtime_group group{cores};
  rpc::server_group servers;
  std::string address = servers.serve(any_port());
  std::future<bool> drained;
};

/// The most that handlers on any threads have held at once.
struct high_water {
  task<> hold(std::size_t amount) {
    const std::size_t total = held += amount;
    for (std::size_t seen = most; total > seen && !most.compare_exchange_weak(seen, total);) {
    }
    asio::steady_timer work(co_await asio::this_coro::executor, 500us);
    co_await work.async_wait(asio::use_awaitable);
    held -= amount;
  }

  std::atomic<std::size_t> held = 0;
  std::atomic<std::size_t> most = 0;
};

task<> flood(std::vector<rpc::client> clients, std::size_t each, std::string argument = {}) {
  std::deque<started_call> calls;
  while (calls.size() < each * clients.size())
    calls.emplace_back(clients[calls.size() % clients.size()], "work", argument);
  for (const started_call& call : calls) CHECK(co_await call.result() == success);
}

TEST_CASE("server group: a handler that is added once runs on every thread, and the statistics are sums") {
  running_group other;
  other.servers.add("where", []() -> task<pid_t> { co_return ::gettid(); });
  other.servers[1].add("alone", []() -> task<> { co_return; });
  stage s;
  other.start();
  s.run([&]() -> task<> {
    std::set<pid_t> seen;
    std::size_t unknown = 0;
    const std::vector<rpc::client> clients = co_await other.dial(s.client);
    for (const rpc::client& client : clients) {
      seen.insert(co_await client.async_call<pid_t>("where", ""));
      unknown += co_await error_of(client.async_call("alone", "")) == errc::unknown_method ? 1 : 0;
    }
    CHECK((seen.size() == cores && unknown == cores - 1));
    CHECK(refusal_of([&] { other.servers.add("late", []() -> task<> { co_return; }); }).code == errc::closed);
    CHECK(refusal_of([&] { (void)other.servers[cores]; }).code == errc::out_of_range);
    co_await other.servers.async_drain();
  });
  std::string counts;
  for (const rpc::method_stats& next : other.servers.stats().methods) counts += next.name + std::to_string(next.calls);
  CHECK(counts == "alone1echo3hold0where3(unknown)2");
}

TEST_CASE("server group: max_handlers holds for the whole, and a busy thread starves no other") {
  for (const std::size_t limit : {1U, 2U, 50U}) {
    CAPTURE(limit);
    high_water running;
    running_group other({.max_handlers = limit});
    other.servers.add("work", [&running] { return running.hold(1); });
    stage s;
    other.start();
    s.run([&]() -> task<> {
      const std::vector<rpc::client> clients = co_await other.dial(s.client);
      co_await flood(clients, 60);
      bool answered = false;
      const auto keep_busy = [&]() -> task<> {
        while (!answered) co_await clients[0].async_call("work", "");
      };
      std::vector<pending> greedy;
      while (greedy.size() < limit + 20) greedy.push_back(spawn(s.client, keep_busy()));
      for (int count = 0; count < 10; ++count) co_await check_echo(clients[1]);
      answered = true;
      for (const pending& next : greedy) CHECK(co_await next.result() == success);
    });
    CHECK(running.most <= limit);
  }
}

TEST_CASE("server group: one thread can use all the handlers, and one that it frees goes to another") {
  constexpr std::size_t limit = 100;
  running_group other({.max_handlers = limit, .max_handlers_per_session = limit});
  stage s;
  other.start();
  s.run([&]() -> task<> {
    const std::vector<rpc::client> clients = co_await other.dial(s.client);  // Now each thread holds some to spare.
    std::deque<started_call> held;
    while (held.size() < limit) held.emplace_back(clients[0], "hold", "");
    co_await other.until_there_are(s.client, limit, 0);
    const started_call late(clients[1], "echo", "");
    co_await other.until_there_are(s.client, limit, 1);
    held.front().cancel();
    CHECK(co_await late.result() == success);
    co_await other.servers.async_drain();
  });
}

TEST_CASE(
    "server group: a place that was taken while servers waited, and then left idle, goes to the next that waits") {
  constexpr std::size_t limit = 64;
  const auto whole = std::make_shared<rpc::detail::ledger>(2);
  bool busy_was_woken = false;
  rpc::detail::allowance busy(whole, limit, MiB, [&] { busy_was_woken = true; });
  rpc::detail::allowance late(whole, limit, MiB, [] {});
  (void)busy.report(false, true);
  for (std::size_t running = 0; running < limit; ++running) REQUIRE(busy.secure_place(running));
  (void)busy.report(false, false);
  busy.settle_places(limit - 1, 1);
  busy_was_woken = false;

  CHECK(!late.has_place(0));
  (void)late.report(true, false);
  CHECK(busy_was_woken);
  busy.settle_places(limit - 1, 1);
  CHECK((late.has_place(0) && late.secure_place(0)));
  CHECK(!busy.has_place(limit - 1));
}

TEST_CASE("server group: max_memory holds for the whole") {
  high_water bytes;
  running_group other({.max_memory = MiB});
  other.servers.add("work", [&bytes](std::string_view argument) { return bytes.hold(argument.size()); });
  stage s;
  other.start();
  s.run([&]() -> task<> {
    const std::vector<rpc::client> clients = co_await other.dial(s.client);
    for (const std::size_t size : {60 * KiB, 600 * KiB}) co_await flood(clients, scaled(10, 3), text_of(size, 1));
  });
  CHECK(bytes.most <= MiB);
}

TEST_CASE("server group: on SIGTERM running calls finish, and a stream ends early and cleanly") {
  running_group other;
  other.servers.add("count", [](rpc::call call) -> task<std::size_t> {
    std::size_t sent = 0;
    for (; !call.draining(); ++sent) {
      co_await call.async_yield(sent);
      asio::steady_timer pause(co_await asio::this_coro::executor, 1ms);
      co_await pause.async_wait(asio::use_awaitable);
    }
    co_return sent;
  });
  stage s;
  other.start();
  s.run([&]() -> task<> {
    const std::vector<rpc::client> clients = co_await other.dial(s.client);
    std::deque<started_call> running;
    for (const rpc::client& client : clients) running.emplace_back(client, "hold", "");
    const auto numbers = clients[2].open_stream<std::size_t, std::size_t>("count", "");
    co_await other.until_there_are(s.client, cores + 1, 0);
    CHECK(std::raise(SIGTERM) == 0);
    std::size_t read = 0;
    while (co_await numbers.async_next()) ++read;
    CHECK(numbers.result() == read);
    for (const started_call& call : running) CHECK(co_await call.result() == success);
    CHECK(co_await other.end(s.client));
    CHECK(co_await error_of(s.client.async_connect(other.address)) == errc::connection_refused);
  });
}

TEST_CASE("server group: handlers on different threads may each drain it under a limit, and that ends its run") {
  running_group other;
  std::latch both(2);
  other.servers.add("leave", [&]() -> task<> {
    both.arrive_and_wait();
    co_await other.servers.async_drain(cofab::within(1h));
  });
  stage s;
  other.start();
  s.run([&]() -> task<> {
    const std::vector<rpc::client> clients = co_await other.dial(s.client);
    const started_call first(clients[1], "leave", "");
    const started_call second(clients[2], "leave", "");
    CHECK(co_await first.result() == success);
    CHECK(co_await second.result() == success);
    CHECK(co_await other.end(s.client));
  });
}

TEST_CASE("rpc: a wait for draining ends with that or with the server, and keeps no server open") {
  stage s;
  s.run([&]() -> task<> {
    rpc::server handlers(s.server);
    CHECK(co_await error_of(handlers.async_wait_draining(cofab::within(1ms))) == errc::timed_out);
    const pending told;
    handlers.async_wait_draining(told.token());
    handlers = {};
    CHECK(co_await told.result() == success);
  });
  const auto witness = std::make_shared<int>();
  {
    stage brief;
    const rpc::server handlers(brief.server);
    handlers.async_wait_draining([handlers, witness](std::error_code) {});
  }
  CHECK(witness.use_count() == 1);
}

TEST_CASE("offload: the function runs on the pool, and its result, its exception and its end come to the loop") {
  stage s;
  asio::thread_pool pool(1);
  s.run([&]() -> task<> {
    const pid_t here = ::gettid();
    pid_t destroyed_on = 0;
    const auto where = [] { return std::make_unique<pid_t>(::gettid()); };
    CHECK(*co_await cofab::offload(pool, where) != here);
    CHECK(::gettid() == here);
    const pid_t difference = co_await cofab::offload(pool, [&] { return ::gettid() - here; });
    CHECK(difference != 0);
    const auto fail = [] { throw cofab::error(errc::out_of_range, "on purpose"); };
    CHECK(co_await error_of(cofab::offload(pool.get_executor(), fail)) == errc::out_of_range);

    const pending ended;
    std::shared_ptr<void> capture(nullptr, [&](void*) { destroyed_on = ::gettid(); });
    cofab::offload(pool, [kept = std::move(capture)] {}, asio::bind_executor(s.io, ended.token()));
    CHECK(co_await ended.result() == success);
    CHECK(destroyed_on == here);

    const auto in_task = [&]() -> cofab::task<bool> {
      co_return *co_await cofab::offload(pool, where, cofab::use_awaiter) != here;
    };
    CHECK(co_await cofab::spawn(s.io, in_task()));
  });
}

TEST_CASE("offload: work that is cancelled, overdue or dropped in the queue never starts") {
  stage s;
  std::atomic<int> started = 0;
  const auto work = [&started] { ++started; };
  s.run([&]() -> task<> {
    std::optional<asio::io_context> pool(std::in_place);  // It runs only when the test says.
    CHECK(co_await error_of(cofab::offload(*pool, work, cofab::within(1ms))) == errc::timed_out);
    const pending cancelled;
    cofab::offload(*pool, work, asio::bind_executor(s.io, cancelled.token()));
    cancelled.cancel(asio::cancellation_type::total);
    CHECK(co_await cancelled.result() == aborted);

    // The pool comes to this one before the loop has seen its timer.
    const pending overdue;
    cofab::offload(*pool, work, cofab::within(0ms, asio::bind_executor(s.io, overdue.token())));
    std::jthread([&pool] { pool->run(); }).join();
    CHECK(co_await overdue.result() == errc::timed_out);

    const pending dropped;
    cofab::offload(*pool, work, asio::bind_executor(s.io, dropped.token()));
    pool.reset();
    CHECK(co_await dropped.result() == errc::closed);
  });
  asio::io_context pool;
  const auto witness = std::make_shared<int>();
  {
    stage brief;
    cofab::offload(pool, work, asio::bind_executor(brief.io, [witness](const std::exception_ptr&) {}));
  }
  CHECK(witness.use_count() == 1);
  pool.run();
  CHECK(started == 0);
}

TEST_CASE("offload: work that has started is asked to stop, and is waited for") {
  stage s;
  asio::thread_pool pool(1);
  s.run([&]() -> task<> {
    std::latch begun(1);
    bool returned = false;
    const auto work = [&](const std::stop_token& stop) {
      std::latch asked(1);
      const std::stop_callback wake(stop, [&asked] { asked.count_down(); });
      begun.count_down();
      asked.wait();
      returned = true;
    };
    const pending ended;
    cofab::offload(pool, work, asio::bind_executor(s.io, ended.token()));
    begun.wait();
    ended.cancel();
    CHECK(co_await ended.result() == success);
    CHECK(returned);
  });
}

/// A handler whose blocking work uses its argument, its variables and its captures, once the test lets it.
struct blocked_work {
  [[nodiscard]] auto handler() {
    const auto capture = std::make_shared<std::string>("captured");
    captured = capture;
    return [this, capture](std::string_view argument) -> task<> {
      const auto variable = std::make_shared<std::string>("local");
      local = variable;
      const auto work = [&] {
        begun = true;
        released.wait();
        found = std::string(argument) + *variable + *capture;
      };
      co_await cofab::offload(pool, work);
    };
  }

  task<> outlive_call(cofab::runtime on, rpc::client client) const {
    const started_call call(client, "block", "argument");
    while (!begun) co_await on.async_sleep(200us);
    call.cancel();
    CHECK(co_await call.result() == aborted);
    co_await check_echo(client);
  }

  void finish() {
    CHECK((!local.expired() && !captured.expired()));
    released.count_down();
    pool.join();
    CHECK(found == "argumentlocalcaptured");
  }

  std::weak_ptr<void> local;
  std::weak_ptr<void> captured;
  std::atomic<bool> begun = false;
  std::latch released{1};
  std::string found;
  asio::thread_pool pool{1};
};

TEST_CASE("offload: work outlives its call, its server and its io_context") {
  blocked_work blocked;
  {
    service on;
    on.handlers.add("block", blocked.handler());
    const auto body = [&]() -> task<> {
      co_await blocked.outlive_call(on.client, co_await on.dial());
      on.handlers = {};
    };
    const pending ended = spawn(on.client, body());
    while (!ended.done()) on.io.run_one();
  }
  blocked.finish();
}

TEST_CASE("offload: work outlives a group whose time to drain has run out") {
  blocked_work blocked;
  {
    running_group other;
    other.servers.add("block", blocked.handler());
    stage s;
    other.start(10ms);
    s.run([&]() -> task<> {
      const std::vector<rpc::client> clients = co_await other.dial(s.client);
      co_await blocked.outlive_call(s.client, clients[1]);
      CHECK(std::raise(SIGINT) == 0);
      CHECK(!co_await other.end(s.client));
    });
  }
  blocked.finish();
}

TEST_CASE("wrong thread: a session is refused to any thread but the one that runs its loop") {
  stage s({.connect_timeout = patient(10s)});
  s.run_connected([&](cofab::session a, cofab::session b) -> task<> {
    std::vector<refusal> refusals;
    const pending tried;
    const std::jthread stranger([&] {
      refusals = {refusal_of([&] { (void)a.try_send("stray"); }),
                  refusal_of([&] { a.async_send("stray", asio::detached); }),
                  refusal_of([&] { (void)b.async_receive(); }), refusal_of([&] { a.abort(); }),
                  refusal_of([&] { s.client.async_connect(any_port(), asio::detached); })};
      asio::post(a.get_executor(), [&] { tried.token()(success); });
    });
    co_await tried.result();
    for (const refusal& next : refusals) {
      CHECK(next.code == errc::wrong_thread);
      CHECK(contains(next.text, "wrong thread"));
    }
    co_await a.async_send("first");
    CHECK((co_await b.async_receive()).text() == "first");
  });
}

TEST_CASE("wrong thread: threads may take turns with an io_context, however the last one left it") {
  stage s;
  session_pair ends;
  const auto run_until = [&s](const pending& ended) {
    s.io.restart();
    while (!ended.done()) s.io.run_one();
  };
  const auto open = [&]() -> task<> { ends = co_await connect(s.client, s.server); };
  const auto exchange = [&] {
    const pending received;
    ends.dialled.async_send("turn", asio::detached);
    ends.accepted.async_receive(received.token());
    run_until(received);
    return received.message().text() == "turn";
  };
  const pending opened = spawn(s.client, open());
  std::jthread([&] { run_until(opened); }).join();
  CHECK(exchange());  // The last has ended.
  s.io.stop();
  CHECK(std::async(std::launch::async, exchange).get());  // It lives, and the io_context has stopped.
  asio::thread_pool other(1);
  for (int round = 0; round < 20; ++round) {  // It lives, and has only returned.
    CHECK(exchange());
    CHECK(asio::post(other, std::packaged_task<bool()>(exchange)).get());
  }
}

}  // namespace
}  // namespace test
