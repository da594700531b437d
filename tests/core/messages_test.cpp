// Promises 2 and 6: messages, back-pressure, refused posts and the orderly close.
#include "support/heap_counter.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::message;
using cofab::session;

namespace {

// Nothing, inject sizes, MTUs, a page, a frame, two frames, the eager limits, and the first and largest chunks.
std::vector<std::size_t> boundary_sizes() {
  std::vector<std::size_t> sizes{0, 1, 2};
  for (const std::size_t edge : std::initializer_list<std::size_t>{
           72, 120, 248, 1024, 1500, 4096, 8 * KiB, 9000, (16 * KiB) - 8, 16 * KiB, (32 * KiB) - 52, 64 * KiB,
           128 * KiB, 192 * KiB, MiB, scaled(4 * MiB, 256 * KiB)}) {
    sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  }
  return sizes;
}

task<> send_each(session peer, std::vector<std::size_t> sizes) {
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const std::vector<std::byte> bytes = pattern(sizes[index], index);
    co_await peer.async_send(bytes);
  }
}

task<> receive_each(session peer, std::vector<std::size_t> sizes) {
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const message got = co_await peer.async_receive();
    REQUIRE(got.size() == sizes[index]);
    REQUIRE(holds(got.bytes(), index));
  }
}

task<> exchange(cofab::runtime on, session from, session to, std::vector<std::size_t> sizes) {
  const pending sending = spawn(on, send_each(from, sizes));
  co_await receive_each(to, sizes);
  CHECK(co_await sending.result() == success);
}

task<> use_everything(cofab::runtime client, cofab::runtime server, session a, session b) {
  std::vector<std::size_t> sizes{0, 10, 5000, 50'000, 300'000, 10};
  co_await exchange(client, a, b, sizes);
  co_await exchange(client, b, a, sizes);
  const cofab::region target = server.allocate(300'000, access::remote_read_write);
  const cofab::region local = client.allocate(target.size());
  CHECK(co_await a.async_fetch_add(target.remote(), 5) == 0);
  CHECK(co_await a.async_fetch_add(target.remote(), 5) == 5);
  fill(local.bytes(), 1);
  co_await a.async_write(local, target.remote());
  CHECK(holds(target.bytes(), 1));
  fill(target.bytes(), 2);
  co_await a.async_read(target.remote(), local);
  CHECK(holds(local.bytes(), 2));
  co_await target.async_revoke();
  co_await a.async_close();
}

}  // namespace

TEST_CASE("messages of every boundary size arrive whole and in order") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    CHECK(a.provider().starts_with(provider()));
    co_await exchange(s.client, a, b, boundary_sizes());
    co_await exchange(s.client, b.lane(1), a.lane(1), boundary_sizes());
    const std::vector<std::size_t> huge(1, scaled(100 * MiB, 9 * MiB) + 3);
    co_await exchange(s.client, b, a, huge);
  });
}

TEST_CASE("concurrent sends and receives are served in the order they were started") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::array<std::size_t, 5> kinds{3, 140'000, 0, 20'000, 900};
    const std::size_t count = scaled(200, 30);
    std::vector<std::vector<std::byte>> sent;
    std::vector<std::size_t> completed;
    const std::vector<pending> receives(count);
    for (std::size_t index = 0; index < count; ++index) {
      sent.push_back(pattern(kinds[index % kinds.size()], index));
      a.async_send(sent.back(), [&completed, index](std::error_code code) { completed.push_back(code ? 0 : index); });
    }
    for (const pending& next : receives) b.async_receive(next.token());
    for (std::size_t index = 0; index < count; ++index) {
      REQUIRE(co_await receives[index].result() == success);
      REQUIRE(std::ranges::equal(receives[index].message().bytes(), sent[index]));
    }
    co_await a.async_close();
    CHECK(completed.size() == count);
    CHECK(std::ranges::is_sorted(completed));
  });
}

