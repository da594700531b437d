// Lent memory, and peers that break the protocol.
#include <future>
#include <thread>

#include "rpc/fixture.hpp"
#include "rpc/wire.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

namespace wire = rpc::detail::wire;

// Long enough that a busy machine never uses it up.
const cofab::options generous{.cancel_grace = 30s};

cofab::region filled(const cofab::runtime& on, std::size_t size, std::uint64_t seed, access rights = access::local) {
  cofab::region made = on.allocate(size, rights);
  fill(made.bytes(), seed);
  return made;
}

rpc::output call_message(std::uint64_t id, std::string_view method, std::string_view argument = {}) {
  rpc::output message = wire::begin_call(method, 0, {});
  wire::address(message, id);
  rpc::codec<std::string_view>::encode(argument, message);
  return message;
}

task<> send(cofab::session over, unsigned lane, rpc::output message) {
  co_await over.lane(lane).async_send(rpc::detail::bytes_of(message));
}

TEST_CASE("rpc: a handler reads and writes what was lent") {
  service on;
  const std::size_t size = (9 * MiB) + 5;  // Several portions.
  const cofab::region scratch = on.server.allocate(size);
  on.handlers.add("copy", [&](rpc::call call) -> task<> {
    CHECK(call.pieces() == 2);
    CHECK(call.piece_size(1) == size + 3);
    co_await call.async_read(0, 0, scratch);
    co_await call.async_write(scratch, 1, 3);
  });
  on.run_client([&](rpc::client client) -> task<> {
    const cofab::region to = on.client.allocate(size + 3, access::remote_write);
    // The loan alone keeps this one.
    rpc::loan lent(filled(on.client, size, 1, access::remote_read));
    lent.add(to);
    const started_call call(client, "copy", "", std::move(lent));
    CHECK(co_await call.result() == success);
    CHECK(all_zero(to.bytes().first(3)));
    CHECK(holds(to.bytes().subspan(3), 1));
  });
}

TEST_CASE("rpc: thousands of scattered pages cost 8 bytes each") {
  service on;
  constexpr std::size_t count = 5000;
  constexpr std::size_t page = 256;
  const cofab::region source = filled(on.server, count * page, 2);
  on.handlers.add("scatter", [&](rpc::call call) -> task<> {
    std::vector<rpc::transfer> batch;
    while (batch.size() < call.pieces()) batch.emplace_back(source.slice(batch.size() * page, page), batch.size());
    co_await call.async_write_batch(std::move(batch));
  });
  on.run_client([&](rpc::client client) -> task<> {
    const cofab::region pool = on.client.allocate(2 * count * page, access::remote_write);
    std::vector<std::size_t> offsets;
    while (offsets.size() < count) offsets.push_back(offsets.size() * 7 % count * 2 * page);
    rpc::loan lent;
    lent.add_pages(pool, offsets, page);
    const started_call call(client, "scatter", "", lent);
    CHECK(co_await call.result() == success);
    CHECK(client.peer().stats().bytes_sent < (count * 8) + 512);
    for (std::size_t index = 0; index < count; ++index) {
      CHECK(std::ranges::equal(pool.bytes().subspan(offsets[index], page), source.bytes().subspan(index * page, page)));
      CHECK(all_zero(pool.bytes().subspan(offsets[index] + page, page)));
    }
  });
}

TEST_CASE("rpc: a handler reaches only what was lent, and only during its call") {
  service on;
  const cofab::region source = filled(on.server, 64, 3);
  std::optional<rpc::call> kept;
  on.handlers.add("stray", [&](rpc::call call) -> task<> {
    CHECK(co_await error_of(call.async_write(source, 0, 1)) == errc::out_of_range);
    CHECK(co_await error_of(call.async_write(source, 0, SIZE_MAX)) == errc::out_of_range);
    CHECK(co_await error_of(call.async_write(source, 1, 0)) == errc::out_of_range);
    CHECK(co_await error_of(call.async_write({}, 0, 0)) == errc::null_handle);
    CHECK(co_await error_of(call.async_read(0, 0, source)) == errc::access_denied);
    CHECK(refusal_of([&] { (void)call.piece_size(1); }).code == errc::out_of_range);
    kept = call;
  });
  on.run_client([&](rpc::client client) -> task<> {
    const cofab::region pool = on.client.allocate(128, access::remote_write);
    const started_call call(client, "stray", "", rpc::loan(pool.slice(0, 64)));
    CHECK(co_await call.result() == success);
    CHECK(co_await error_of(kept->async_write(source, 0, 0)) == aborted);
    CHECK(all_zero(pool.bytes()));

    rpc::loan lent;
    const std::vector<std::size_t> past_the_end{0, 65};
    const std::vector<std::size_t> too_many(rpc::loan::max_pieces + 1);
    CHECK(refusal_of([&] { lent.add_pages(pool, past_the_end, 64); }).code == errc::out_of_range);
    CHECK(refusal_of([&] { lent.add_pages(pool, too_many, 64); }).code == errc::limit_reached);
    CHECK(refusal_of([&] { lent.add(on.client.allocate(8)); }).code == errc::access_denied);
    CHECK(!pool.is_revoked());
    co_await pool.async_revoke();
    CHECK(refusal_of([&] { lent.add(pool.slice(0, 8)); }).code == errc::access_denied);
    CHECK(lent.size() == 0);
  });
}

