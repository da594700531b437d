// Promise 14: programs written without reading the manual.
#include <sys/mman.h>

#include <cofab/cofab.hpp>

#include <asio/experimental/awaitable_operators.hpp>
#include <future>
#include <thread>

#include "support/relay.hpp"
#include "support/remote_peer.hpp"

using namespace test;
using namespace asio::experimental::awaitable_operators;
using cofab::region;
using cofab::session;

namespace {

constexpr std::size_t just_large = (128 * KiB) + 1;

enum class dropper : std::uint8_t { loop_thread, other_thread };

void drop(region& last, dropper on) {
  if (on == dropper::loop_thread) last = {};
  if (on == dropper::other_thread) std::thread([&last] { last = {}; }).join();  // The loop waits for it.
}

task<> send_numbered(session to, std::size_t count, std::size_t size) {
  for (std::size_t number = 0; number < count; ++number) {
    const std::vector<std::byte> bytes = pattern(size, number);
    co_await to.async_send(bytes);
  }
}

task<> receive_numbered(session from, std::size_t count) {
  std::size_t intact = 0;
  for (std::size_t number = 0; number < count; ++number) {
    const cofab::message next = co_await from.async_receive();
    intact += holds(next.bytes(), number) ? 1 : 0;
  }
  CHECK(intact == count);
}

task<> send_then_receive(session to, session from, std::size_t count, std::size_t size) {
  co_await send_numbered(to, count, size);
  co_await receive_numbered(from, count);
}

task<> note_error(task<> body, std::error_code& into) { into = co_await error_of(std::move(body)); }

task<> send_and_end(cofab::runtime on, std::vector<std::string> how) {
  const session peer = co_await on.async_connect(how[0]);
  const std::size_t count = std::stoul(how[1]);
  if (how[2].starts_with("detached")) {
    for (std::size_t number = 0; number < count; ++number)
      peer.async_send(pattern(number == 1 ? MiB : KiB, number), asio::detached);
    const std::vector<std::byte> borrowed(MiB);
    if (how[2] == "detached, and one that borrows") peer.async_send(borrowed, asio::detached);
    std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  }
  co_await send_numbered(peer, count, 300);
  // NOLINTBEGIN(concurrency-mt-unsafe)
  if (how[2] == "exit") std::exit(0);
  if (how[2] == "exit elsewhere") {
    std::thread([] { std::exit(0); }).detach();
    co_await peer.async_receive();
  }
  // NOLINTEND(concurrency-mt-unsafe)
  on.get_executor().context().stop();
}

const role brief_sender("brief_sender", [](const std::vector<std::string>& how) {
  return run_role([&](cofab::runtime on) { return send_and_end(on, how); });
});

const role unheard_sender("unheard_sender", [](const std::vector<std::string>&) {
  asio::io_context frozen{1};
  asio::io_context io{1};
  const cofab::options settings{.peer_timeout = patient(300ms)};
  const cofab::listener listener = cofab::runtime(frozen, settings).listen(any_port());
  session peer;
  cofab::runtime(io, settings).async_connect(listener.address(), [&](std::error_code, session made) { peer = made; });
  while (!peer) {
    io.run_for(1ms);
    frozen.run_for(1ms);
  }
  return peer.try_send("one") && peer.try_send("two") ? 0 : 1;
});

}  // namespace

// Memory

TEST_CASE("memory without an owner is left alone once its last handle has gone") {
  remote_peer writer;
  stage s;
  s.run([&]() -> task<> {
    for (std::size_t round = 0; round < scaled(24, 4); ++round) {
      CAPTURE(round);
      co_await writer.dial(s.client);
      const session peer = std::move(writer.link);
      std::vector<std::byte> memory(round % 4 < 2 ? 16 * KiB : MiB);
      region exposed = s.client.register_memory(memory, access::remote_write);
      co_await peer.lane(1).async_send(exposed.remote().encode());
      co_await until_touched(s.client, memory);
      co_await check_echo(peer);

      drop(exposed, round % 2 == 0 ? dropper::loop_thread : dropper::other_thread);
      fill(memory, canary);
      for (int trip = 0; trip < 3; ++trip) co_await check_echo(peer);
      CHECK(holds(memory, canary));
    }
  });
}

