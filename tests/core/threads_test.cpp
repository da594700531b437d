// Thread-per-core. CI also runs this file alone, under ThreadSanitizer.
#include <sched.h>

#include <latch>
#include <thread>

#include "support/stage.hpp"

#include <asio/experimental/awaitable_operators.hpp>

using namespace test;
using cofab::endpoint_kind;
using cofab::region;
using cofab::remote_region;
using cofab::runtime_group;
using cofab::session;

namespace {

constexpr std::size_t threads = 3;

/// Tells each client which thread it reached, and then echoes.
task<> attend(session peer, std::size_t index) {
  co_await peer.async_send(std::to_string(index));
  for (;;) {
    const cofab::message next = co_await peer.async_receive();
    co_await peer.async_send(next.bytes());
  }
}

task<> serve(cofab::listener listener, std::size_t index) {
  for (;;) asio::co_spawn(listener.get_executor(), attend(co_await listener.async_accept(), index), asio::detached);
}

/// A group that serves in the background for as long as this lives.
struct server {
  explicit server(const cofab::options& settings = {})
      : group(threads, settings), listeners(group.listen(any_port())) {}
  server(const server&) = delete;
  server& operator=(const server&) = delete;
  ~server() { group.stop(); }

  void start() {
    runner = std::jthread([this] { group.run([this](std::size_t index) { return serve(listeners[index], index); }); });
  }

  /// Has one of the group's own threads work something out.
  template <class Question>
  auto ask(std::size_t index, Question question) {
    return asio::post(group[index].get_executor(), std::packaged_task<decltype(question())()>(question)).get();
  }

  runtime_group group;
  std::vector<cofab::listener> listeners;
  std::string address = listeners.front().address();
  std::jthread runner;
};

/// One session with each of the server's threads, by index.
task<std::vector<session>> dial_each(cofab::runtime from, std::string address) {
  std::vector<session> peers(threads);
  for (std::size_t count = 0; count < threads; ++count) {
    const session peer = co_await from.async_connect(address);
    const cofab::message index = co_await peer.async_receive();
    peers.at(std::stoul(std::string(index.text()))) = peer;
  }
  co_return peers;
}

task<> check_echo(session peer, std::size_t size) {
  const std::vector<std::byte> bytes = pattern(size, size);
  co_await peer.async_send(bytes);
  CHECK(holds((co_await peer.async_receive()).bytes(), size));
}

/// Every thread of one group dials the other, and uses one region of each through the sessions that it gets.
void check_group_to_group(cofab::options settings) {
  settings.connect_timeout = settings.peer_timeout = patient(10s);  // Six endpoints may be opening on one CPU.
  constexpr std::size_t share = 256 * KiB;
  server other(settings);
  const region target = other.group[1].allocate(8 + (threads * share), access::remote_read_write);
  const remote_region remote = remote_region::decode(target.remote().encode());
  other.start();
  runtime_group group(threads, settings);
  const region local = group[0].allocate(threads * share);
  const std::size_t rounds = scaled(20, 3);
  std::array<std::string, threads> reached;
  group.run([&](std::size_t index) -> task<> {
    const session peer = co_await group[index].async_connect(other.address);
    reached.at(index) = (co_await peer.async_receive()).text();
    const region ours = local.slice(index * share, share);
    const remote_region theirs = remote.slice(8 + (index * share), share);
    for (std::size_t round = 0; round < rounds; ++round) {
      fill(ours.bytes(), round + index);
      co_await peer.async_write(ours, theirs);
      std::ranges::fill(ours.bytes(), std::byte{});
      co_await peer.async_read(theirs, ours);
      CHECK(holds(ours.bytes(), round + index));
      co_await peer.async_fetch_add(remote, 1);
      co_await check_echo(peer, round % 2 == 0 ? 64 : 200 * KiB);
    }
  });
  std::ranges::sort(reached);
  CHECK((reached == std::array<std::string, threads>{"0", "1", "2"}));
  other.group.stop();
  other.runner.join();
  std::uint64_t total = 0;
  std::memcpy(&total, target.bytes().data(), sizeof total);
  CHECK(total == threads * rounds);
}

void check_idle_threads_sleep(cofab::options settings) {
  settings.peer_timeout = 1h;  // No heartbeats.
  settings.spin = 0us;
  server other(settings);
  other.start();
  stage s(settings);
  s.run([&]() -> task<> {
    const std::vector<session> peers = co_await dial_each(s.client, other.address);
    const auto sleeps = [&other](std::size_t index) {
      return other.ask(index, [&other, index] { return other.group[index].stats().sleeps; });
    };
    for (const std::size_t busy : {std::size_t{0}, threads - 1}) {
      const std::size_t idle = threads - 1 - busy;
      co_await check_echo(peers[busy], 64);
      const std::uint64_t before = sleeps(idle);
      const std::size_t rounds = scaled(500, 100);
      for (std::size_t round = 0; round < rounds; ++round) co_await check_echo(peers[busy], 64);
      CHECK(sleeps(idle) - before < rounds / 5);
    }
  });
}

refusal group_refusal(std::size_t count, const cofab::options& settings, cofab::affinity placement = {}) {
  return refusal_of([&] { const runtime_group group(count, settings, placement); });
}

}  // namespace

