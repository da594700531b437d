// use_awaiter and task; regions as messages; pools; and what a steady or an idle session does not pay for.
#include <cofab/task.hpp>

#include <thread>

#include "support/relay.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::region;
using cofab::session;
using cofab::use_awaiter;

namespace {

cofab::task<std::string> ask(session peer, std::string question) {
  co_await peer.async_send(std::move(question), use_awaiter);
  co_return std::string((co_await peer.async_receive(use_awaiter)).text());
}

cofab::task<> answer_for_ever(session peer, std::shared_ptr<void> /*witness*/ = {}) {
  for (;;) {
    const cofab::message next = co_await peer.async_receive(use_awaiter);
    co_await peer.async_send(next.bytes(), use_awaiter);
  }
}

cofab::task<std::unique_ptr<int>> at_once(int value) { co_return std::make_unique<int>(value); }

cofab::task<int> use_every_kind(cofab::runtime client, cofab::runtime server) {
  const cofab::listener listener = server.listen(any_port());
  const session a = co_await client.async_connect(listener.address(), use_awaiter);
  const session b = co_await listener.async_accept(use_awaiter);
  cofab::spawn(server.get_executor(), answer_for_ever(b), asio::detached);
  CHECK(co_await ask(a, "hello") == "hello");

  const region target = server.allocate(8, access::remote_read_write);
  const region local = client.allocate(8);
  local.bytes()[0] = std::byte{3};
  co_await a.async_write(local, target.remote(), use_awaiter);
  CHECK(co_await a.async_fetch_add(target.remote(), 1, use_awaiter) == 3);
  co_await a.async_read(target.remote(), local, use_awaiter);
  CHECK(local.bytes()[0] == std::byte{4});
  co_await target.async_revoke(use_awaiter);

  std::error_code code;
  try {
    co_await a.async_receive(cofab::within(1ms, use_awaiter));
  } catch (const thrown& failure) {
    code = failure.code();
  }
  CHECK(code == errc::timed_out);
  asio::steady_timer timer(client.get_executor(), 1ms);
  co_await timer.async_wait(use_awaiter);
  co_await a.async_close(use_awaiter);

  int sum = 0;
  for (int count = 0; count < 200'000; ++count) sum += *co_await at_once(1);  // The stack must not grow with them.
  co_return sum;
}

/// A coroutine type that knows nothing of cofab. It starts at once, and its owner may destroy it at any time.
struct eager {
  struct promise_type {
    eager get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    [[nodiscard]] std::suspend_never initial_suspend() const noexcept { return {}; }
    [[nodiscard]] std::suspend_always final_suspend() const noexcept { return {}; }
    void return_void() const noexcept {}
    [[noreturn]] void unhandled_exception() const noexcept { std::terminate(); }
    // As some libraries' do, it moves what it awaits.
    auto await_transform(auto awaiter) const { return awaiter; }
  };

  std::coroutine_handle<promise_type> frame;
};

eager fetch(session peer, std::string& into, bool limited) {
  if (limited) into = (co_await peer.async_receive(cofab::within(1h, use_awaiter))).text();
  if (!limited) into = (co_await peer.async_receive(use_awaiter)).text();
}

eager read_into(session peer, cofab::remote_region from, region to, bool limited) {
  if (limited) co_await peer.async_read(from, to, cofab::within(1h, use_awaiter));
  if (!limited) co_await peer.async_read(from, to, use_awaiter);
}

// Older Asio adapts only tokens whose result has one type for every operation.
#if COFAB_ASIO_VERSION >= 102800
cofab::task<> read_as_task(session peer, cofab::remote_region from, region to, bool& resumed) {
  asio_code ignored;
  co_await peer.async_read(from, to, asio::redirect_error(use_awaiter, ignored));
  resumed = true;
}

eager await_spawned(session peer, cofab::task<> child) {
  co_await cofab::spawn(peer.get_executor(), std::move(child), use_awaiter);
}

eager fetch_code(session peer, asio_code& into) {
  co_await peer.async_receive(asio::redirect_error(use_awaiter, into));
}
#endif

cofab::task<> bounce(session a, session b, std::size_t rounds) {
  for (; rounds > 0; --rounds) {
    co_await a.async_send("ping", use_awaiter);
    co_await b.async_receive(use_awaiter);
  }
}

std::uint64_t registrations(const stage& s) {
  return s.client.stats().internal_registrations + s.server.stats().internal_registrations;
}

}  // namespace

TEST_CASE("a task awaits every kind of operation, other tasks, and other tokens") {
  stage s;
  s.run([&]() -> task<> { CHECK(co_await cofab::spawn(s.io, use_every_kind(s.client, s.server)) == 200'000); });
  CHECK(refusal_of([&] { cofab::spawn(s.io, cofab::task<>(), asio::detached); }).code == errc::null_handle);
}

TEST_CASE("a task's failure and its cancellation reach whoever spawned it") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    CHECK(co_await error_of(cofab::spawn(s.io, answer_for_ever(b), cofab::within(1ms))) == errc::timed_out);
    // Its operations are always ready, so the cancellation finds none pending.
    const pending busy;
    cofab::spawn(s.io, bounce(a, b, SIZE_MAX), busy.token());
    co_await s.client.async_sleep(1ms);
    busy.cancel();
    CHECK(co_await busy.result() == aborted);
    a.abort();
    CHECK(co_await error_of(cofab::spawn(s.io, ask(a, "anyone?"))) == errc::closed);
  });
}

TEST_CASE("destroying the io_context destroys the tasks that wait on it") {
  const auto sleep = [](cofab::runtime on, std::shared_ptr<void> /*witness*/) -> cofab::task<> {
    co_await on.async_sleep(1h, use_awaiter);
  };
  const auto witness = std::make_shared<int>();
  {
    stage s;
    asio::co_spawn(s.io, connect(s.client, s.server), [&](const std::exception_ptr&, session_pair ends) {
      cofab::spawn(s.io, answer_for_ever(ends.dialled, witness), asio::detached);
      cofab::spawn(s.io, answer_for_ever(ends.accepted, witness), asio::detached);
      cofab::spawn(s.io, sleep(s.client, witness), asio::detached);
      asio::post(s.io, [&] {
        cofab::spawn(s.io, sleep(s.client, witness), asio::detached);  // This one never starts.
        s.io.stop();
      });
    });
    s.io.run();
    CHECK(witness.use_count() == 5);
  }
  CHECK(witness.use_count() == 1);
}

TEST_CASE("a coroutine type that is not cofab's can await, and be destroyed while it does") {
  for (const bool limited : {false, true}) {
    stage s;
    s.run_connected([&](session a, session b) -> task<> {
      std::string got;
      fetch(b, got, limited).frame.destroy();
      const eager second = fetch(b, got, limited);
      co_await a.async_send("kept");
      const std::function<bool()> done = [&] { return second.frame.done(); };
      co_await until(s.client, done);
      second.frame.destroy();
      CHECK(got == "kept");

      const region source = s.server.allocate(MiB, access::remote_read);
      const region sink = s.client.allocate(MiB);
      read_into(a, source.remote(), sink, limited).frame.destroy();
      fill(sink.bytes(), canary);
      co_await a.async_read(source.remote(), s.client.allocate(MiB));
      CHECK(holds(sink.bytes(), canary));
      CHECK(s.client.stats().operations_in_flight + s.server.stats().operations_in_flight == 0);
    });
  }
}

#if COFAB_ASIO_VERSION >= 102800
TEST_CASE("nothing that a destroyed coroutine was waiting for goes on to use its frame") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    std::error_code untouched;
    fetch_code(b, untouched).frame.destroy();
    co_await round_trip(a, b);
    CHECK(untouched == success);