TEST_CASE("the first small message leaves at once, and those behind it share frames") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::size_t> warming(100, 10'000);  // An idle peer's receives are small.
    co_await exchange(s.client, a, b, warming);
    co_await round_trip(a, b);
    co_await s.client.async_sleep(0s);
    const std::uint64_t before = a.stats().frames_sent;
    CHECK(a.try_send("first"));
    CHECK(a.stats().frames_sent == before + 1);
    const std::vector<std::byte> bytes = pattern(64, 0);
    for (int count = 0; count < 1000; ++count) REQUIRE(a.try_send(bytes));
    for (int count = 0; count < 1001; ++count) co_await b.async_receive();
    CHECK(a.stats().frames_sent <= before + (provider() == "efa" ? 12 : 7));  // Its packets are half the size.
    CHECK(!b.try_receive());
    const std::vector<std::byte> large(20'000);
    CHECK(!a.try_send(large));
  });
}

TEST_CASE("a sender whose window stays full for longer than the timeout stays alive") {
  stage s({.peer_timeout = patient(400ms)});
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::size_t> sizes(scaled(20'000, 1500), 1000);
    const pending one = spawn(s.client, send_each(a, sizes));
    // Heartbeats must still get through.
    CHECK(co_await error_of(a.lane(1).async_receive(cofab::within(patient(700ms)))) == errc::timed_out);
    CHECK(!one.done());
    CHECK(a.stats().credit_stalls > 0);
    CHECK(a.stats().bytes_sent <= 512 * KiB);
    co_await receive_each(b, sizes);
    CHECK(co_await one.result() == success);
  });
}

TEST_CASE("a slow receiver slows its own sender, and no other session or lane") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::size_t> sizes(1000, 2000);
    const pending blocked = spawn(s.client, send_each(a, sizes));
    const session_pair other = co_await connect(s.client, s.server);
    co_await exchange(s.client, other.dialled, other.accepted, sizes);
    co_await round_trip(a, b);
    CHECK(!blocked.done());
    co_await receive_each(b, sizes);
  });
}

TEST_CASE("a large message takes no memory until it is received") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    co_await warm_rail(s, a);
    const std::uint64_t frames_before = a.stats().frames_sent;
    const std::vector<std::byte> bytes = pattern(2 * MiB, 1);
    const std::uint64_t held = s.server.stats().receive_memory;
    const pending sending;
    a.async_send(bytes, sending.token());
    co_await b.async_wait_readable();
    co_await round_trip(a, b);
    CHECK(!sending.done());
    CHECK(s.server.stats().receive_memory == held);

    CHECK(!b.try_receive());
    CHECK(s.server.stats().receive_memory == held + bytes.size());
    co_await b.async_wait_readable();
    CHECK(s.server.stats().receive_memory == held + bytes.size());
    const std::optional<message> got = b.try_receive();
    REQUIRE(got);
    CHECK(holds(got->bytes(), 1));
    CHECK(co_await sending.result() == success);
    if (has_rma(a)) CHECK(a.stats().frames_sent - frames_before < 40);  // It was written, not copied through frames.
    CHECK(s.server.stats().receive_memory == held);
  });
}

TEST_CASE("a large message goes through frames when either side cannot register it, or is at its limit") {
  for (const bool at_limit : {false, true}) {
    for (const bool sender_fails : {false, true}) {
      std::size_t failures = 0;
      tampering controls;
      controls.fail_registration = [&](std::size_t size) { return size > MiB + (MiB / 2) && ++failures != 0; };
      stage s;
      (sender_fails ? s.client : s.server) =
          tampered_runtime(s.io, controls, {.max_pinned_bytes = at_limit ? 2 * MiB : 64 * MiB});
      s.run_connected([&](session a, session b) -> task<> {
        const std::vector<std::size_t> sizes{3 * MiB, 7, (2 * MiB) + 1};
        const bool registers = has_rma(a) && (!sender_fails || traits_of(a).registers_local_memory);
        // A sender registers its bytes only as a rail reaches them.
        if (registers && sender_fails && !at_limit) co_await warm_rail(s, a);
        co_await exchange(s.client, a, b, sizes);
        CHECK((failures != 0) == (registers && !at_limit));
        CHECK((a.stats().frames_sent > 70) == (registers || !has_rma(a)));
      });
    }
  }
}

TEST_CASE("a message over either side's limit is refused at once, and the session goes on") {
  stage s({}, {.max_message_size = 1000});
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::byte> bytes(1001);
    CHECK(co_await error_of(a.async_send(bytes)) == std::errc::message_size);
    CHECK(co_await error_of(b.async_send(bytes)) == errc::message_too_large);
    CHECK(!a.try_send(bytes));
    co_await a.async_send(asio::buffer(bytes, 1000));
    CHECK((co_await b.async_receive()).size() == 1000);
    CHECK(a.stats().errors == 1);
  });
}

