// Forming, healing, refusing and ending a mesh.
#include <set>

#include "cluster.hpp"
#include "mesh/wire.hpp"
#include "support/back_off.hpp"

namespace test {
namespace {

namespace wire = cofab::detail::mesh_wire;
using cofab::mesh;
using cofab::mesh_event;
using cofab::session;
using cofab::within;

/// Dials `to` and greets it as rank `from` would.
task<session> greet_as(cluster& all, unsigned from, unsigned to) {
  const session dialled = co_await all.outsider.async_connect(all.addresses[to]);
  const wire::bytes hello = wire::encode(wire::hello{.size = static_cast<std::uint32_t>(all.addresses.size()),
                                                     .from = from,
                                                     .to = to,
                                                     .incarnation = 1,
                                                     .list = wire::digest_of(all.addresses)});
  co_await dialled.lane(wire::lane).async_send(hello);
  co_return dialled.lane(wire::lane);
}

task<std::error_code> end_of(session peer) {
  for (;;) {
    if (const std::error_code code = co_await error_of(peer.async_receive())) co_return code;
  }
}

TEST_CASE("members that all dial at once keep exactly one session a pair") {
  cluster all(5);
  all.run([&]() -> task<> {
    co_await all.form();
    co_await all.check_one_session_a_pair();
    std::uint64_t opened = 0;
    for (const mesh& member : all.members) {
      opened += all.runtimes[member.rank()].stats().sessions_opened;
      CHECK(member.missing().empty());
      CHECK(!member.peer(member.rank()));
      for (int count = 0; count < 4; ++count) {
        const mesh_event event = co_await member.async_next_event();
        CHECK((event.up && !event.restarted));
      }
      CHECK_ENDS(error_of(member.async_next_event(within(0s))), errc::timed_out);
    }
    CHECK(opened > 5 * 4);  // There were spares to drop.
  });
}

TEST_CASE("members may start in any order") {
  std::array<unsigned, 3> order{0, 1, 2};
  do {
    cluster all(3);
    all.run([&]() -> task<> {
      all.listeners.assign(3, {});
      all.start(order[0]);
      const pending early = all.barrier(order[0]);
      co_await all.until_missing(order[0], "refused");
      all.start(order[1]);
      const session second = co_await all.members[order[0]].async_wait_peer(order[1]);
      CHECK(second == all.members[order[0]].peer(order[1]));
      CHECK_ENDS(error_of(all.members[order[1]].async_wait_ready(within(1ms))), errc::timed_out);
      co_await all.form();
      co_await all.check_one_session_a_pair();
      (void)all.barrier(order[1]);
      CHECK_ENDS(all.barrier(order[2]).result(), success);
      CHECK_ENDS(early.result(), success);
    });
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("a lost session is made again, and a restart is told from a reconnection") {
  for (const unsigned victim : {0U, 1U}) {
    cluster all(2);
    const unsigned witness = 1 - victim;
    all.run([&]() -> task<> {
      co_await all.form();
      const mesh_event first = co_await all.event(witness, victim);

      all.members[victim].peer(witness).abort();
      mesh_event event = co_await all.event(witness, victim);
      CHECK(!event.up);
      CHECK(event.reason == std::error_code(errc::peer_lost));
      event = co_await all.event(witness, victim);
      CHECK((event.up && !event.restarted && event.incarnation == first.incarnation));
      co_await all.form();

      all.members[victim].abort();
      event = co_await all.event(witness, victim);
      CHECK((!event.up && event.incarnation == first.incarnation));
      CHECK(!all.members[witness].peer(victim));
      CHECK(contains(all.members[witness].missing(), all.addresses[victim]));
      all.start(victim);
      event = co_await all.event(witness, victim);
      CHECK((event.up && event.restarted && event.incarnation != first.incarnation));
      co_await all.form();
      co_await all.check_one_session_a_pair();
    });
  }
}

TEST_CASE("pauses between attempts double up to a second, and are jittered") {
  std::set<std::chrono::microseconds> at_the_limit;
  cofab::detail::back_off pauses;
  for (int attempt = 0; attempt < 40; ++attempt) {
    const auto limit = std::min<std::chrono::microseconds>(20ms * (1LL << std::min(attempt, 6)), 1s);
    const auto pause = pauses.next();
    CHECK((pause >= limit / 2 && pause <= limit));
    if (limit == 1s) at_the_limit.insert(pause);
  }
  CHECK(at_the_limit.size() > 10);
}

TEST_CASE("attempts on a member that is down slow down") {
  cluster all(2);
  all.run([&]() -> task<> {
    all.start(0);
    std::vector<std::chrono::steady_clock::time_point> times;
    while (times.size() < 7) {
      const session attempt = co_await all.listeners[1].async_accept();
      times.push_back(all.outsider.now());
      co_await attempt.lane(wire::lane).async_receive();
    }
    // Only lower bounds hold on a busy machine.
    for (std::size_t pause = 1; pause < times.size(); ++pause)
      CHECK(times[pause] - times[pause - 1] >= 5ms * (1 << pause));
  });
}

TEST_CASE("a process at the listed address replaces a session that has not yet been seen to die") {
  cluster all(2);
  all.run([&]() -> task<> {
    all.listeners[1] = {};
    all.start(0);
    const session stale = co_await greet_as(all, 1, 0);
    const mesh_event first = co_await all.event(0, 1);
    all.start(1);
    const mesh_event down = co_await all.event(0, 1);
    const mesh_event up = co_await all.event(0, 1);
    CHECK((first.up && !down.up && up.up && up.restarted));
    CHECK_ENDS(end_of(stale), errc::peer_lost);
    co_await all.form();
    co_await all.check_one_session_a_pair();
  });
}

TEST_CASE("a second process that claims a live rank does not get it") {
  cluster all(2);
  all.run([&]() -> task<> {
    co_await all.form();
    for (const unsigned rank : {0U, 1U}) {
      const session before = all.members[1 - rank].peer(rank);
      const session impostor = co_await greet_as(all, rank, 1 - rank);
      CHECK_ENDS(error_of(impostor.async_receive()), eof);
      co_await all.check_one_session_a_pair();
      CHECK(all.members[1 - rank].peer(rank) == before);
    }
  });
}

TEST_CASE("strangers are refused, and a silent one holds up nobody") {
  cluster all(2, {.connect_timeout = patient(1s)});
  all.run([&]() -> task<> {
    all.start(0);
    const session silent = co_await all.outsider.async_connect(all.addresses[0]);
    const session babbler = co_await all.outsider.async_connect(all.addresses[0]);
    co_await babbler.lane(wire::lane).async_send("GET / HTTP/1.1");
    CHECK_ENDS(end_of(babbler), errc::peer_lost);
    const session out_of_range = co_await greet_as(all, 2, 0);
    CHECK_ENDS(end_of(out_of_range), eof);
    CHECK_ENDS(error_of(all.members[0].async_next_event(within(0s))), errc::timed_out);
    co_await all.form();
    CHECK(silent.is_open());
    CHECK_ENDS(end_of(silent), errc::peer_lost);
    co_await all.check_one_session_a_pair();
  });
}

TEST_CASE("members with different lists refuse each other, and both say why") {
  cluster all(3);
  all.run([&]() -> task<> {
    all.start(0);
    std::string words;
    SUBCASE("another size") {
      all.addresses.pop_back();
      words = "members, and this one";
    }
    SUBCASE("another order") {
      std::swap(all.addresses[0], all.addresses[2]);
      words = "another list";
    }
    all.start(1);
    co_await all.until_missing(0, words);
    co_await all.until_missing(1, words);
    CHECK(!all.members[0].peer(1));
    CHECK(!all.members[1].peer(0));
  });
}

TEST_CASE("a member that breaks the protocol is put out") {
  const wire::bytes barrier = wire::encode(wire::contribution{});
  for (const wire::bytes& offence : {wire::bytes{std::byte{99}}, wire::encode(wire::keep{}), barrier}) {
    cluster all(2);
    all.run([&]() -> task<> {
      all.start(0);
      const session rogue = co_await greet_as(all, 1, 0);
      co_await rogue.async_send(barrier);
      co_await rogue.async_send(offence);
      co_await all.event(0, 1);
      const mesh_event down = co_await all.event(0, 1);
      CHECK(down.reason == std::error_code(errc::protocol_violation));
    });
  }
}

TEST_CASE("unread events are bounded, still alternate, and keep a restart") {
  cluster all(2);
  all.run([&]() -> task<> {
    co_await all.form();
    all.members[1].abort();
    all.start(1);
    // The lower rank is up first, so rank 1's events tell how far rank 0 is without reading its own.
    co_await all.event(1, 0);
    for (int cut = 0; cut < 8; ++cut) {
      all.members[1].peer(0).abort();
      const mesh_event down = co_await all.event(1, 0);
      const mesh_event up = co_await all.event(1, 0);
      CHECK((!down.up && up.up));
    }
    for (int index = 0; index < 15; ++index) {
      const mesh_event event = co_await all.members[0].async_next_event(within(0s));
      CHECK(event.up == (index % 2 == 0));
      CHECK(event.restarted == (index == 0));
    }
    CHECK_ENDS(error_of(all.members[0].async_next_event(within(0s))), errc::timed_out);
  });
}

TEST_CASE("closing delivers what was sent, ends what waits, and is seen as leaving") {
  cluster all(3);
  all.run([&]() -> task<> {
    all.start(0);
    all.start(1);
    const session to_one = co_await all.members[0].async_wait_peer(1);
    const session to_zero = co_await all.members[1].async_wait_peer(0);
    const pending ready;
    const pending absent;
    all.members[0].async_wait_ready(ready.token());
    all.members[0].async_wait_peer(2, absent.token());
    const pending barrier = all.barrier(0);
    co_await to_one.async_send("last words");

    co_await all.members[0].async_close();
    CHECK(!to_one.is_open());
    for (const pending* call : {&ready, &absent, &barrier}) CHECK_ENDS(call->result(), errc::closed);
    CHECK_ENDS(error_of(all.members[0].async_next_event()), errc::closed);
    CHECK_ENDS(error_of(all.members[0].async_close()), success);

    co_await all.event(1, 0);
    const mesh_event down = co_await all.event(1, 0);
    CHECK(down.reason == eof);
    const cofab::message last = co_await to_zero.async_receive();
    CHECK(last.text() == "last words");

    all.start(0);
    co_await all.form();
    co_await all.check_gather("back");
  });
}

TEST_CASE("a wait for an event that is cancelled before its handler is called takes nothing") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    asio::cancellation_signal loses;
    std::error_code result;
    all.members[0].async_next_event(
        asio::bind_cancellation_slot(loses.slot(), [&result](std::error_code code, mesh_event) { result = code; }));
    loses.emit(asio::cancellation_type::all);  // As || does, when its other side has finished first.
    const mesh_event first = co_await all.members[0].async_next_event(within(10s));
    REQUIRE(result == aborted);
    const mesh_event second = co_await all.members[0].async_next_event(within(10s));
    CHECK(first.rank + second.rank == 3);
  });
}

TEST_CASE("a collective that is cancelled before its handler is called is a loss, and no round is skipped in silence") {
  cluster all(2);
  all.run([&]() -> task<> {
    co_await all.form();
    const pending early = all.barrier(1);
    co_await round_trip(all.members[1].peer(0), all.members[0].peer(1));
    const pending late = all.barrier(0);
    late.cancel(asio::cancellation_type::all);
    const std::error_code result = co_await late.result();
    REQUIRE(result == aborted);
    CHECK_ENDS(early.result(), success);
    CHECK_ENDS(all.barrier(1).result(), errc::member_lost);
    co_await all.check_gather("afresh");
  });
}

TEST_CASE("what a member sent before it left can be read by a collector that asks late") {
  cluster all(3);
  all.run([&]() -> task<> {
    all.start(0);
    all.start(1);
    const session to_collector = co_await all.members[1].async_wait_peer(0);
    for (const char* part : {"one", "two", "three", "four", "five"})
      co_await to_collector.async_send(std::string(part));
    co_await all.members[1].async_close();
    co_await all.until_missing(0, "it left");

    const mesh& collector = all.members[0];
    REQUIRE(collector.peer(1));
    all.start(2);  // The last member comes after the quick one has gone.
    co_await collector.async_wait_ready();
    CHECK(collector.peer(2));
    CHECK_ENDS(error_of(collector.async_wait_ready(within(1ms))), errc::timed_out);

    const cofab::message first = co_await collector.peer(1).async_receive();
    std::string text(first.text());
    for (int more = 0; more < 4; ++more) {
      const session worker = co_await collector.async_wait_peer(1);
      const cofab::message next = co_await worker.async_receive();
      text += next.text();
    }
    CHECK(text == "onetwothreefourfive");
    CHECK(!collector.peer(1));
    CHECK_ENDS(error_of(collector.async_wait_peer(1, within(1ms))), errc::timed_out);
  });
}

TEST_CASE("a spare session whose greeting comes after its member has gone does not hide that member's results") {
  for (const bool says_goodbye : {true, false}) {
    cluster all(2);
    all.listeners[1] = {};
    all.run([&]() -> task<> {
      all.start(0);
      const session first = co_await greet_as(all, 1, 0);
      co_await all.members[0].async_wait_peer(1);
      co_await first.lane(0).async_send("result");
      const wire::bytes goodbye = wire::encode(wire::goodbye{true});
      if (says_goodbye) co_await first.async_send(goodbye);
      co_await first.async_close();
      co_await all.event(0, 1);
      co_await all.event(0, 1);

      const session spare = co_await greet_as(all, 1, 0);
      if (says_goodbye) {
        CHECK_ENDS(error_of(spare.async_receive()), eof);
      } else {
        co_await all.event(0, 1);
        spare.abort();
        co_await all.event(0, 1);
      }
      REQUIRE(all.members[0].peer(1));
      const cofab::message result = co_await all.members[0].peer(1).async_receive();
      CHECK(result.text() == "result");
    });
  }
}

TEST_CASE("a program that leaves a member's last words unread waits for its return, and is warned") {
  cluster all(2);
  std::string logged;
  cofab::set_log_sink([&logged](cofab::log_level /*level*/, std::string_view line) { logged += line; });
  all.run([&]() -> task<> {
    co_await all.form();
    co_await all.members[1].peer(0).async_send("unread");
    co_await all.members[1].async_close();
    co_await all.until_missing(0, "it left");
    int given = 0;
    for (; given < 100; ++given) {
      const std::error_code code = co_await error_of(all.members[0].async_wait_peer(1, within(1ms)));
      if (code) break;
    }
    CHECK(given == 3);
    all.start(1);
    const session again = co_await all.members[0].async_wait_peer(1);
    CHECK(again.is_open());
  });
  cofab::set_log_sink({});
  CHECK_MESSAGE(contains(logged, "unread messages"), logged);
}

TEST_CASE("cancelling a close that cannot finish aborts it") {
  cluster all(2);
  all.run([&]() -> task<> {
    co_await all.form();
    const session held = all.members[1].peer(0);
    const std::vector<std::byte> never_received(4 * MiB);
    const pending send;
    all.members[0].peer(1).async_send(never_received, send.token());
    CHECK_ENDS(error_of(all.members[0].async_close(within(20ms))), errc::timed_out);
    CHECK_ENDS(send.result(), errc::closed);
  });
}

TEST_CASE("a session that the application holds outlives a dropped mesh") {
  cluster all(2);
  all.run([&]() -> task<> {
    co_await all.form();
    const session a = all.members[0].peer(1);
    const session b = all.members[1].peer(0);
    all.members[0] = {};
    co_await all.until_missing(1, "left");
    all.members[1] = {};
    co_await round_trip(a, b);
    CHECK(a.is_open());
  });
}

TEST_CASE("closing the listener that a mesh was given ends the mesh") {
  cluster all(2);
  mesh kept;
  all.run([&]() -> task<> {
    const cofab::listener own = all.listeners[0];
    co_await all.form();
    kept = all.members[0];
    own.close();
    co_await all.until_missing(1, "left");
    CHECK_ENDS(error_of(kept.async_wait_ready()), errc::closed);
  });
}

TEST_CASE("the io_context may be destroyed first, with operations pending") {
  const auto witness = std::make_shared<int>();
  mesh survivor;
  {
    cluster all(3);
    all.start(0);
    all.start(1);
    survivor = all.members[0];
    while (!survivor.peer(1)) all.io.run_one();
    for (const mesh& member : {all.members[0], all.members[1]}) {
      member.async_barrier([witness, member](std::error_code) { FAIL("a handler ran"); });
      member.async_wait_ready(within(1h, [witness, member](std::error_code) { FAIL("a handler ran"); }));
    }
  }
  CHECK(witness.use_count() == 1);
  CHECK(!survivor.peer(1));
  survivor.abort();
}

TEST_CASE("a mesh's operations take callbacks and futures, and never complete inside the call") {
  cluster all(1);
  all.start(0);
  bool ready = false;
  all.members[0].async_wait_ready([&ready](std::error_code code) { ready = !code; });
  auto gathered = all.members[0].async_all_gather("alone", asio::use_future);
  CHECK(!ready);
  all.members.clear();
  all.io.run();
  CHECK(ready);
  const auto values = gathered.get();
  REQUIRE(values.size() == 1);
  CHECK(values[0].size() == 5);
}

TEST_CASE("a launched mesh makes a secret of its own, and leaves its runtime without one") {
  const scoped_variable no_secret("COFAB_SECRET", std::nullopt);
  const scoped_variable rank("RANK", "0");
  const scoped_variable size("WORLD_SIZE", "1");
  const scoped_variable head("MASTER_ADDR", "127.0.0.1");
  const scoped_variable store("MASTER_PORT", "29500");
  stage s({.trust_network = true}, {});
  s.run([&]() -> task<> {
    const mesh launched = mesh::from_launcher(s.server, host());
    const std::string address = launched.addresses().front();
    CHECK_ENDS(error_of(s.client.async_connect(address)), errc::not_admitted);
    if (on_device()) co_return;
    const session_pair ends = co_await connect(s.server, s.client);
    co_await round_trip(ends.dialled, ends.accepted);
  });
}

TEST_CASE("a bad rank, list or handle is refused with its cause") {
  cluster all(2);
  const auto code_of = [&](unsigned rank, const std::vector<std::string>& addresses) {
    return refusal_of([&] { mesh(all.outsider, rank, addresses); }).code;
  };
  const std::string& first = all.addresses[0];
  CHECK(code_of(0, {}) == std::error_code(errc::invalid_argument));
  CHECK(code_of(2, all.addresses) == std::error_code(errc::out_of_range));
  CHECK(code_of(0, {first, host()}) == std::error_code(errc::invalid_address));
  CHECK(code_of(0, {first, any_port()}) == std::error_code(errc::invalid_address));
  CHECK(code_of(0, {first, " " + first}) == std::error_code(errc::invalid_address));
  CHECK(code_of(0, all.addresses) == std::error_code(errc::address_in_use));
  CHECK(refusal_of([] { (void)mesh().size(); }).code == std::error_code(errc::null_handle));
  CHECK(contains(refusal_of([&] { (void)mesh::from_launcher(all.outsider); }).text, "mpirun"));
  all.start(0);
  CHECK(refusal_of([&] { (void)all.members[0].peer(2); }).code == std::error_code(errc::out_of_range));
  CHECK(refusal_of([&] { (void)all.members[0].async_wait_peer(0); }).code == std::error_code(errc::out_of_range));
}

}  // namespace
}  // namespace test