    const region source = s.server.allocate(64 * MiB, access::remote_read);
    bool resumed = false;
    const eager parent = await_spawned(a, read_as_task(a, source.remote(), s.client.allocate(64 * MiB), resumed));
    while (a.stats().operations_in_flight == 0) co_await asio::post(s.io, asio::use_awaitable);
    parent.frame.destroy();
    CHECK(a.stats().operations_in_flight == 0);
    a.abort();
    CHECK(co_await error_of(b.async_wait_closed()) == errc::peer_lost);
    CHECK(!resumed);
    const eager redirected = fetch_code(b, untouched);
    const std::function<bool()> done = [&] { return redirected.frame.done(); };
    co_await until(s.server, done);
    redirected.frame.destroy();
    CHECK(untouched == errc::peer_lost);
  });
}
#endif

TEST_CASE("a region, or a gathered sequence, is one message at every size, and can be received into a region") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region from = s.client.allocate((3 * MiB) + 1);
    const region into = s.server.allocate(from.size() + 8);
    for (const std::size_t size : std::array<std::size_t, 7>{0, 5, 16'000, 70'000, 200'000, MiB, from.size()}) {
      for (const bool gathers : {false, true}) {
        CAPTURE(size);
        const region message = from.slice(0, size);
        fill(message.bytes(), size + (gathers ? 1 : 0));
        const asio::const_buffer all(message.bytes().data(), size);
        const std::vector<asio::const_buffer> parts{
            asio::buffer(all, size / 3), {}, asio::buffer(all + (size / 3), size / 3), all + (2 * (size / 3))};
        const pending sending;
        gathers ? a.async_send_gather(std::vector(parts), sending.token()) : a.async_send(message, sending.token());
        if (size != 0) {
          const pending too_small;
          b.async_receive_into(into.slice(0, size - 1), too_small.token());
          CHECK(co_await too_small.result() == errc::message_too_large);
          CHECK(too_small.number() == size);
        }
        CHECK(co_await b.async_receive_into(into.slice(8, size)) == size);
        CHECK(holds(into.bytes().subspan(8, size), size + (gathers ? 1 : 0)));
        CHECK(all_zero(into.bytes().first(8)));
        CHECK(co_await sending.result() == success);
      }
    }
    CHECK(co_await error_of(a.async_send(region())) == errc::null_handle);
    CHECK(co_await error_of(b.async_receive_into(region())) == errc::null_handle);
  });
}

