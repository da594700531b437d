// Promises 3, 5 and 9: tokens, cancellation, the loop, and destruction in any order.
#include <cofab/cofab.hpp>

#include <asio/experimental/awaitable_operators.hpp>
#include <asio/experimental/channel.hpp>
#if COFAB_ASIO_VERSION < 102400
#include <asio/experimental/deferred.hpp>
#endif

#include <numeric>
#include <thread>

#include "support/tampering.hpp"

using namespace test;
using cofab::region;
using cofab::session;
using cofab::within;

namespace {

#if COFAB_ASIO_VERSION < 102400
constexpr auto deferred = asio::experimental::deferred;
#else
constexpr auto deferred = asio::deferred;
#endif

template <class T>
struct counting_allocator {
  using value_type = T;

  explicit counting_allocator(std::array<int, 2>& into) : counts(&into) {}
  template <class U>
  counting_allocator(const counting_allocator<U>& other) : counts(other.counts) {}
  bool operator==(const counting_allocator&) const = default;

  T* allocate(std::size_t n) {
    ++(*counts)[0];
    return std::allocator<T>().allocate(n);
  }
  void deallocate(T* block, std::size_t n) {
    ++(*counts)[1];
    std::allocator<T>().deallocate(block, n);
  }

  std::array<int, 2>* counts;
};

task<> stream_for_ever(session peer, region source, cofab::remote_region target) {
  for (std::size_t size = 1;; size = (size * 7 % source.size()) + 1) {
    co_await peer.async_send(source.bytes().first(size));
    co_await peer.async_write(source.slice(0, size), target);
    co_await peer.async_read(target, source.slice(0, size));
  }
}

task<> nothing() { co_return; }

constexpr int job_count = 20;

task<> give_jobs(cofab::runtime runtime, std::string address) {
  const session worker = co_await runtime.async_connect(address);
  for (int job = 0; job < job_count; ++job) co_await worker.async_send("job");
  co_await worker.async_receive();
}

task<> drain_for_ever(session peer) {
  for (;;) co_await peer.async_receive();
}

}  // namespace

TEST_CASE("callbacks, futures and deferred operations all work, and none completes inside its call") {
  stage s;
  std::future<cofab::message> future;
  s.run_connected([&](session a, session b) -> task<> {
    const std::array<pending, 3> immediate;
    a.async_send("callback", immediate[0].token());
    a.async_write(region(), cofab::remote_region(), immediate[1].token());
    s.client.async_connect("nonsense", immediate[2].token());
    for (const pending& next : immediate) CHECK(!next.done());
    CHECK((co_await b.async_receive()).text() == "callback");

    auto later = a.async_send("deferred", within(1s, deferred));
    CHECK(a.stats().messages_sent == 1);
    co_await std::move(later)(asio::use_awaitable);
    CHECK((co_await b.async_receive(deferred)(asio::use_awaitable)).text() == "deferred");

    future = b.async_receive(asio::use_future);
    co_await a.async_send("future");
  });
  CHECK(future.get().text() == "future");
}

TEST_CASE("a handler's executor and allocator are honoured") {
  stage s;
  asio::thread_pool elsewhere(1);
  std::atomic<int> ran_elsewhere = 0;
  std::array<int, 2> counts{};
  s.run_connected([&](session a, session /*b*/) -> task<> {
    auto there = asio::bind_executor(elsewhere, [&](std::error_code) {
      ran_elsewhere += elsewhere.get_executor().running_in_this_thread() ? 1 : 0;
    });
    a.async_send("x", there);
    a.async_send("x", within(1s, there));
    s.client.allocate(8, access::remote_read).async_revoke(there);
    a.async_send(
        "x", asio::bind_allocator(counting_allocator<void>(counts), [&](std::error_code) { CHECK(counts[1] == 1); }));
    co_await a.async_close();
  });
  elsewhere.join();
  CHECK(ran_elsewhere == 3);
  CHECK((counts == std::array{1, 1}));
}

