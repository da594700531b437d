// What one client can take of a server: handlers, memory and time.
#include <cofab/cofab.hpp>

#include <asio/experimental/awaitable_operators.hpp>

#include "rpc/fixture.hpp"
#include "rpc/forecasts.hpp"
#include "rpc/quota.hpp"
#include "rpc/wire.hpp"

namespace test {
namespace {

/// A client on a loop of its own, which is frozen except inside `run_until`.
class freezable_client {
 public:
  explicit freezable_client(stage& beside) : beside_(beside) {}

  task<> connect(rpc::server to) {
    const cofab::listener door = beside_.server.listen(any_port());
    const pending dialled;
    const pending accepted;
    runtime.async_connect(door.address(), dialled.token());
    door.async_accept(accepted.token());
    co_await run_until([&] { return dialled.done() && accepted.done(); });
    to.serve(accepted.session());
    client = rpc::client(runtime, dialled.session());
  }

  template <class Condition>
  task<> run_until(Condition condition) {
    while (!condition()) {
      io_.restart();
      io_.run_for(200us);
      co_await beside_.server.async_sleep(50us);
    }
  }

 private:
  stage& beside_;
  asio::io_context io_{1};

 public:
  cofab::runtime runtime{io_};
  rpc::client client;
};

// Nothing in these tests may be cured by the frozen peer's timing out.
const cofab::options unhurried{.peer_timeout = 1h};

TEST_CASE("rpc: a frozen client that lends memory to a thousand calls leaves handlers for the others") {
  service on({}, unhurried);
  on.run_client([&](rpc::client good) -> task<> {
    freezable_client frozen(on);
    co_await frozen.connect(on.handlers);
    const rpc::loan lent(frozen.runtime.allocate(64, access::remote_write));
    on.handlers.add("lend", [&](rpc::call /*call*/) -> task<> { co_await on.hold(""); });
    for (int count = 0; count < 1024; ++count) frozen.client.async_call<void>("lend", "", lent, asio::detached);
    co_await frozen.run_until([&] { return on.handlers.stats().handlers + on.handlers.stats().waiting == 1024; });
    co_await on.until_held(400);
    for (int count = 0; count < 20; ++count) co_await check_echo(good);
    const std::size_t held = on.held.size();
    CHECK(held <= 512);

    std::deque<started_call> calls;
    const rpc::loan own(on.client.allocate(64, access::remote_write));
    while (calls.size() < 100) calls.emplace_back(good, "lend", "", own);
    co_await eventually(on.server, [&] { return on.held.size() >= held + 100; });
    co_await check_echo(good);
    on.handlers.close();
  });
}

TEST_CASE("rpc: a client that fills the server with plain calls leaves a place, and then shares evenly") {
  service on({}, unhurried);
  std::array<std::size_t, 2> running{};
  on.handlers.add("nap", [&](std::size_t who) -> task<> {
    ++running.at(who);
    co_await on.hold("");
    --running.at(who);
  });
  on.run_client([&](rpc::client first) -> task<> {
    for (int count = 0; count < 4000; ++count) first.async_call<void>("nap", std::size_t{0}, asio::detached);
    co_await on.until_held(1000);
    const rpc::client second = co_await on.dial();
    co_await check_echo(second);
    for (int count = 0; count < 4000; ++count) second.async_call<void>("nap", std::size_t{1}, asio::detached);
    for (std::size_t index = 0; index < 2000; ++index) {
      co_await on.until_held(index + 950);
      on.release(index);
    }
    CHECK(running[0] < 600);
    CHECK(running[1] > 400);
    on.handlers.close();
  });
}

TEST_CASE("rpc: max_handlers_per_session is exact") {
  service on({.max_handlers = 8, .max_handlers_per_session = 3});
  on.run_client([&](rpc::client client) -> task<> {
    std::deque<started_call> calls;
    while (calls.size() < 5) calls.emplace_back(client, "hold", "");
    co_await eventually(on.server, [&] { return on.handlers.stats().waiting == 2 && on.held.size() == 3; });
    co_await check_echo(co_await on.dial());
    CHECK(on.held.size() == 3);
    on.release(0);
    co_await on.until_held(4);
    CHECK(on.most_running == 3);
    on.handlers.close();
  });
}

/// A reply that counts how many of its kind have been encoded.
struct counted_reply {
  std::size_t size;
  std::size_t* total;
};

}  // namespace
}  // namespace test