TEST_CASE("cancelling a receive into a region loses no message that comes in frames") {
  SKIP_UNLESS(on_ring(), "elsewhere a large message is written");
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region into = s.server.allocate(32 * MiB);
    a.async_send(pattern(into.size(), 1), asio::detached);
    const pending receiving;
    b.async_receive_into(into, receiving.token());
    while (all_zero(into.bytes().first(64))) co_await s.server.async_sleep(0s);
    receiving.cancel(asio::cancellation_type::total);
    CHECK(co_await receiving.result() == aborted);
    fill(into.bytes(), canary);
    CHECK(holds((co_await b.async_receive()).bytes(), 1));
    CHECK(holds(into.bytes(), canary));
  });
}

TEST_CASE("a receive into a region that is half written ends only once the fabric has let go") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  for (const bool closes : {false, true}) {
    stage s;
    s.run([&]() -> task<> {
      relayed link(s);
      co_await link.open();
      const auto& [listener, wire, client, a, b] = link;
      const region into = s.server.allocate(200'000);
      wire.allow(relay::to_server, 30'000);
      a.async_send(pattern(into.size(), 1), asio::detached);
      const pending receiving;
      b.async_receive_into(into, receiving.token());
      co_await until_touched(s.server, into.bytes());
      closes ? b.async_close(asio::detached) : receiving.cancel(asio::cancellation_type::partial);
      co_await s.server.async_sleep(0s);
      CHECK(!receiving.done());

      receiving.cancel();
      CHECK(co_await receiving.result() == aborted);
      fill(into.bytes(), canary);
      wire.release(relay::to_server);
      co_await wire.finished();
      if (!closes) CHECK(holds((co_await b.async_receive()).bytes(), 1));
      CHECK(holds(into.bytes(), canary));
    });
  }
}

TEST_CASE("async_wait_closed tells how a session ended, and takes no message") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    CHECK(co_await error_of(b.async_wait_closed(cofab::within(1ms))) == errc::timed_out);
    co_await a.async_send("last words");
    a.async_close(asio::detached);
    co_await b.async_wait_closed();
    co_await a.async_wait_closed();
    CHECK((co_await b.async_receive()).text() == "last words");

    const session_pair other = co_await connect(s.client, s.server);
    other.dialled.abort();
    CHECK(co_await error_of(other.accepted.async_wait_closed()) == errc::peer_lost);
    CHECK(co_await error_of(other.dialled.async_wait_closed()) == errc::closed);
  });
}