TEST_CASE("cancelling an accept, a connect, a receive or a sleep ends it at once and loses nothing") {
  for (const auto type : {asio::cancellation_type::terminal, asio::cancellation_type::partial,
                          asio::cancellation_type::total, asio::cancellation_type::all}) {
    stage s;
    s.run_connected([&](session a, session b) -> task<> {
      const cofab::listener listener = s.server.listen(any_port());
      const std::array<pending, 6> waits;
      listener.async_accept(waits[0].token());
      s.client.async_connect(listener.address(), waits[1].token());
      s.client.async_connect("localhost:0", waits[2].token());
      b.async_receive(waits[3].token());
      b.async_wait_readable(within(1h, waits[4].token()));
      s.client.async_sleep(std::chrono::hours::max(), waits[5].token());
      for (const pending& next : waits) next.cancel(type);
      for (const pending& next : waits) CHECK(co_await next.result() == aborted);

      const std::vector<std::byte> bytes = pattern(MiB, 1);
      const pending sending;
      a.async_send(bytes, sending.token());
      co_await b.async_wait_readable();
      const pending half_way;
      b.async_receive(half_way.token());
      half_way.cancel(type);
      CHECK(co_await half_way.result() == aborted);
      CHECK(holds((co_await b.async_receive()).bytes(), 1));
      CHECK(co_await sending.result() == success);
    });
  }
}

TEST_CASE("a send or write that the fabric does not hold is withdrawn, and the session goes on") {
  bool refusing = false;
  tampering controls;
  controls.refuse = [&](post what) { return refusing && what == post::write; };
  stage s;
  s.client = tampered_runtime(s.io, controls);
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::byte> bytes = pattern(MiB, 1);
    CHECK(co_await error_of(a.async_send(bytes, within(20ms))) == errc::timed_out);

    // Four take all of the window that they can, and the link has room for only some of them at once.
    const std::array<pending, 7> ops;
    for (std::size_t index = 0; index < 6; ++index) a.async_send(std::span(bytes).first(131'000), ops[index].token());
    for (std::size_t index = 5; index > 0; --index)
      ops[index].cancel(index % 2 == 0 ? asio::cancellation_type::total : asio::cancellation_type::partial);
    std::size_t sent = 0;
    for (std::size_t index = 0; index < 6; ++index) {
      const std::error_code result = co_await ops[index].result();
      CHECK((result == aborted || (!result && sent++ == index)));
    }
    CHECK((sent >= 1 && sent <= 4));

    const region target = s.server.allocate(past_frames, access::remote_write);
    const region source = s.client.allocate(past_frames);
    fill(source.bytes(), 1);
    refusing = true;
    // Where no post can be refused, it waits behind one that takes all the room.
    const region ahead = s.server.allocate(8 * MiB, access::remote_write);
    if (!makes_posts()) a.async_write(s.client.allocate(ahead.size()), ahead.remote(), asio::detached);
    a.async_write(source, target.remote(), ops[6].token());
    ops[6].cancel();
    refusing = false;
    CHECK(co_await ops[6].result() == aborted);

    co_await a.async_send("next");
    for (; sent > 0; --sent) CHECK((co_await b.async_receive()).size() == 131'000);
    CHECK((co_await b.async_receive()).text() == "next");
    co_await a.async_close();
    CHECK(all_zero(target.bytes()));
  });
}

TEST_CASE("a cancelled write that finishes within the grace reports success") {
  stage s({.cancel_grace = 30s});
  s.run_connected([&](session a, session b) -> task<> {
    const region target = s.server.allocate(past_frames, access::remote_write);
    const region source = s.client.allocate(past_frames);
    co_await a.async_write(source, target.remote());
    fill(source.bytes(), 1);
    co_await a.async_write(source, target.remote(), within(0s));
    CHECK(holds(target.bytes(), 1));
    co_await round_trip(a, b);
  });
}

TEST_CASE("within never loses a message, whenever its time comes") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    for (std::uint64_t round = 0; round < scaled(2000, 100); ++round) {
      co_await a.async_send(asio::buffer(&round, sizeof round));
      cofab::message got;
      for (auto limit = std::chrono::microseconds(round % 40); got.size() == 0; limit *= 2) {
        try {
          got = co_await b.async_receive(within(limit));
        } catch (const thrown& failure) {
          REQUIRE(failure.code() == std::errc::timed_out);
        }
      }
      REQUIRE(std::memcmp(got.bytes().data(), &round, sizeof round) == 0);
    }
  });
}