template <>
struct cofab::rpc::codec<test::counted_reply> {
  static void encode(const test::counted_reply& value, output& out) {
    std::ranges::fill(out.extend(value.size), std::byte{1});
    *value.total += value.size;
  }
};

namespace test {
namespace {

TEST_CASE("rpc: replies that a frozen client asked for stay within the server's limits") {
  cofab::options limited = unhurried;
  rpc::server_options settings;
  bool misleads = false;
  SUBCASE("by max_memory") { settings.max_memory = 16 * MiB; }
  SUBCASE("by the runtime's limit") { limited.max_received_bytes = 16 * MiB; }
  SUBCASE("after the method has given small replies") {
    settings.max_memory = 16 * MiB;
    misleads = true;
  }
  service on(settings, limited);
  std::size_t encoded = 0;
  std::size_t returned = 0;
  on.handlers.add("get", [&](std::size_t size) -> task<counted_reply> {
    co_await on.server.async_sleep(2ms);
    ++returned;
    co_return counted_reply{size, &encoded};
  });
  on.run_client([&](rpc::client good) -> task<> {
    if (misleads) co_await good.async_call("get", std::size_t{8});
    freezable_client frozen(on);
    co_await frozen.connect(on.handlers);
    const std::size_t before = on.server.stats().messages_received;
    for (int count = 0; count < 200; ++count) frozen.client.async_call("get", MiB, asio::detached);
    co_await frozen.run_until([&] { return on.server.stats().messages_received == before + 200; });
    co_await eventually(on.server, [&] { return returned > 1; });
    co_await on.server.async_sleep(10ms);  // It ends after the sleep of every handler that has started.
    CHECK(on.handlers.stats().memory <= 16 * MiB);
    CHECK(on.handlers.stats().memory >= MiB);
    CHECK(encoded <= 16 * MiB);
    co_await check_echo(good);
    CHECK((co_await good.async_call("get", MiB)).size() == MiB);
    on.handlers.close();
    co_await eventually(on.server, [&] { return on.handlers.stats().handlers == 0; });
  });
}

TEST_CASE("rpc: replies far larger than their method's last all arrive, and are made only when there is room") {
  const std::size_t size = scaled(MiB, 256 * KiB);
  const std::size_t count = scaled(300, 60);
  std::size_t sessions = 1;
  SUBCASE("on one session") {}
  SUBCASE("on more sessions than replies fit") { sessions = scaled(20, 3); }
  service on({.max_memory = 16 * size});
  asio::steady_timer together(on.io, asio::steady_timer::time_point::max());
  std::size_t started = 0;
  std::size_t most = 0;
  on.handlers.add("get", [&](std::size_t wanted) -> task<std::string> {
    if (wanted == size && ++started == count) together.cancel();
    if (wanted == size && started != count) co_await error_of(together.async_wait(asio::use_awaitable));
    most = std::max<std::size_t>(most, on.handlers.stats().memory + wanted);
    co_return std::string(wanted, 'x');
  });
  on.run([&]() -> task<> {
    std::vector<rpc::client> clients;
    while (clients.size() < sessions) clients.push_back(co_await on.dial());
    for (int small = 0; small < 100; ++small) co_await clients[0].async_call("get", std::size_t{8});
    std::size_t ended = 0;
    std::size_t whole = 0;
    for (std::size_t index = 0; index < count; ++index) {
      clients[index % sessions].async_try_call("get", size, [&](const rpc::result<rpc::payload>& reply) {
        ++ended;
        whole += reply && reply->size() == size ? 1 : 0;
      });
    }
    co_await eventually(on.client, [&] { return ended == count; });
    CHECK(whole == count);
    CHECK(most <= 17 * size);  // One that has its memory already is counted twice.
  });
}

TEST_CASE("rpc: a handler that waits for room loses no message to a race") {
  const std::size_t size = scaled(MiB, 256 * KiB);
  constexpr std::size_t count = 40;
  service on({.max_memory = 4 * size});
  session_pair feed;
  std::size_t started = 0;
  std::size_t taken = 0;
  on.handlers.add("get", [&](std::size_t wanted) -> task<std::string> {
    using asio::experimental::awaitable_operators::operator||;
    started += wanted == size ? 1 : 0;
    while (wanted == size && feed.accepted.is_open()) {
      const auto won = co_await (feed.accepted.async_receive() || on.server.async_sleep(50us));
      taken += won.index() == 0 ? 1 : 0;
      if (won.index() == 0) break;
    }
    co_return std::string(wanted, 'x');
  });
  on.run_client([&](rpc::client client) -> task<> {
    feed = co_await connect(on.client, on.server);
    for (int small = 0; small < 100; ++small) co_await client.async_call("get", std::size_t{8});
    std::size_t ended = 0;
    for (std::size_t index = 0; index < count; ++index)
      client.async_try_call("get", size, [&ended](const rpc::result<rpc::payload>&) { ++ended; });
    co_await eventually(on.server, [&] { return started == count; });
    for (std::size_t index = 0; index < count; ++index) {
      co_await feed.dialled.async_send("go");
      co_await on.client.async_sleep(20us);
    }
    co_await eventually(on.server, [&] { return feed.accepted.stats().messages_received == count; });
    co_await std::exchange(feed.dialled, {}).async_close();
    co_await eventually(on.client, [&] { return ended == count; });
    CHECK(taken == count);
    feed = {};
  });
}

TEST_CASE("rpc: the program cannot take the messages of its calls") {
  service on;
  on.run_client([&](rpc::client client) -> task<> {
    CHECK(co_await error_of(client.peer().async_receive(cofab::within(1s))) == errc::lane_in_use);
    CHECK(refusal_of([&] { (void)client.peer().lane(2).try_receive(); }).code == errc::lane_in_use);
    CHECK(!client.peer().lane(1).try_receive());
    CHECK((co_await client.async_call("echo", "mine")).text() == "mine");
  });
}

TEST_CASE("rpc: the io_context may go while handlers wait for room") {
  const auto witness = std::make_shared<int>();
  {
    service on({.max_memory = 4 * MiB}, unhurried);
    std::size_t returned = 0;
    on.handlers.add("get", [&](std::string_view size) -> task<std::string> {
      const std::shared_ptr<void> in_frame = witness;
      co_await on.server.async_sleep(2ms);
      ++returned;
      co_return std::string(size.empty() ? 0 : MiB, 'x');
    });
    session_pair ends;
    asio::co_spawn(on.io, connect(on.client, on.server),
                   [&](const std::exception_ptr&, session_pair made) { ends = made; });
    while (!ends.accepted) on.io.run_one();
    on.handlers.serve(ends.accepted);
    for (std::uint64_t id = 1; id <= 20; ++id) {
      rpc::output call = rpc::detail::wire::begin_call("get", 0, {});
      (void)call.extend(id == 1 ? 0 : 1);
      rpc::detail::wire::address(call, id);
      REQUIRE(ends.dialled.try_send(rpc::detail::bytes_of(call)));
      while (returned == 0) on.io.run_one();
    }
    while (returned == 1) on.io.run_one();
    on.io.run_for(20ms);
    CHECK(witness.use_count() > 1);
  }
  CHECK(witness.use_count() == 1);
}

TEST_CASE("rpc: a client that reads its large replies gets them all from a small server") {
  service on({.max_memory = 8 * MiB});
  std::size_t most = 0;
  on.handlers.add("get", [&]() -> task<std::string> {
    co_await on.server.async_sleep(1ms);
    most = std::max<std::size_t>(most, on.handlers.stats().memory);
    co_return std::string(512 * KiB, 'x');
  });
  on.run_client([&](rpc::client client) -> task<> {
    std::deque<started_call> calls;
    while (calls.size() < scaled(100, 30)) calls.emplace_back(client, "get", "");
    for (const started_call& call : calls) CHECK(co_await call.result() == success);
    CHECK(most <= 8 * MiB);
    co_await eventually(on.server, [&] { return on.handlers.stats().memory == 0; });
  });
}

TEST_CASE("rpc: large calls wait their turn for memory, small ones pass, and one that can never fit fails alone") {
  rpc::server_options settings;
  cofab::options of_server;
  SUBCASE("max_memory") { settings.max_memory = 12 * MiB; }
  SUBCASE("max_received_bytes") { of_server.max_received_bytes = 12 * MiB; }
  service on(settings, of_server);
  on.handlers.add("keep",
                  [&](std::string_view text) -> task<std::size_t> { co_return (co_await on.hold(text)).size(); });
  on.run([&]() -> task<> {
    std::vector<rpc::client> clients;
    std::deque<started_call> calls;
    while (clients.size() < 4) clients.push_back(co_await on.dial());
    for (const rpc::client& next : clients) calls.emplace_back(next, "keep", std::string(5 * MiB, 'x'));
    co_await on.until_held(2);
    for (const rpc::client& next : clients) co_await check_echo(next);
    const started_call hopeless(clients[0], "keep", std::string(settings.max_memory ? 13 * MiB : 11 * MiB, 'x'));
    CHECK(co_await hopeless.result() == errc::message_too_large);
    const rpc::server_stats now = on.handlers.stats();
    CHECK((now.handlers == 2 && now.waiting == 2 && now.memory <= 12 * MiB));
    for (std::size_t index = 0; index < calls.size(); ++index) {
      co_await on.until_held(index + 1);
      on.release(index);
    }
    for (const started_call& call : calls) CHECK(co_await call.result() == success);
    CHECK(on.most_running == 2);
  });
}

TEST_CASE("rpc: one reply of an odd size stalls nobody") {
  std::size_t size = 4 * MiB;
  service on({.max_memory = 8 * MiB});
  SUBCASE("a large one") {}
  SUBCASE("one that can never be sent") { size = 9 * MiB; }
  on.handlers.add("poll", [&](std::size_t wanted) -> task<std::string> {
    if (wanted == 0) co_await on.hold("");
    co_return std::string(wanted, 'x');
  });
  on.run_client([&](rpc::client client) -> task<> {
    co_await client.async_call("poll", std::size_t{1});
    for (int count = 0; count < 100; ++count) client.async_call("poll", std::size_t{0}, asio::detached);
    co_await on.until_held(100);
    const rpc::client other = co_await on.dial();
    CHECK(static_cast<bool>(co_await other.async_try_call("poll", size)) == (size < 8 * MiB));
    CHECK(on.handlers.stats().memory <= 12 * MiB);
    co_await check_echo(other);
    CHECK((co_await other.async_call("poll", std::size_t{1})).size() == 1);
    on.handlers.close();
  });
}

TEST_CASE("rpc: a server closes cleanly over a frozen client whose large call it has admitted, and has calls waiting") {
  service on({.max_handlers = 1}, unhurried);
  on.handlers.add("wide", []() -> task<std::string> { co_return std::string(65'000, 'x'); });
  on.run([&]() -> task<> {
    const session_pair ends = co_await connect(on.client, on.server);
    on.handlers.serve(ends.accepted);
    // Nothing reads the replies, and these leave the lane too full for the refusals.
    for (std::uint64_t id = 1; id <= 700; ++id) {
      rpc::output call = rpc::detail::wire::begin_call("wide", 0, {});
      if (id == 9) {
        (void)call.extend(MiB);
        call = rpc::detail::wire::ask(call);
      }
      rpc::detail::wire::address(call, id);
      co_await ends.dialled.async_send(rpc::detail::bytes_of(call));
    }
    co_await eventually(on.server, [&] { return on.handlers.stats().waiting == 692; });
    on.handlers.close();
    co_await on.handlers.async_drain();
    CHECK(on.handlers.stats().memory == 0);
  });
}

TEST_CASE("rpc: a client that asks to send a large call and never does loses the memory") {
  service on({.max_memory = 4 * MiB}, {.peer_timeout = patient(300ms)});
  on.run_client([&](rpc::client good) -> task<> {
    const session_pair ends = co_await connect(on.client, on.server);
    on.handlers.serve(ends.accepted);
    rpc::output call = rpc::detail::wire::begin_call("echo", 0, {});
    (void)call.extend(3 * MiB);
    rpc::output ask = rpc::detail::wire::ask(call);
    rpc::detail::wire::address(ask, 1);
    co_await ends.dialled.async_send(rpc::detail::bytes_of(ask));
    co_await eventually(on.server, [&] { return on.handlers.stats().memory > 3 * MiB; });
    const started_call large(good, "echo", std::string(2 * MiB, 'x'));
    CHECK(co_await large.result() == success);
  });
}

TEST_CASE("rpc: a call whose deadline passed while it waited does not start, though its client is frozen") {
  service on({.max_handlers = 1}, unhurried);
  on.run_client([&](rpc::client good) -> task<> {
    const started_call blocker(good, "hold", "");
    co_await on.until_held(1);
    freezable_client frozen(on);
    co_await frozen.connect(on.handlers);
    const auto deadline = on.server.now() + patient(200ms);
    frozen.client.async_call("hold", "", cofab::within(deadline, asio::detached));
    co_await frozen.run_until([&] { return on.handlers.stats().waiting == 1; });
    co_await on.server.async_sleep(patient(200ms));
    on.release(0);
    co_await check_echo(good);
    co_await eventually(on.server, [&] { return on.handlers.stats().waiting == 0; });
    CHECK(on.held.size() == 1);
    CHECK(on.handlers.stats().expired == 1);
    on.handlers.close();
  });
}

TEST_CASE("rpc: a handler is cancelled at its deadline, though its client is frozen") {
  service on({}, unhurried);
  on.run([&]() -> task<> {
    freezable_client frozen(on);
    co_await frozen.connect(on.handlers);
    frozen.client.async_call("hold", "", cofab::within(patient(200ms), asio::detached));
    co_await frozen.run_until([&] { return on.held.size() == 1; });
    co_await on.until_cancelled(1);
    CHECK(on.handlers.stats().methods.at(1).errors == 1);
    on.handlers.close();
  });
}

TEST_CASE("rpc: a peer's clock is learned from its quickest message, and may drift or jump") {
  rpc::detail::peer_clock clock;
  const auto at = [](auto time) { return cofab::detail::time_point(1000h + time); };
  const auto sent = [](std::chrono::nanoseconds time) { return static_cast<std::uint64_t>(time.count()); };
  CHECK(clock.delay_of(sent(0ms), at(9ms)) == 0ms);
  CHECK(clock.delay_of(sent(10ms), at(11ms)) == 0ms);
  CHECK(clock.delay_of(sent(20ms), at(61ms)) == 40ms);
  CHECK(clock.delay_of(sent(1h), at(1h + 1s)) == 0ms);
  CHECK(clock.delay_of(sent(1h), at(1h + 61s)) > 59s);
  CHECK(clock.delay_of(sent(1h + 2s), at(1h + 63s)) == 0ms);
}

TEST_CASE("rpc: a session that holds no memory is not starved by those that hold some") {
  rpc::detail::quota shares({1024, false, {}, 100 * MiB});
  rpc::detail::quota::share greedy;
  rpc::detail::quota::share modest;
  shares.recharge(greedy, 0, 20 * MiB);
  CHECK(shares.has_memory(greedy, MiB));
  CHECK(!shares.has_memory(modest, 90 * MiB));
  shares.set_waiting_for_memory(modest, true);
  CHECK(!shares.has_memory(greedy, MiB));
  CHECK(shares.has_memory(greedy, KiB));
  shares.recharge(greedy, 20 * MiB, 0);
  CHECK(shares.has_memory(modest, 90 * MiB));
}

}  // namespace
}  // namespace test