TEST_CASE("a pool has one registration, and a block comes back from any thread with its last slice") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const cofab::pool blocks(s.server, 100, 2, access::remote_write);
    CHECK(s.server.stats().registrations == s.server.stats().domains);
    region first = co_await blocks.async_acquire();
    region second = blocks.try_acquire();
    CHECK((first.size() == 100 && second.bytes().data() == first.bytes().data() + 128));
    CHECK((!blocks.try_acquire() && blocks.available() == 0));
    CHECK(co_await error_of(blocks.async_acquire(cofab::within(1ms))) == errc::timed_out);
    CHECK(co_await error_of(first.slice(0, 1).async_revoke()) == errc::invalid_argument);

    const region source = s.client.allocate(100);
    fill(source.bytes(), 1);
    co_await a.async_write(source, second.remote());
    CHECK((holds(second.bytes(), 1) && all_zero(first.bytes())));

    region part;
    std::jthread([&] { part = second.slice(10, 10); }).join();
    second = {};
    CHECK(blocks.available() == 0);
    std::jthread giver;
    asio::post(s.io, [&] { giver = std::jthread([last = std::move(part)]() mutable { last = {}; }); });
    CHECK(holds((co_await blocks.async_acquire()).bytes(), 1));
  });
  const region outlives = cofab::pool(s.server, 8, 1).try_acquire();
  CHECK(all_zero(outlives.bytes()));
  CHECK(refusal_of([&] { cofab::pool(s.server, 0, 1); }).code == errc::invalid_argument);
  CHECK(refusal_of([&] { cofab::pool(s.server, SIZE_MAX / 2, 3); }).code == errc::limit_reached);
  CHECK(refusal_of([] { (void)cofab::pool().available(); }).code == errc::null_handle);
}

TEST_CASE("once warm, large messages register nothing") {
  stage s({.peer_timeout = 1h});
  s.run_connected([&](session a, session b) -> task<> {
    co_await warm_rail(s, a);
    const region from = s.client.allocate(300'000);
    std::uint64_t warm = 0;
    for (std::size_t round = 0; round < 20; ++round) {
      if (round == 2) warm = registrations(s);
      fill(from.bytes(), round);
      const pending sending;
      round % 2 == 0 ? a.async_send(from, sending.token()) : a.async_send(from.bytes(), sending.token());
      CHECK(holds((co_await b.async_receive()).bytes(), round));
      CHECK(co_await sending.result() == success);
    }
    CHECK(registrations(s) == warm);
  });
}

TEST_CASE("small reads and writes share frames where the target's loop does the work") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region target = s.server.allocate(64 * 64, access::remote_read_write);
    const region local = s.client.allocate(target.size());
    fill(local.bytes(), 1);
    for (const bool reading : {false, true}) {
      const std::uint64_t before = a.stats().frames_sent + b.stats().frames_sent;
      const std::array<pending, 64> all;
      for (std::size_t index = 0; index < all.size(); ++index) {
        const region here = local.slice(64 * index, 64);
        const cofab::remote_region there = target.remote().slice(64 * index, 64);
        reading ? a.async_read(there, here, all[index].token()) : a.async_write(here, there, all[index].token());
      }
      for (const pending& next : all) CHECK(co_await next.result() == success);
      const std::uint64_t frames = a.stats().frames_sent + b.stats().frames_sent - before;
      if (traits_of(a).target_moves_data) CHECK((frames >= 2 && frames <= 12));
      CHECK(holds((reading ? local : target).bytes(), 1));
      std::ranges::fill(local.bytes(), std::byte{});
    }
  });
}

TEST_CASE("an idle session gives its buffers back, and still takes a burst") {
  stage s({.peer_timeout = patient(400ms)});
  s.run_connected([&](session a, session b) -> task<> {
    const std::function<bool()> lean = [&] {
      return std::max(a.stats().pinned_bytes, b.stats().pinned_bytes) <= 32 * KiB;
    };
    CHECK(lean());
    const auto pinned = [&] { return s.client.stats().pinned_bytes + s.server.stats().pinned_bytes; };
    const std::uint64_t of_endpoints = provider() == "efa" ? pinned() : 0;
    for (int round = 0; round < 2; ++round) {
      const std::vector<std::byte> bytes = pattern(16'000, 1);
      for (int count = 0; count < 8; ++count) REQUIRE(a.try_send(bytes));
      for (int count = 0; count < 60; ++count) a.async_send(bytes, asio::detached);
      a.async_send(pattern(MiB, 1), asio::detached);
      for (int count = 0; count < 69; ++count) REQUIRE(holds((co_await b.async_receive()).bytes(), 1));
      CHECK(!lean());
      co_await until(s.client, lean);
    }
    const std::function<bool()> pools_are_lean = [&] { return pinned() <= of_endpoints + (128 * KiB); };
    co_await until(s.client, pools_are_lean);
  });
}
