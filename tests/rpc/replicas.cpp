// A channel's replicas: finding them, choosing among them, and replacing them.
#include <fstream>

#include "rpc/answer_watch.hpp"
#include "rpc/fixture.hpp"
#include "rpc/key_score.hpp"
#include "support/marks.hpp"
#include "support/process.hpp"

namespace test {
namespace {

/// A server that answers "who" with its address, unless it is stuck.
struct store {
  explicit store(const cofab::runtime& on, const std::string& where = any_port(), const cofab::listen_options& how = {})
      : handlers(on) {
    const cofab::listener door = on.listen(where, how);
    address = door.address();
    handlers.add("who", [this, on]() -> task<std::string> {
      ++calls;
      while (stuck) co_await on.async_sleep(1ms);
      co_return address;
    });
    handlers.add("fill", [this, page = on.allocate(past_frames)](rpc::call call) -> task<> {
      ++calls;
      fill(page.bytes(), 1);
      co_await call.async_write(page, 0, 0);
    });
    handlers.serve(door);
  }

  rpc::server handlers;
  std::string address;
  std::size_t calls = 0;
  bool stuck = false;
};

task<std::string> who(rpc::channel channel, std::optional<std::string> key = {}) {
  rpc::call_options options;
  options.key = std::move(key);
  co_return co_await channel.async_call<std::string>("who", "", options);
}

task<> until_connected(rpc::channel channel, std::size_t servers) {
  while (channel.peers().size() != servers) co_await who(channel);
}

task<std::size_t> failures_of(rpc::channel channel, std::size_t calls, rpc::call_options options = {}) {
  std::size_t failures = 0;
  for (std::size_t count = 0; count < calls; ++count) {
    const auto answer = co_await channel.async_try_call("who", "", options, cofab::within(patient(100ms)));
    failures += answer ? 0 : 1;
  }
  co_return failures;
}

/// True in a mount namespace where names come from an /etc/hosts that the test may write, and from nowhere else.
/// Anywhere else it runs the test again in one, or skips it, and returns false.
bool with_own_names() {
  if (!variable("COFAB_TEST_OWN_NAMES").empty()) return true;
  const temporary_file hosts("");
  const temporary_file sources("hosts: files\n");
  const auto isolated = [&](std::initializer_list<std::string> command) {
    std::vector<std::string> whole{
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        R"(mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@")",
        "sh",
        hosts.path(),
        sources.path(),
        "env",
        "COFAB_TEST_OWN_NAMES=1",
        "RESOLV_MULTI=on"};
    whole.insert(whole.end(), command);
    return run_program(whole);
  };
  if (host() != "127.0.0.1" || isolated({"true"}).status != 0) {
    skip("needs loopback, and the right to make a mount namespace");
    return false;
  }
  std::string name = doctest::getContextOptions()->currentTest->m_name;
  std::ranges::replace(name, ',', '?');
  const outcome inner = isolated({process::in_role("").front(), "--test-case=" + name});
  CHECK_MESSAGE((inner.status == 0 && contains(inner.output, "1 passed, 0 failed, 0 skipped")), inner.output);
  return false;
}

void name_hosts(std::initializer_list<int> last_bytes) {
  std::ofstream hosts("/etc/hosts");
  for (const int last : last_bytes) hosts << "127.0.0." << last << " store.test\n";
}

std::string port_in(const std::string& address) { return address.substr(address.rfind(':')); }

bool shares_ports() { return !on_device() || connectionless(); }

TEST_CASE("replicas: every address of a name gets at least a quarter of the calls") {
  if (!with_own_names()) return;
  stage on;
  on.run([&]() -> task<> {
    std::deque<store> stores;
    const std::string port = port_in(stores.emplace_back(on.server, "127.0.0.2:0").address);
    for (const char* const other : {"127.0.0.3", "127.0.0.4"}) stores.emplace_back(on.server, other + port);
    name_hosts({2, 3, 4});
    const rpc::channel channel(on.client, "store.test" + port);
    for (int count = 0; count < 300; ++count) {
      co_await who(channel);
      if (channel.peers().size() < 3) co_await on.client.async_sleep(10ms);  // Calls must not outrun the dials.
    }
    for (const store& next : stores) CHECK(next.calls >= 75);
    MESSAGE("calls: ", stores[0].calls, ", ", stores[1].calls, " and ", stores[2].calls);
  });
}

TEST_CASE("replicas: a name is looked up again in time and on failure, and a lookup that fails loses no server") {
  if (!with_own_names()) return;
  stage on;
  on.run([&]() -> task<> {
    store first(on.server, "127.0.0.2:0");
    const std::string port = port_in(first.address);
    store second(on.server, "127.0.0.3" + port);
    const std::string name = "store.test" + port;
    const rpc::channel brief(on.client, name, {.max_wait = patient(200ms)});
    CHECK(co_await error_of(who(brief)) == errc::host_not_found);

    const rpc::channel eager(on.client, name, {.lookup_interval = 5ms});
    const rpc::channel lazy(on.client, name, {.lookup_interval = 1h});
    const started_call early(eager, "who", "");
    name_hosts({2});
    CHECK(co_await early.result() == success);
    CHECK(co_await who(lazy) == first.address);

    name_hosts({3});
    while (co_await who(eager) != second.address) {
    }
    co_await until_connected(eager, 1);
    CHECK(co_await who(lazy) == first.address);
    co_await first.handlers.async_drain();
    CHECK(co_await who(lazy) == second.address);

    name_hosts({});
    const std::uint64_t opened = on.client.stats().sessions_opened;
    for (int count = 0; count < 20; ++count) {
      CHECK(co_await who(eager) == second.address);
      co_await on.client.async_sleep(2ms);
    }
    CHECK(on.client.stats().sessions_opened == opened);
  });
}

TEST_CASE("replicas: set_addresses keeps the servers that stay, and lets those that go finish their calls") {
  stage on;
  on.run([&]() -> task<> {
    store going(on.server);
    store staying(on.server);
    const rpc::channel channel(on.client, going.address);
    going.stuck = true;
    const started_call running(channel, "who", "");
    co_await eventually(on.client, [&] { return going.calls == 1; });
    CHECK(refusal_of([&] { channel.set_addresses({staying.address, "no port"}); }).code == errc::invalid_address);

    channel.set_addresses({});
    const started_call waiting(channel, "who", "");
    const auto late = co_await channel.async_try_call("who", "", cofab::within(1ms));
    CHECK(contains(late.message(), "no addresses"));
    channel.set_addresses({staying.address});
    CHECK(co_await waiting.result() == success);
    CHECK(waiting.text() == staying.address);
    going.stuck = false;
    CHECK(co_await running.result() == success);
    co_await eventually(on.client, [&] { return channel.peers().size() == 1; });

    const cofab::session kept = channel.peers().front();
    channel.set_addresses({going.address, staying.address});
    co_await until_connected(channel, 2);
    CHECK(channel.peers().front() == kept);
  });
}

TEST_CASE("replicas: a key's scores keep their values") {
  // These were computed apart from this code, in Python, from what docs/wire-format.md says.
  CHECK(rpc::detail::key_score("10.0.0.1:7471")("alice") == 0x5c53b9e010d0d61);
  CHECK(rpc::detail::key_score("10.0.0.2:7471")("alice") == 0x560c744c113f3a24);
  CHECK(rpc::detail::key_score("[fd00::1]:7471")("") == 0x9b7e2f3bca935ce9);
}

TEST_CASE("replicas: a key goes to its server from the first call, and only a new or lost server's keys move") {
  stage on({.connect_timeout = patient(20s)});
  on.run([&]() -> task<> {
    std::deque<store> stores;
    std::vector<std::string> addresses;
    while (stores.size() < 4) addresses.push_back(stores.emplace_back(on.server).address);
    const std::vector<std::string> three(addresses.begin(), addresses.end() - 1);
    const rpc::channel channel(on.client, three);
    constexpr std::size_t keys = 200;
    std::vector<std::string> homes;
    while (homes.size() < keys) {
      const std::string key = std::to_string(homes.size());
      const std::string home = co_await who(channel, key);
      CHECK(home ==
            std::ranges::max(three, {}, [&key](const auto& next) { return rpc::detail::key_score(next)(key); }));
      homes.push_back(home);
    }

    channel.set_addresses(addresses);
    std::size_t moved = 0;
    for (std::size_t key = 0; key < keys; ++key) {
      const std::string home = co_await who(channel, std::to_string(key));
      CHECK((home == homes[key] || home == addresses.back()));
      moved += home == homes[key] ? 0 : 1;
    }
    CHECK((moved > keys / 12 && moved < keys * 5 / 12));  // A quarter, within five deviations.

    co_await stores.back().handlers.async_drain();
    for (std::size_t key = 0; key < keys; ++key) CHECK(co_await who(channel, std::to_string(key)) == homes[key]);
  });
}

TEST_CASE("replicas: a key does not spend all its time on a server that never finishes connecting") {
  stage on;
  asio::io_context never_run;
  const cofab::listener silent = cofab::runtime(never_run).listen(any_port());
  on.run([&]() -> task<> {
    store well(on.server);
    const rpc::channel channel(on.client, {silent.address(), well.address});
    const rpc::detail::key_score lost(silent.address());
    const rpc::detail::key_score other(well.address);
    rpc::call_options options;
    for (options.key = ""; lost(*options.key) < other(*options.key);) *options.key += 'x';
    options.deadline = on.client.now() + patient(600ms);
    const started_call held(channel, "who", "", options);
    CHECK(co_await who(channel) == well.address);
    CHECK(co_await held.result() == success);
  });
}

TEST_CASE("replicas: one stuck server of three costs a few calls of 150, and is tried again later") {
  stage on;
  on.run([&]() -> task<> {
    std::array stores{store(on.server), store(on.server), store(on.server)};
    const rpc::channel channel(on.client, {stores[0].address, stores[1].address, stores[2].address});
    co_await until_connected(channel, 3);
    stores[1].stuck = true;
    const std::size_t failures = co_await failures_of(channel, 150);
    CHECK(failures <= 5);
    MESSAGE(failures, " of 150 failed");

    stores[1].stuck = false;
    for (stores[1].calls = 0; stores[1].calls < 10; co_await on.client.async_sleep(1ms))
      co_await failures_of(channel, 1);
  });
}

TEST_CASE("replicas: a stuck server's keys go elsewhere, and the last server is never left out") {
  stage on;
  on.run([&]() -> task<> {
    std::array stores{store(on.server), store(on.server)};
    const rpc::channel channel(on.client, {stores[0].address, stores[1].address});
    co_await until_connected(channel, 2);
    rpc::call_options options;
    options.key = "one key";
    const std::size_t home = co_await who(channel, options.key) == stores[0].address ? 0 : 1;
    stores[home].stuck = true;
    CHECK(co_await failures_of(channel, 3, options) == 3);
    CHECK(co_await who(channel, options.key) == stores[1 - home].address);

    stores[home].stuck = false;
    co_await stores[1 - home].handlers.async_drain();
    CHECK(co_await failures_of(channel, 5, options) == 0);
  });
}

TEST_CASE("replicas: only calls that waited with no answer between them count, and probes grow rarer") {
  rpc::detail::answer_watch watch;
  const auto at = [](std::chrono::milliseconds time) { return std::chrono::steady_clock::time_point(1h + time); };
  for (int count = 0; count < 10; ++count) CHECK(!watch.on_miss(at(0ms), at(1ms)));
  watch.on_answer(at(10ms));
  for (int count = 0; count < 10; ++count) CHECK(!watch.on_miss(at(9ms), at(100ms)));
  for (const bool is_last : {false, false, true}) CHECK(watch.on_miss(at(11ms), at(100ms)) == is_last);
  CHECK((!watch.wants_probe(at(1099ms), true) && watch.wants_probe(at(1100ms), true)));
  CHECK((!watch.wants_probe(at(31'099ms), false) && watch.wants_probe(at(31'100ms), false)));
  auto now = 1100ms;
  for (const auto pause : {2s, 4s, 8s, 16s, 30s, 30s}) {
    watch.on_probe(at(now));
    now += pause;
    CHECK((!watch.wants_probe(at(now - 1ms), true) && watch.wants_probe(at(now), true)));
  }
  watch.on_answer(at(now));
  CHECK(!watch.is_stuck());
}

TEST_CASE("replicas: a client that was admitted as its server began to drain hears that its calls did not run") {
  service on;
  on.run([&]() -> task<> {
    const cofab::listener door = on.server.listen(any_port());
    const rpc::client client(on.client, co_await on.client.async_connect(door.address()));
    const started_call sent(client, "echo", "");
    on.handlers.serve(door);
    const pending drained;
    on.handlers.async_drain(drained.token());
    CHECK(co_await sent.result() == errc::server_draining);
    CHECK(co_await drained.result() == success);
  });
}

TEST_CASE("replicas: listeners share a port only if all ask, and a secret is proved whichever of them answers") {
  const cofab::options both{.secret = "what they all know"};
  stage on(both);
  const cofab::listen_options shared{.reuse_port = true};
  if (!shares_ports()) {
    const refusal refused = refusal_of([&] { (void)on.server.listen(any_port(), shared); });
    CHECK(refused.code == errc::not_supported);
    CHECK_MESSAGE(contains(refused.text, "cannot share a port"), refused.text);
    return;
  }
  on.run([&]() -> task<> {
    const cofab::listener alone = on.server.listen(any_port());
    CHECK(refusal_of([&] { (void)on.server.listen(alone.address(), shared); }).code == errc::address_in_use);
    store older(on.server, any_port(), shared);
    CHECK(refusal_of([&] { (void)on.server.listen(older.address); }).code == errc::address_in_use);
    store newer(cofab::runtime(on.io, both), older.address, shared);
    const cofab::region page = on.client.allocate(past_frames, access::remote_write);
    for (std::size_t count = 0; count < openings(16, 4) || older.calls == 0 || newer.calls == 0; ++count) {
      const rpc::client client(on.client, co_await on.client.async_connect(older.address));
      co_await client.async_call<void>("fill", "", rpc::loan(page));
    }
  });
}

TEST_CASE("replicas: a server that has drained is dialled again without a pause") {
  stage on;
  on.run([&]() -> task<> {
    const store older(on.server);
    const rpc::channel channel(on.client, older.address);
    co_await who(channel);
    co_await older.handlers.async_drain();
    co_await eventually(on.client, [&] { return on.client.stats().sessions == 0; });
    const store newer(cofab::runtime(on.io), older.address);
    // Its sessions would not show it in time: on verbs, a dial begins on another thread.
    const auto& dials = cofab::detail::count_of_mark<"a channel dials a server again">.times;
    const auto has_dialled = [&, before = dials.load()] { return dials != before; };
    const started_call call(channel, "who", "");
    for (int turns = 0; turns < 20 && !has_dialled(); ++turns) co_await on.client.async_sleep(1us);
    CHECK(has_dialled());
    CHECK(co_await call.result() == success);
  });
}

task<> keep_calling(rpc::channel channel, cofab::region page, const bool& done, std::size_t& calls) {
  while (!done) {
    ++calls;
    fill(page.bytes(), canary);
    co_await channel.async_call<void>("fill", "", rpc::loan(page));
    CHECK(holds(page.bytes(), 1));
  }
}

TEST_CASE("replicas: a rolling restart of three under load fails no call, whether or not they share their ports") {
  const cofab::options both{.secret = "what they all know"};
  for (const bool overlaps : {true, false}) {
    if (overlaps && !shares_ports()) continue;
    stage on(both);
    on.run([&]() -> task<> {
      const cofab::listen_options how{.reuse_port = overlaps};
      std::deque<store> lives;
      while (lives.size() < 3) lives.emplace_back(on.server, any_port(), how);
      const rpc::channel channel(on.client, {lives[0].address, lives[1].address, lives[2].address});
      bool done = false;
      std::size_t calls = 0;
      std::vector<pending> callers;
      while (callers.size() < 8)
        callers.push_back(spawn(
            on.client, keep_calling(channel, on.client.allocate(past_frames, access::remote_write), done, calls)));
      const auto is_busy = [&] { return lives.back().calls >= 5 || std::ranges::any_of(callers, &pending::done); };
      for (std::size_t older = 0; older < openings(9, 3); ++older) {
        co_await eventually(on.client, is_busy);
        const cofab::runtime successor(on.io, both);
        if (overlaps) lives.emplace_back(successor, lives[older].address, how);
        co_await lives[older].handlers.async_drain();
        if (!overlaps) lives.emplace_back(successor, lives[older].address, how);
      }
      co_await eventually(on.client, is_busy);
      done = true;
      for (const pending& next : callers) CHECK(co_await next.result() == success);
      MESSAGE(calls, " calls");
    });
  }
}

}  // namespace
}  // namespace test