TEST_CASE("threads: sessions are spread, and one region with one descriptor serves them all") {
  check_group_to_group({});
}

TEST_CASE("threads: a group shares its domains, except where a newer libfabric would make its threads wait") {
  asio::io_context io;
  const std::uint64_t alone = cofab::runtime(io).stats().domains;
  const runtime_group group(threads);
  const bool apart = !connectionless() && !variable("LD_LIBRARY_PATH").empty();
  CHECK(group[0].stats().domains == (apart ? threads * alone : alone));
  const region memory = group[1].allocate(64, access::remote_write);
  CHECK(group[2].stats().registrations == group[2].stats().domains);
}

TEST_CASE("threads: an idle thread stays asleep while another is busy") { check_idle_threads_sleep({}); }

TEST_CASE("threads: a revocation on one thread stops the writes that every thread is taking") {
  server other;
  const region target = other.group[0].allocate(threads * 64 * KiB, access::remote_write);
  other.start();
  stage s;
  s.run([&]() -> task<> {
    const region source = s.client.allocate(64 * KiB);
    fill(source.bytes(), 1);
    const auto keep_writing = [source](session peer, remote_region to) -> task<> {
      for (;;) co_await peer.async_write(source, to);
    };
    const std::vector<session> peers = co_await dial_each(s.client, other.address);
    std::vector<pending> writers;
    for (const session& peer : peers) {
      const remote_region share = target.remote().slice(writers.size() * source.size(), source.size());
      co_await peer.async_write(source, share);
      writers.push_back(spawn(s.client, keep_writing(peer, share)));
    }
    co_await target.async_revoke();
    fill(target.bytes(), 2);
    for (const pending& writer : writers) CHECK(co_await writer.result() == errc::access_denied);
    CHECK(holds(target.bytes(), 2));
  });
}

TEST_CASE("threads: a region's owner is released once, after the last thread's handle") {
  runtime_group group(threads);
  auto memory = std::make_shared<std::array<std::byte, 64>>();
  const std::weak_ptr<void> owner = memory;
  region travelling = group[0].register_memory(*memory, access::remote_read, memory);
  memory.reset();
  for (int hop = 0; hop < 100; ++hop) std::jthread([&travelling] { travelling = travelling.slice(0, 64); });
  region copy = travelling;
  travelling = {};
  CHECK(!owner.expired());
  copy = {};
  CHECK(owner.expired());
}

TEST_CASE("threads: stopping delivers what was sent, closes in order, and frees the address") {
  server other;
  other.start();
  stage s;
  s.run([&]() -> task<> {
    const std::vector<session> peers = co_await dial_each(s.client, other.address);
    for (const session& peer : peers) co_await peer.async_send("last");
    for (const session& peer : peers) co_await peer.async_wait_readable();
    other.group.stop();
    for (const session& peer : peers) {
      CHECK((co_await peer.async_receive()).text() == "last");
      CHECK(co_await error_of(peer.async_receive()) == eof);
      co_await peer.async_close();
    }
    other.runner.join();
    CHECK(co_await error_of(s.client.async_connect(other.address)) == errc::connection_refused);
  });
  for (std::size_t index = 0; index < threads; ++index) CHECK(other.group[index].stats().sessions_lost == 0);
  CHECK(refusal_of([&] { other.group.run({}); }).code == errc::closed);
}

TEST_CASE("threads: a cancelled body may finish with its sessions before they close") {
  server other;
  other.start();
  runtime_group group(2);
  std::atomic<int> connected = 0;
  std::atomic<int> finished = 0;
  group.run([&](std::size_t index) -> task<> {
    const session peer = co_await group[index].async_connect(other.address);
    co_await peer.async_receive();
    if (++connected == 2) group.stop();
    asio_code cancelled;
    co_await group[index].async_sleep(1h, asio::redirect_error(asio::use_awaitable, cancelled));
    co_await asio::this_coro::reset_cancellation_state();
    for (std::size_t round = 0; round <= 20 * index; ++round) co_await check_echo(peer, 64);
    ++finished;
  });
  CHECK(finished == 2);
}

TEST_CASE("threads: clients go to the listeners that are still open") {
  server other;
  other.listeners[0].close();
  other.listeners[2].close();
  other.runner = std::jthread([&other] {
    other.group.run([&other](std::size_t index) -> task<> {
      if (index == 1) co_await serve(other.listeners[1], 1);
    });
  });
  stage s;
  s.run([&]() -> task<> {
    for (int count = 0; count < 3; ++count) {
      const session peer = co_await s.client.async_connect(other.address);
      CHECK((co_await peer.async_receive()).text() == "1");
    }
  });
}