TEST_CASE("rpc: a reply waits for writes that its handler left in flight") {
  service on;
  const cofab::region source = filled(on.server, 12 * MiB, 4);
  on.handlers.add("hasty", [&](rpc::call call) -> task<> { co_return call.async_write(source, 0, 0, asio::detached); });
  on.run_client([&](rpc::client client) -> task<> {
    const cofab::region target = on.client.allocate(source.size(), access::remote_write);
    const started_call call(client, "hasty", "", rpc::loan(target));
    CHECK(co_await call.result() == success);
    CHECK(holds(target.bytes(), 4));
  });
}

TEST_CASE("rpc: pages are the caller's again as soon as a cancelled call ends, whatever the handler does") {
  // The server's own grace is too short for any write, so it closes its rails.
  stage on(generous, {.cancel_grace = 1ms});
  const rpc::server server(on.server);
  const cofab::region source = filled(on.server, scaled(32, 9) * MiB, 5);
  std::size_t refused = 0;
  bool may_return = false;
  server.add("flood", [&](rpc::call call) -> task<> {
    co_await asio::this_coro::throw_if_cancelled(false);
    while (co_await error_of(call.async_write(source, 0, 0)) == success) {
    }
    CHECK(co_await error_of(call.async_write(source, 0, 0)) == aborted);
    ++refused;
    while (!may_return) co_await on.server.async_sleep(1ms);
  });
  on.run_connected([&](cofab::session dialled, cofab::session accepted) -> task<> {
    server.serve(accepted);
    const rpc::client client(on.client, dialled);
    const cofab::region pages = on.client.allocate(source.size(), access::remote_write);
    const std::function<bool()> writing = [&] { return !all_zero(pages.bytes().first(64)); };
    for (std::size_t round = 1; round <= 6; ++round) {
      const started_call call(client, "flood", "", rpc::loan(pages));
      co_await until(on.client, writing);
      call.cancel(round % 2 == 0 ? asio::cancellation_type::terminal : asio::cancellation_type::partial);
      CHECK(co_await call.result() == aborted);
      std::ranges::fill(pages.bytes(), std::byte{0});
      co_await round_trip(dialled, accepted);
      CHECK(refused == round);
      CHECK(all_zero(pages.bytes()));
    }
    may_return = true;
  });
}

TEST_CASE("rpc: a loan is released while its call waits behind a full server") {
  service on({.max_handlers = 1}, generous);
  on.run_client([&](rpc::client client) -> task<> {
    const started_call blocker(client, "hold", "");
    co_await on.until_held(1);
    const rpc::loan lent(on.client.allocate(64, access::remote_write));
    const std::string large(MiB, 'x');
    // The first is held by the server, the second is in its session, and the third is never sent.
    for (const std::string_view argument : {std::string_view(), std::string_view(), std::string_view(large)}) {
      CHECK(co_await error_of(client.async_call("hold", argument, lent, cofab::within(5ms))) == errc::timed_out);
    }
    on.release(0);
    CHECK(co_await blocker.result() == success);
    co_await check_echo(client);
    CHECK(on.held.size() == 1);
  });
}