TEST_CASE("EAGAIN on any kind of post never reaches the user") {
  SKIP_UNLESS(makes_posts(), "the simulation refuses the packets of other links");
  for (const post kind : {post::receive, post::send, post::inject, post::write, post::read, post::atomic}) {
    CAPTURE(static_cast<int>(kind));
    std::size_t posts = 0;
    tampering controls;
    controls.refuse = [&](post what) { return what == kind && ++posts % 4 != 0; };
    stage s;
    s.client = tampered_runtime(s.io, controls);
    s.server = tampered_runtime(s.io, controls, {.native_atomics = true});
    s.run_connected([&](session a, session b) -> task<> {
      co_await use_everything(s.client, s.server, a, b);
      const bool used =
          kind == post::atomic ? traits_of(a).native_atomics : kind != post::inject || traits_of(a).inject_size > 20;
      CHECK((s.client.stats().refused_posts > 0) == used);
    });
  }
}

TEST_CASE("a refused post is retried without spinning, and holds up no other session") {
  SKIP_UNLESS(makes_posts(), "the simulation refuses the packets of other links");
  std::size_t attempts = 0;
  bool refusing = true;
  tampering controls;
  controls.refuse = [&](post what) { return what == post::write && refusing && ++attempts != 0; };
  stage s({.spin = 0us, .peer_timeout = 1h});
  s.client = tampered_runtime(s.io, controls, s.server.settings());
  s.run_connected([&](session a, session b) -> task<> {
    const session_pair other = co_await connect(s.client, s.server);
    const cofab::region target = s.server.allocate(past_frames, access::remote_write);
    const pending writing;
    a.async_write(s.client.allocate(past_frames), target.remote(), writing.token());
    const std::function<bool()> tried = [&] { return attempts != 0; };
    co_await until(s.client, tried);
    co_await round_trip(a, b);
    co_await round_trip(other.dialled, other.accepted);

    attempts = 0;
    CHECK(co_await error_of(b.async_receive(cofab::within(200ms))) == errc::timed_out);
    CHECK(attempts > 0);
    CHECK(attempts < 200);
    // Outside the loop's turns, so that only the backstop timer finds it.
    asio::steady_timer later(s.io, 50ms);
    later.async_wait([&refusing](std::error_code) { refusing = false; });
    CHECK(co_await writing.result() == success);
  });
}

TEST_CASE("a post that is refused for ever goes in frames") {
  SKIP_UNLESS(makes_posts(), "the simulation refuses the packets of other links");
  tampering controls;
  controls.refuse = [](post what) { return what == post::read; };
  stage s({.peer_timeout = patient(300ms)});
  s.client = tampered_runtime(s.io, controls, s.server.settings());
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const cofab::region target = s.server.allocate(past_frames, access::remote_read);
    const std::error_code result = co_await error_of(a.async_read(target.remote(), s.client.allocate(past_frames)));
    CHECK(result == success);
  });
}

TEST_CASE("traffic from an earlier session never enters a later one") {
  stage s;
  s.run([&]() -> task<> {
    const cofab::region target = s.server.allocate(MiB, access::remote_write);
    const cofab::region source = s.client.allocate(target.size());
    fill(source.bytes(), 1);
    for (std::size_t round = 0; round < scaled(20, 4); ++round) {
      const session_pair ends = co_await connect(s.client, s.server);
      co_await ends.dialled.async_send(std::to_string(round));
      CHECK((co_await ends.accepted.async_receive()).text() == std::to_string(round));
      CHECK(all_zero(target.bytes()));

      // The server's loop has no turn between these and the abort, so they are all still on their way.
      const pending writing;
      ends.dialled.async_write(source, target.remote(), writing.token());
      while (ends.dialled.try_send(source.bytes().first(1000))) {
      }
      ends.accepted.abort();
      std::ranges::fill(target.bytes(), std::byte{});
      if (round % 2 == 0) ends.dialled.abort();
      co_await writing.result();
    }
  });
}