TEST_CASE("half a write stops when memory without an owner goes, even under a revocation") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  for (const bool revoking : {false, true}) {
    stage s({.cancel_grace = 60s});
    s.run([&]() -> task<> {
      relayed link(s);
      co_await link.open();
      std::vector<std::byte> memory(past_frames);
      region exposed = s.server.register_memory(memory, access::remote_write);
      const pending writing = co_await half_a_write(s, link, exposed);
      const pending revocation;
      if (revoking) exposed.async_revoke(revocation.token());
      drop(exposed, dropper::other_thread);
      fill(memory, canary);
      link.wire.release(relay::to_server);
      CHECK(co_await writing.result() == errc::access_denied);
      if (revoking) CHECK(co_await revocation.result() == success);
      CHECK(holds(memory, canary));
    });
  }
}

TEST_CASE("a region without an owner can be dropped and unmapped while another thread's loop is writing it") {
  stage s;
  const cofab::listener listener = s.server.listen(any_port());
  std::jthread worker;
  s.run([&]() -> task<> {
    const session a = co_await s.client.async_connect(listener.address());
    const session b = co_await listener.async_accept();
    listener.close();
    for (const std::size_t size : {16 * KiB, MiB}) {
      const region source = s.client.allocate(size);
      fill(source.bytes(), 1);
      for (std::size_t round = 0; round < scaled(20, 2); ++round) {
        void* const pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        region exposed = s.server.register_memory({static_cast<std::byte*>(pages), size}, access::remote_write);
        const cofab::remote_region target = exposed.remote();
        co_await a.async_write(source, target);
        worker = std::jthread([last = std::move(exposed), pages, size]() mutable {
          last = {};
          ::mprotect(pages, size, PROT_NONE);
        });
        std::error_code result;
        while (!result) result = co_await error_of(a.async_write(source, target));
        CHECK(result == errc::access_denied);
        worker.join();
        ::munmap(pages, size);
      }
    }
  });
}

TEST_CASE("the descriptor of a pool's block ends with the block") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const cofab::pool blocks(s.server, past_frames, 1, access::remote_write);
    const region source = s.client.allocate(past_frames);
    for (const std::size_t size : {std::size_t{100}, past_frames}) {
      region block = co_await blocks.async_acquire();
      const cofab::remote_region stale = block.slice(0, size).remote();
      fill(source.bytes(), size);
      co_await a.async_write(source.slice(0, size), stale);
      CHECK(holds(block.bytes().first(size), size));

      block = {};
      block = co_await blocks.async_acquire();
      fill(block.bytes(), canary);
      (void)block.remote();
      CHECK(co_await error_of(a.async_write(source.slice(0, size), stale)) == errc::access_denied);
      CHECK(holds(block.bytes(), canary));
    }
  });
}

TEST_CASE("a block is revoked by itself, or with its pool") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const cofab::pool blocks(s.server, 64, 3, access::remote_write);
    const region source = s.client.allocate(64);
    const std::array held{blocks.try_acquire(), blocks.try_acquire(), blocks.try_acquire()};
    const std::array described{held[0].remote(), held[1].remote()};
    CHECK(co_await error_of(held[0].async_revoke()) == success);
    CHECK((held[0].is_revoked() && !held[1].is_revoked()));
    CHECK(co_await error_of(a.async_write(source, described[0])) == errc::access_denied);
    co_await a.async_write(source, described[1]);

    co_await blocks.memory().async_revoke();
    CHECK(co_await error_of(a.async_write(source, described[1])) == errc::access_denied);
    CHECK(co_await error_of(a.async_write(source, held[2].remote())) == errc::access_denied);
  });
}

TEST_CASE("a peer never reads what a block's last user left") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const cofab::pool blocks(s.server, 4 * KiB, 1, access::remote_read);
    const region seen = s.client.allocate(4 * KiB);
    for (const bool was_exposed : {false, true}) {
      region block = co_await blocks.async_acquire();
      fill(block.bytes(), 1);
      if (was_exposed) (void)block.remote();
      block = {};
      block = co_await blocks.async_acquire();
      fill(block.bytes().first(100), 2);
      co_await a.async_read(block.remote(), seen);
      CHECK(holds(seen.bytes().first(100), 2));
      CHECK(all_zero(seen.bytes().subspan(100)));
    }
  });
}