TEST_CASE("within takes deadlines and Asio's own operations, and async_wait_readable works under ||") {
  using asio::experimental::awaitable_operators::operator||;
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const auto deadline = std::chrono::steady_clock::now() + 20ms;
    CHECK(co_await error_of(b.async_receive(within(deadline))) == errc::timed_out);
    CHECK(std::chrono::steady_clock::now() >= deadline);
    asio::steady_timer never(s.io, 1h);
    CHECK(co_await error_of(never.async_wait(within(1ms))) == errc::timed_out);
    CHECK(co_await error_of(asio::co_spawn(s.io, drain_for_ever(b), within(1ms))) == errc::timed_out);

    co_await a.async_send("kept");
    CHECK((co_await (b.async_wait_readable() || never.async_wait(asio::use_awaitable))).index() == 0);
    CHECK((co_await b.async_receive(within(std::chrono::steady_clock::time_point::max()))).text() == "kept");
  });
}

TEST_CASE("a handler that throws leaves the others queued") {
  stage s;
  session_pair ends;
  asio::co_spawn(s.io, connect(s.client, s.server),
                 [&](const std::exception_ptr&, session_pair made) { ends = std::move(made); });
  while (!ends.accepted) s.io.run_one();
  const pending behind;
  ends.dialled.async_send("one", [](std::error_code) { throw std::logic_error("from a handler"); });
  ends.dialled.async_send("two", behind.token());
  ends = {};
  CHECK_THROWS_AS(s.io.run(), std::logic_error);
  s.io.run();
  CHECK(behind.done());
}

TEST_CASE("operations that are always ready do not starve the io_context") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    a.abort();
    bool fired = false;
    asio::steady_timer timer(s.io, 1ms);
    timer.async_wait([&](std::error_code) { fired = true; });
    while (!fired) REQUIRE(co_await error_of(a.async_send("x")) == errc::closed);
  });
}

TEST_CASE("an idle runtime sleeps, and a busy one does not") {
  stage s({.spin = 20ms});
  s.run_connected([&](session a, session b) -> task<> {
    co_await s.client.async_sleep(100ms);
    const std::uint64_t before = s.client.stats().sleeps;
    const auto used = cpu_time();
    co_await s.client.async_sleep(500ms);
    CHECK(cpu_time() - used < 250ms);
    const std::uint64_t idle = s.client.stats().sleeps;
    CHECK((idle > before && idle < before + 20));
    for (int round = 0; round < 200; ++round) co_await round_trip(a, b);
    CHECK(s.client.stats().sleeps - idle < 100);
  });
}