TEST_CASE("closing delivers what was sent, and the peer then sees the end") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::size_t> sizes(300, 1000);
    co_await b.async_send("never read");
    co_await send_each(a, sizes);
    const pending receiving;
    a.lane(1).async_receive(receiving.token());
    co_await a.async_close();
    CHECK(co_await receiving.result() == errc::closed);
    CHECK(co_await error_of(a.async_receive()) == errc::closed);
    CHECK(co_await error_of(a.async_send("late")) == errc::closed);
    co_await a.async_close();

    co_await receive_each(b, sizes);
    CHECK(co_await error_of(b.async_receive()) == eof);
    CHECK(co_await error_of(b.lane(2).async_wait_readable()) == eof);
    CHECK(co_await error_of(b.async_send("late")) == eof);
    CHECK(!b.is_open());
    CHECK(b.close_reason() == "the peer closed the session");
    co_await b.async_close();
    CHECK(s.client.stats().sessions_lost + s.server.stats().sessions_lost == 0);
  });
}

TEST_CASE("a dropped session lingers until its messages are delivered") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::size_t> sizes(400, 1000);
    co_await b.async_send("never read");
    co_await send_each(std::move(a), sizes);
    co_await receive_each(b, sizes);
    CHECK(co_await error_of(b.async_receive()) == eof);
  });
}

TEST_CASE("both sides close at once, with large messages that neither will receive") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::byte> bytes(MiB);
    const std::array<pending, 4> results;
    a.async_send(bytes, results[0].token());
    b.async_send(bytes, results[1].token());
    a.async_close(results[2].token());
    b.async_close(results[3].token());
    for (std::size_t index = 0; index < 4; ++index)
      CHECK(co_await results[index].result() == (index < 2 ? eof : success));
  });
}

TEST_CASE("closing is bounded when the peer never receives") {
  stage s({.peer_timeout = patient(300ms)});
  s.run_connected([&](session a, session b) -> task<> {
    const std::vector<std::byte> bytes(MiB);
    const pending sending;
    a.async_send(bytes, sending.token());
    CHECK(co_await error_of(a.async_close()) == errc::timed_out);
    CHECK(co_await sending.result() == errc::timed_out);
    CHECK(co_await error_of(b.async_receive()) == errc::peer_lost);
  });
}

TEST_CASE("once warm, small messages and RMA allocate and register nothing") {
  SKIP_UNLESS(!sanitized(), "the sanitizer owns the allocator");
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const cofab::region target = s.server.allocate(4096, access::remote_read_write);
    const cofab::remote_region remote = target.remote();
    const cofab::region local = s.client.allocate(4096);
    const std::size_t rounds = scaled(3000, 200);
    std::uint64_t allocations = 0;
    std::uint64_t registrations = 0;
    for (int pass = 0; pass < 2; ++pass) {
      allocations = heap_allocations();
      registrations = s.client.stats().internal_registrations + s.server.stats().internal_registrations;
      for (std::size_t round = 0; round < rounds; ++round) {
        co_await a.async_send(local.bytes().first(64));
        co_await a.async_send(local.bytes());
        co_await b.async_receive();
        co_await b.async_receive();
        co_await a.async_write(local, remote);
        co_await a.async_read(remote, local);
      }
      allocations = heap_allocations() - allocations;
    }
    // A cache can still meet a new peak, such as a heartbeat during a round; that is not a cost per operation.
    // Nor are two costs that under emulation come every few rounds: the event that rxm allocates every 10 ms on verbs,
    // and a coroutine frame that misses Asio's cache when an await finds its turn's time used up.
    CHECK(allocations < (emulated() ? rounds : rounds / 20));
    CHECK(s.client.stats().internal_registrations + s.server.stats().internal_registrations == registrations);
  });
}

TEST_CASE("a temporary is kept until it has been sent, and a char array is not taken for text") {
  static_assert(!std::convertible_to<char(&)[8], cofab::detail::byte_source>);
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    a.async_send(pattern(200'000, 1), asio::detached);
    const std::vector<std::byte> in_its_place = pattern(200'000, 2);
    CHECK(holds((co_await b.async_receive()).bytes(), 1));
  });
}

TEST_CASE("a large send succeeds although its receiver closes at once") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::array<pending, 2> sends;
    a.async_send(pattern(200'000, 1), sends[0].token());
    a.async_send("behind it", sends[1].token());
    co_await b.async_receive();
    co_await b.async_close();
    for (const pending& next : sends) CHECK(co_await next.result() == success);
  });
}