TEST_CASE("an array of characters is sent whole, less the zero that ends a literal") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    // NOLINTBEGIN(*-avoid-c-arrays)
    const struct {
      char full[4] = {'f', 'u', 'l', 'l'};
      char with_zeros[4] = {'a', 0, 0, 'b'};
    } keys;
    // NOLINTEND(*-avoid-c-arrays)
    co_await a.async_send(keys.full);
    CHECK(a.try_send(keys.with_zeros));
    co_await a.async_send("a\0b");
    co_await a.async_send("");
    using namespace std::string_view_literals;
    for (const std::string_view expected : {"full"sv, "a\0\0b"sv, "a\0b"sv, ""sv}) {
      const cofab::message next = co_await b.async_receive();
      CHECK(next.text() == expected);
    }
  });
}

TEST_CASE("work on a thread pool may outlive its group") {
  asio::thread_pool workers(1);
  std::promise<void> group_is_gone;
  {
    cofab::runtime_group group(1);
    const auto work = [&]() -> task<> {
      group.stop();
      group_is_gone.get_future().wait();
      co_return;
    };
    const auto handler = [&]() -> task<> { co_await asio::co_spawn(workers, work(), asio::use_awaitable); };
    group.run([&](std::size_t) -> task<> {
      asio::co_spawn(group[0].get_executor(), handler(), asio::detached);
      co_await group[0].async_sleep(1h);
    });
  }
  // Whatever takes the place of a freed io_context would be damaged by the work's report to it.
  std::vector<std::vector<std::byte>> successors;
  for (std::size_t size = 8; size < 1024; size += 8) {
    for (int copy = 0; copy < 8; ++copy) successors.push_back(pattern(size, canary));
  }
  group_is_gone.set_value();
  workers.join();
  CHECK(std::ranges::all_of(successors, [](const auto& bytes) { return holds(bytes, canary); }));
}

// Messages

TEST_CASE("what was sent arrives although the sender's program ends at once") {
  for (const auto& [count, way] : {std::pair{"1000", "stop"},
                                   {"3", "exit"},
                                   {"1000", "exit"},
                                   {"1000", "exit elsewhere"},
                                   {"1000", "detached"},
                                   {"1000", "detached, and one that borrows"}}) {
    INFO(std::string(way));
    const std::vector<std::string> how{count, way};
    const bool loses_one = how[1].ends_with("borrows");
    stage s;
    const cofab::listener listener = s.server.listen(any_port());
    process sender(process::in_role("brief_sender", {listener.address(), count, way}), true);
    s.run([&]() -> task<> {
      const session peer = co_await listener.async_accept();
      listener.close();
      CHECK(co_await error_of(receive_numbered(peer, std::stoul(how[0]))) == success);
      CHECK(co_await error_of(peer.async_receive()) == (loses_one ? errc::peer_lost : eof));
    });
    CHECK(contains(sender.read_all(), "1 messages to") == loses_one);
    CHECK(sender.wait() == 0);
  }
}

TEST_CASE("a program that ends while its peer is frozen waits only so long, and says what was lost") {
  const outcome ended = run_program(process::in_role("unheard_sender"));
  CHECK(ended.status == 0);
  CHECK(contains(ended.output, "up to 2 messages") == !on_ring());  // Shared memory keeps them for the peer.
}

TEST_CASE("a message finds a taker among several whose timeouts are always due") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    constexpr int takers = 40;
    const auto take = [&]() -> task<> {
      for (bool taken = false; !taken;)
        taken = (co_await (b.async_receive() || s.server.async_sleep(1ns))).index() == 0;
    };
    std::vector<pending> all;
    all.reserve(takers);
    for (int count = 0; count < takers; ++count) all.push_back(spawn(s.server, take()));
    for (int count = 0; count < takers; ++count) co_await a.async_send("go");
    for (const pending& next : all) CHECK(co_await next.result() == success);
  });
}

TEST_CASE("the loser of a race takes no message") {
  const std::size_t count = scaled(3000, 200);
  for (const std::size_t size : {std::size_t{16}, just_large}) {
    CAPTURE(size);
    const std::size_t each = size == just_large ? count / 50 : count;
    stage s;
    s.run_connected([&](session a, session b) -> task<> {
      const std::array senders{spawn(s.client, send_numbered(a, each, size)),
                               spawn(s.client, send_numbered(a.lane(1), each, size))};
      const region into = s.server.allocate(size);
      asio::steady_timer tick(s.io);
      std::array<std::size_t, 2> next{};
      bool in_order = true;
      const session side = b.lane(1);
      while (in_order && next[0] + next[1] < 2 * each) {
        tick.expires_after(std::chrono::microseconds(next[0] % 50));
        const auto won =
            co_await (b.async_receive() || side.async_receive_into(into) || tick.async_wait(asio::use_awaitable));
        if (won.index() == 0) in_order = holds(std::get<0>(won).bytes(), next[0]++);
        if (won.index() == 1) in_order = holds(into.bytes(), next[1]++);
      }
      CHECK(in_order);
      if (!in_order) a.abort();
      for (const pending& sender : senders) (void)co_await error_of(sender.result());
    });
  }
}