TEST_CASE("threads: an exception stops every thread, and comes out of run") {
  for (const bool in_handler : {false, true}) {
    runtime_group group(threads);
    std::latch begun(threads);
    std::atomic<std::size_t> cancelled = 0;
    const auto body = [&](std::size_t index) -> task<> {
      begun.arrive_and_wait();
      asio::co_spawn(group[index].get_executor(), group[index].async_sleep(1h), asio::detached);
      if (index == 1 && !in_handler) throw std::logic_error("on purpose");
      if (index == 1) asio::post(group[index].get_executor(), [] { throw std::logic_error("on purpose"); });
      cancelled += co_await error_of(group[index].async_sleep(1h)) == aborted ? 1 : 0;
    };
    CHECK_THROWS_AS(group.run(body), std::logic_error);
    CHECK(cancelled == (in_handler ? threads : threads - 1));
  }
}

TEST_CASE("threads: a stop is no failure for a body that waits on two things") {
  using namespace asio::experimental::awaitable_operators;
  runtime_group group(2);
  const auto body = [&group](std::size_t index) -> task<> {
    if (index == 0) asio::post(group[0].get_executor(), [&group] { group.stop(); });
    co_await (group[index].async_sleep(1h) || group[index].async_sleep(2h));
  };
  CHECK_NOTHROW(group.run(body));
}

TEST_CASE("threads: stopping one io_context shuts the group down") {
  runtime_group group(threads);
  std::latch begun(threads);
  std::atomic<std::size_t> cancelled = 0;
  group.run([&](std::size_t index) -> task<> {
    begun.arrive_and_wait();
    if (index == 1) group[index].get_executor().context().stop();
    cancelled += co_await error_of(group[index].async_sleep(1h)) == aborted ? 1 : 0;
  });
  CHECK(cancelled == threads);
}

TEST_CASE("threads: pinning gives each a CPU of its own, and what cannot be had is refused") {
  cpu_set_t allowed;
  REQUIRE(::sched_getaffinity(0, sizeof allowed, &allowed) == 0);
  const auto cpus = static_cast<std::size_t>(CPU_COUNT(&allowed));
  runtime_group group(std::min(cpus, threads), {}, cofab::affinity::one_cpu_each);
  std::vector<int> places(group.size());
  group.run([&places](std::size_t index) -> task<> {
    cpu_set_t own;
    CHECK((::sched_getaffinity(0, sizeof own, &own) == 0 && CPU_COUNT(&own) == 1));
    places[index] = ::sched_getcpu();
    co_return;
  });
  CHECK(std::ranges::adjacent_find(places, std::greater_equal()) == places.end());
  CHECK(contains(group_refusal(cpus + 1, {}, cofab::affinity::one_cpu_each).text, "only " + std::to_string(cpus)));
  CHECK(group_refusal(0, {}).code == errc::invalid_argument);
  CHECK(refusal_of([&] { (void)group[group.size()]; }).code == errc::out_of_range);
}

TEST_CASE("threads: a scalable endpoint carries every thread's sessions, with either kind of receiving") {
  SKIP_UNLESS(one_stream(), "it uses the sockets provider, so once with the default is enough");
  for (const endpoint_kind kind : {endpoint_kind::scalable, endpoint_kind::scalable_shared_receive}) {
    CAPTURE(static_cast<int>(kind));
    check_group_to_group({.provider = "sockets", .endpoints = kind});
    check_idle_threads_sleep({.provider = "sockets", .endpoints = kind});

    server other({.provider = "sockets", .endpoints = kind});
    other.start();
    stage plain({.provider = "sockets"});
    plain.run([&]() -> task<> {
      const std::vector<session> peers = co_await dial_each(plain.client, other.address);
      for (const session& peer : peers) co_await check_echo(peer, 64);
    });
  }
}

TEST_CASE("threads: a scalable endpoint that cannot be had is refused when the group is made") {
  SKIP_UNLESS(one_stream(), "it uses the sockets provider, so once with the default is enough");
  CHECK(group_refusal(16, {.provider = "sockets", .endpoints = endpoint_kind::scalable}).code == success);
  const refusal too_many = group_refusal(17, {.provider = "sockets", .endpoints = endpoint_kind::scalable});
  CHECK(too_many.code == errc::limit_reached);
  CHECK_MESSAGE((contains(too_many.text, "17 transmit") && contains(too_many.text, "at most 16")), too_many.text);
  for (const char* const name : {"tcp", "shm"}) {
    const refusal none = group_refusal(2, {.provider = name, .endpoints = endpoint_kind::scalable});
    CHECK(none.code == errc::not_supported);
    CHECK_MESSAGE((contains(none.text, "no scalable endpoints") && contains(none.text, "default")), none.text);
  }
}