TEST_CASE("rpc: a server that does not release a loan within the grace loses the loan, and nothing else") {
  stage on({.cancel_grace = 30ms});
  on.run_connected([&](cofab::session dialled, cofab::session silent) -> task<> {
    const rpc::client client(on.client, dialled);
    const cofab::region pages = on.client.allocate(64, access::remote_write);
    const started_call plain(client, "any", "");
    const started_call bystander(client, "any", "");
    const started_call lending(client, "any", "", rpc::loan(pages));
    plain.cancel();
    CHECK(co_await plain.result() == aborted);
    lending.cancel(asio::cancellation_type::partial);
    co_await on.client.async_sleep(60ms);
    CHECK((dialled.is_open() && !lending.done()));

    const auto began = on.client.now();
    lending.cancel();
    CHECK(co_await lending.result() == aborted);
    CHECK(on.client.now() - began >= 30ms);
    co_await round_trip(dialled, silent);
    CHECK(!bystander.done());
    bystander.cancel();
  });
}

TEST_CASE("rpc: a loan gets no grace when the coroutine that made it is destroyed") {
  stage on(generous);
  on.run_connected([&](cofab::session dialled, cofab::session silent) -> task<> {
    const rpc::client client(on.client, dialled);
    const cofab::region pages = on.client.allocate(64, access::remote_write);
    asio::cancellation_signal signal;
    bool called = false;
    client.async_call<void>("any", "", rpc::loan(pages),
                            asio::bind_cancellation_slot(signal.slot(), [&](auto&&...) { called = true; }));
    signal.emit(static_cast<asio::cancellation_type>(cofab::detail::cancellation::abandon));
    co_await round_trip(dialled, silent);
    CHECK(!called);
  });
}

TEST_CASE("rpc: a loan that times out at a busy server fails no other call, and is not written afterwards") {
  for (const std::size_t size : {4 * KiB, MiB}) {
    asio::io_context far{1};
    asio::io_context io{1};
    const cofab::runtime there(far);
    const cofab::runtime here(io);
    const rpc::server server(there);
    const cofab::region source = filled(there, size, 8);
    std::promise<void> lender_done;
    server.add("echo", [](std::string_view text) -> task<std::string_view> { co_return text; });
    // It does not hear of its cancellation before it writes.
    server.add("late", [&](rpc::call call) -> task<> {
      co_await call.async_write(source, 0, 0);
      lender_done.get_future().wait();
      co_await call.async_write(source, 0, 0);
    });
    const cofab::listener listener = there.listen(any_port());
    const std::string address = listener.address();
    server.serve(listener);
    const std::jthread serving([&far](const std::stop_token& stop) {
      const std::stop_callback stopper(stop, [&far] { far.stop(); });
      far.run();
    });
    run(io, [&]() -> task<> {
      const rpc::client client(here, co_await here.async_connect(address));
      const cofab::region pages = here.allocate(size, access::remote_write);
      const started_call lending(client, "late", "", rpc::loan(pages));
      co_await until_touched(here, pages.bytes().last(8));
      std::vector<started_call> plain;
      while (plain.size() < 50) plain.emplace_back(client, "echo", "kept");
      lending.cancel();
      CHECK(co_await lending.result() == aborted);
      fill(pages.bytes(), canary);
      lender_done.set_value();
      for (const started_call& next : plain) CHECK(co_await next.result() == success);
      co_await check_echo(client);
      co_await client.async_close();
      CHECK(holds(pages.bytes(), canary));
    });
  }
}

TEST_CASE("rpc: on a slow link, callers that give up free it for the others") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be slowed by a relay");
  service on;
  const cofab::region source = filled(on.server, 8 * MiB, 9);
  on.handlers.add("fill", [&](rpc::call call) -> task<> { co_await call.async_write(source, 0, 0); });
  on.run([&]() -> task<> {
    relayed link(on);
    co_await link.open();
    link.wire.limit_rate(37'500'000);
    on.handlers.serve(link.b);
    const rpc::client client(on.client, link.a);
    std::vector<cofab::region> pages;
    std::vector<started_call> calls;
    while (calls.size() < 16)
      calls.emplace_back(client, "fill", "",
                         rpc::loan(pages.emplace_back(on.client.allocate(8 * MiB, access::remote_write))));
    co_await until_touched(on.client, pages[0].bytes().first(8));
    for (std::size_t index = 0; index < 14; ++index) calls[index].cancel();
    for (std::size_t index = 0; index < calls.size(); ++index) {
      CHECK(co_await calls[index].result() == (index < 14 ? aborted : success));
      CHECK(holds(pages[index].bytes(), 9) == (index >= 14));
    }
  });
}