TEST_CASE("a winner's message is not dropped while a loser that the fabric holds is being cancelled") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  stage s({.cancel_grace = 60s});
  s.run([&]() -> task<> {
    relayed link(s);
    co_await link.open();
    const region target = s.server.allocate(past_frames, access::remote_write);
    link.wire.allow(relay::to_server, past_frames / 2);
    const auto tell_once_held = [&]() -> task<> {
      co_await until_touched(s.server, target.bytes());
      co_await link.b.async_send("first");
    };
    const pending telling = spawn(s.server, tell_once_held());
    const region source = s.client.allocate(past_frames);
    fill(source.bytes(), 1);
    const auto won = co_await (link.a.async_receive() || link.a.async_write(source, target.remote()) ||
                               s.client.async_sleep(patient(3s)));
    CHECK(won.index() == 0);
    link.wire.release(relay::to_server);
    co_await telling.result();
  });
}

TEST_CASE("a program whose messages have been answered does not wait at its end for a peer that has stopped") {
  asio::io_context stopped{1};
  const cofab::listener listener = cofab::runtime(stopped).listen(any_port());
  auto io = std::make_unique<asio::io_context>(1);
  const auto echo_once = [&]() -> task<> {
    const session peer = co_await listener.async_accept();
    co_await peer.async_receive();
    co_await peer.async_send("still there?");
    co_await peer.async_wait_closed();
  };
  bool answered = false;
  const auto ask = [&]() -> task<> {
    const session peer = co_await cofab::runtime(*io).async_connect(listener.address());
    co_await check_echo(peer);
    answered = true;
    co_await peer.async_wait_closed();
  };
  asio::co_spawn(stopped, echo_once(), asio::detached);
  asio::co_spawn(*io, ask(), asio::detached);
  while (!answered) {
    stopped.run_for(1ms);
    io->run_for(1ms);
  }
  std::string logged;
  cofab::set_log_sink([&logged](cofab::log_level, std::string_view line) { logged += line; });
  io.reset();
  cofab::set_log_sink({});
  CHECK(logged.empty());
}

TEST_CASE("two receives that could both finish at once lose nothing to each other") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const session side = b.lane(2);
    for (const session& to : {a, a.lane(2)}) CHECK((to.try_send("1") && to.try_send("2")));
    co_await round_trip(a, b);
    std::array<std::string, 2> got;
    for (int round = 0; round < 3; ++round) {
      co_await s.server.async_sleep(0s);  // Inside one of cofab's handlers, a receive may skip the loop's queue.
      const auto won = co_await (b.async_receive() || side.async_receive() || s.server.async_sleep(patient(1s)));
      if (won.index() == 0) got[0] += std::get<0>(won).text();
      if (won.index() == 1) got[1] += std::get<1>(won).text();
    }
    while (const auto next = b.try_receive()) got[0] += next->text();
    while (const auto next = side.try_receive()) got[1] += next->text();
    CHECK((got[0] == "12" && got[1] == "12"));
  });
}

TEST_CASE("a cancelled accept or stream read takes nothing, even if its result was ready") {
  stage s;
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const session a = co_await s.client.async_connect(listener.address());
    const std::function<bool()> is_ready = [&] { return s.server.stats().sessions_opened == 1; };
    co_await until(s.server, is_ready);
    const pending accepting;
    listener.async_accept(accepting.token());
    accepting.cancel();
    REQUIRE(co_await accepting.result() == aborted);

    const cofab::stream bytes(co_await listener.async_accept());
    co_await a.async_send("abc");
    std::string text(1, ' ');
    co_await bytes.async_read_some(asio::buffer(text));
    const pending reading;
    bytes.async_read_some(asio::buffer(text), reading.token());
    reading.cancel();
    CHECK(co_await reading.result() == aborted);
    co_await bytes.async_read_some(asio::buffer(text));
    CHECK(text == "b");
  });
}

TEST_CASE("a limit that has passed does not keep a receive from a message that is there") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    co_await a.async_send("here");
    co_await b.async_wait_readable();
    CHECK(co_await error_of(b.async_receive(cofab::within(0s))) == success);
  });
}