TEST_CASE("with no spin, no wake-up is lost") {
  stage s({.spin = 0us, .peer_timeout = 1h});  // No heartbeat comes to the rescue.
  s.run_connected([&](session a, session b) -> task<> {
    const region target = s.server.allocate(20'000, access::remote_read_write);
    const std::vector<cofab::transfer> burst(8, cofab::transfer(s.client.allocate(20'000), target.remote()));
    for (std::size_t round = 0; round < scaled(300, 20); ++round) {
      co_await a.async_write_batch(burst);
      co_await a.async_read_batch(burst);
      co_await round_trip(a, b);
    }
    CHECK(a.stats().bytes_read == scaled(300, 20) * 8 * 20'000);
  });
}

TEST_CASE("objects may be destroyed in any order, with operations pending") {
  std::array<std::size_t, 5> order{};
  std::iota(order.begin(), order.end(), 0);
  const std::size_t step = connectionless() ? scaled(7, 11) : scaled(1, 11);
  std::size_t count = 0;
  do {
    if (count++ % step != 0) continue;
    auto io = std::make_unique<asio::io_context>(1);
    auto runtime = std::make_unique<cofab::runtime>(*io);
    cofab::listener listener = runtime->listen(any_port());
    auto memory = std::make_shared<std::vector<std::byte>>(MiB);
    const std::weak_ptr<void> owner = memory;
    region exposed = runtime->register_memory(*memory, access::remote_read_write, memory);
    memory.reset();
    session_pair ends;
    runtime->async_connect(listener.address(), [&](std::error_code, session made) { ends.dialled = std::move(made); });
    listener.async_accept([&](std::error_code, session made) { ends.accepted = std::move(made); });
    while (!ends.dialled || !ends.accepted) io->run_one();
    asio::co_spawn(*io, drain_for_ever(ends.accepted), asio::detached);
    ends.dialled.async_read(exposed.remote(), exposed, within(1h, asio::detached));
    listener.async_accept(asio::detached);
    runtime->async_connect(listener.address(), asio::detached);
    runtime->async_sleep(1h, asio::detached);
    runtime->allocate(8, access::remote_read).async_revoke(asio::detached);
    for (std::size_t turn = 0; turn < count % 7; ++turn) io->run_one();

    const std::array<std::function<void()>, 5> destroy{[&] { io.reset(); }, [&] { runtime.reset(); },
                                                       [&] { listener = {}; }, [&] { exposed = {}; },
                                                       [&] { ends = {}; }};
    for (const std::size_t next : order) {
      destroy[next]();
      if (!io && ends.dialled) CHECK_THROWS_AS(ends.dialled.async_send("late", asio::detached), cofab::error);
    }
    CHECK(owner.expired());
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("a thousand shutdowns under load") {
  std::size_t descriptors = 0;
  for (std::size_t round = 0; round < openings(1000, 8); ++round) {
    if (round == 1) descriptors = open_descriptors();
    asio::io_context io{1};
    const cofab::runtime runtime(io);
    session_pair ends;
    asio::co_spawn(io, connect(runtime, runtime),
                   [&](const std::exception_ptr&, session_pair made) { ends = std::move(made); });
    while (!ends.accepted) io.run_one();
    const region memory = runtime.allocate(400'000, access::remote_read_write);
    asio::co_spawn(io, stream_for_ever(ends.dialled, memory, memory.remote()), asio::detached);
    asio::co_spawn(io, drain_for_ever(ends.accepted), asio::detached);
    for (std::size_t turn = 0; turn < round * 37 % 101; ++turn) io.run_one();
    if (round % 4 == 0) continue;
    if (round % 4 == 1) ends.dialled.abort();
    if (round % 4 == 2) ends.accepted.abort();
    if (round % 4 == 3) ends.accepted.async_close(asio::detached);
    ends = {};
    io.run();
    REQUIRE(runtime.stats().operations_in_flight + runtime.stats().sessions == 0);
  }
  CHECK(open_descriptors() == descriptors);
}

TEST_CASE("within gives timed_out inside other tokens, on channels, and for work on another thread") {
  stage s;
  asio::thread_pool elsewhere(1);
  s.run_connected([&](session /*a*/, session b) -> task<> {
#if COFAB_ASIO_VERSION >= 102801  // An older one's adapters do not compile around it.
    asio_code code;
    co_await b.async_receive(asio::redirect_error(within(1ms), code));
    CHECK(code == errc::timed_out);
#endif
    CHECK(co_await error_of(b.async_receive(within(std::chrono::system_clock::now()))) == errc::timed_out);
    CHECK(co_await error_of(b.async_receive(within(std::chrono::system_clock::time_point::min()))) == errc::timed_out);
    asio::experimental::channel<void(asio_code, int)> silent(s.io);
    CHECK(co_await error_of(silent.async_receive(within(1ms))) == errc::timed_out);
    co_await asio::co_spawn(elsewhere.get_executor(), nothing(), within(1h));
  });
  elsewhere.join();
}

TEST_CASE("slow handlers in a row do not hold back heartbeats") {
  stage s;
  asio::io_context other_io{1};
  const cofab::runtime impatient(other_io, {.peer_timeout = patient(600ms)});
  const cofab::listener listener = s.server.listen(any_port());
  asio::co_spawn(other_io, give_jobs(impatient, listener.address()), asio::detached);
  const std::jthread client([&] { other_io.run(); });
  s.run([&]() -> task<> {
    const session boss = co_await listener.async_accept();
    listener.close();
    for (int job = 0; job < job_count; ++job) {
      co_await boss.async_receive();
      std::this_thread::sleep_for(patient(60ms));  // The work.
    }
    co_await boss.async_send("done");
    CHECK(co_await error_of(boss.async_receive()) == eof);
  });
}

TEST_CASE("a destructor may start an operation while the io_context is being destroyed") {
  bool started = false;
  {
    stage s;
    asio::co_spawn(s.io, connect(s.client, s.server), [&](const std::exception_ptr&, session_pair ends) {
      const std::shared_ptr<void> guard(nullptr, [&started, peer = ends.dialled](void*) {
        peer.async_close(within(1s, asio::detached));
        started = true;
      });
      ends.accepted.async_receive([guard](std::error_code, const cofab::message&) {});
      s.io.stop();
    });
    s.io.run();
    CHECK(!started);
  }
  CHECK(started);
}