TEST_CASE("rpc: thousands of loans that time out together leave the session open") {
  service on({}, {.cancel_grace = 0ms});
  on.run_client([&](rpc::client client) -> task<> {
    const rpc::loan lent(on.client.allocate(64, access::remote_write));
    std::vector<started_call> calls;
    while (calls.size() < scaled(20'000, 1500)) calls.emplace_back(client, "hold", "", lent);
    co_await on.until_held(1);
    for (const started_call& next : calls) next.cancel();
    for (const started_call& next : calls) REQUIRE(co_await next.result() == aborted);
    co_await check_echo(client);
  });
}

TEST_CASE("rpc: closing a client ends the server's access to a loan before the call ends") {
  service on;
  const cofab::region source = filled(on.server, 8 * MiB, 7);
  bool ended = false;
  on.handlers.add("flood", [&](rpc::call call) -> task<> {
    co_await asio::this_coro::throw_if_cancelled(false);
    while (co_await error_of(call.async_write(source, 0, 0)) == success) {
    }
    ended = true;
  });
  on.run_client([&](rpc::client client) -> task<> {
    const cofab::region pages = on.client.allocate(source.size(), access::remote_write);
    const started_call call(client, "flood", "", rpc::loan(pages));
    const std::function<bool()> writing = [&] { return !all_zero(pages.bytes().first(64)); };
    co_await until(on.client, writing);
    client.async_close(asio::detached);
    CHECK(co_await call.result() == errc::closed);
    std::ranges::fill(pages.bytes(), std::byte{0});
    const std::function<bool()> stopped = [&] { return ended; };
    co_await until(on.client, stopped);
    CHECK(all_zero(pages.bytes()));
  });
}

TEST_CASE("rpc: a client that breaks the protocol loses its own session only") {
  service on;
  std::function<task<>(cofab::session)> offend;
  SUBCASE("not RPC") {
    offend = [](cofab::session raw) -> task<> { co_await raw.async_send("GET / HTTP/1.1"); };
  }
  SUBCASE("a number used twice") {
    offend = [](cofab::session raw) -> task<> {
      for (int time = 0; time < 2; ++time) co_await send(raw, 0, call_message(1, "hold"));
    };
  }
  SUBCASE("a small call on the lane for large ones") {
    offend = [](cofab::session raw) { return send(raw, wire::side_lane, call_message(1, "echo")); };
  }
  SUBCASE("a cancellation of no call") {
    offend = [](cofab::session raw) { return send(raw, 0, wire::notice(wire::kind::cancel, 1)); };
  }
  on.run_client([&](rpc::client honest) -> task<> {
    const session_pair ends = co_await connect(on.client, on.server);
    on.handlers.serve(ends.accepted);
    co_await error_of(offend(ends.dialled));
    CHECK(co_await error_of(ends.dialled.async_receive()) == errc::peer_lost);
    co_await check_echo(honest);
  });
}

TEST_CASE("rpc: a client that reads no replies holds up nobody else") {
  service on({.max_handlers = 2});
  on.run_client([&](rpc::client honest) -> task<> {
    const session_pair ends = co_await connect(on.client, on.server);
    std::size_t answered = 0;
    on.handlers.add("large", [&]() -> task<std::string> {
      ++answered;
      co_return std::string(256 * KiB, 'x');
    });
    on.handlers.serve(ends.accepted);
    for (std::uint64_t id = 1; id <= 100; ++id) co_await send(ends.dialled, 0, call_message(id, "large"));
    co_await eventually(on.server, [&] { return answered == 100; });
    co_await check_echo(honest);
    for (int count = 0; count < 100; ++count) co_await ends.dialled.lane(wire::side_lane).async_receive();
  });
}

TEST_CASE("rpc: a server that breaks the protocol ends the calls, with the cause") {
  stage on;
  rpc::output answer;
  std::string cause;
  SUBCASE("a reply to no call") {
    answer = wire::begin_reply(2);
    cause = "never made";
  }
  SUBCASE("an unknown kind") {
    answer = wire::begin_reply(1);
    rpc::detail::bytes_of(answer)[0] = std::byte{99};
    cause = "kind 99";
  }
  SUBCASE("a release that nobody asked for") {
    answer = wire::notice(wire::kind::released, 1);
    cause = "not cancelled";
  }
  on.run_connected([&](cofab::session dialled, cofab::session raw) -> task<> {
    const started_call call(rpc::client(on.client, dialled), "any", "");
    co_await raw.async_receive();
    co_await send(raw, 0, std::move(answer));
    CHECK(co_await call.result() == errc::protocol_violation);
    CHECK(contains(call.text(), cause));
    CHECK(!dialled.is_open());
  });
}

}  // namespace
}  // namespace test