TEST_CASE("two ends that both send before they receive go on") {
  for (const auto& [number, bytes] : {std::pair{std::size_t{1}, just_large}, {5, MiB}, {scaled(5000, 2000), KiB}}) {
    const std::size_t count = number;
    const std::size_t size = bytes;
    CAPTURE(size);
    stage s;
    s.run_connected([&](session a, session b) -> task<> {
      const auto both = [&]() -> task<> {
        co_await (send_then_receive(a, a, count, size) && send_then_receive(b, b, count, size));
      };
      CHECK(co_await error_of(asio::co_spawn(s.io, both(), cofab::within(patient(10s)))) == success);
    });
    CHECK(s.client.stats().receive_memory == 0);
  }
}

TEST_CASE("programs in a ring that each send one large message before they receive go on") {
  stage s;
  const cofab::runtime third(s.io);
  s.run([&]() -> task<> {
    const session_pair first = co_await connect(s.client, s.server);
    const session_pair second = co_await connect(s.server, third);
    const session_pair last = co_await connect(third, s.client);
    const auto all = [&]() -> task<> {
      co_await (send_then_receive(first.dialled, last.accepted, 1, MiB) &&
                send_then_receive(second.dialled, first.accepted, 1, MiB) &&
                send_then_receive(last.dialled, second.accepted, 1, MiB));
    };
    CHECK(co_await error_of(asio::co_spawn(s.io, all(), cofab::within(patient(10s)))) == success);
  });
}

TEST_CASE("two ends that send past the limits without receiving are told so") {
  stage s({.peer_timeout = patient(400ms), .max_message_size = MiB});
  s.run_connected([&](session a, session b) -> task<> {
    std::error_code first;
    const auto either = [&]() -> task<> {
      std::array<std::error_code, 2> results;
      const auto won = co_await (note_error(send_numbered(a, 100, MiB), results[0]) ||
                                 note_error(send_numbered(b, 100, MiB), results[1]));
      first = results[won.index()];
    };
    (void)co_await error_of(asio::co_spawn(s.io, either(), cofab::within(patient(10s))));
    CHECK(first == std::errc::resource_deadlock_would_occur);
    CHECK(holds((co_await a.async_receive()).bytes(), 0));
  });
}

TEST_CASE("a message follows the writes started before it on its lane, and no other") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region source = s.client.allocate(scaled(16 * MiB, 2 * MiB));
    const region target = s.server.allocate(source.size(), access::remote_write);
    fill(source.bytes(), 1);
    const auto sender = [&]() -> task<> {
      co_await (a.async_write(source, target.remote()) && a.async_send("done") && a.lane(1).async_send("aside"));
    };
    const pending sending = spawn(s.client, sender());
    co_await b.lane(1).async_receive();
    CHECK(!holds(target.bytes(), 1));
    co_await b.async_receive();
    CHECK(holds(target.bytes(), 1));
    co_await sending.result();

    // A notice has its write's place in the order.
    const pending notified;
    a.async_write_and_notify({{source, target.remote()}}, "first", notified.token());
    CHECK(!a.try_send("too soon"));
    co_await a.async_send("second");
    CHECK((co_await b.async_receive()).text() == "first");
    co_await notified.result();
  });
}

TEST_CASE("a message that is awaited together with a write is not sent if the write fails") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region source = s.client.allocate(8);
    const region revoked = s.server.allocate(8, access::remote_write);
    const region near = s.client.allocate(scaled(32 * MiB, MiB));
    const region far = s.server.allocate(near.size(), access::remote_read);
    co_await revoked.async_revoke();
    for (const region& target : {revoked, s.server.allocate(8, access::remote_read)}) {
      const auto both = [&]() -> task<> {
        co_await (a.async_write(source, target.remote()) && a.async_read(far.remote(), near) && a.async_send("done"));
      };
      CHECK_THROWS(co_await both());
      co_await round_trip(a, b);
      CHECK(!b.try_receive());
    }
  });
}

TEST_CASE("a log sink that throws does not end the program") {
  stage s({.secret = "one"}, {.secret = "another"});
  std::size_t lines = 0;
  cofab::set_log_sink([&lines](cofab::log_level, std::string_view) {
    ++lines;
    throw std::runtime_error("the disk is full");
  });
  s.run([&]() -> task<> { CHECK(co_await error_of(connect(s.client, s.server)) == errc::not_admitted); });
  cofab::set_log_sink({});
  CHECK(lines != 0);
}
