// Promise 11, and rails on one path: giving up, revoking, and who may attach.
#include <thread>

#include "protocol/handshake.hpp"
#include "session/rpc_support.hpp"
#include "support/internals.hpp"
#include "support/relay.hpp"
#include "support/remote_peer.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::region;
using cofab::session;
using rail_state = cofab::rail_status::state_type;

namespace {

task<> check_write(stage& s, session from, std::size_t size = past_frames) {
  const region target = s.server.allocate(size, access::remote_write);
  const region source = s.client.allocate(size);
  fill(source.bytes(), size);
  co_await from.async_write(source, target.remote());
  CHECK(holds(target.bytes(), size));
}

}  // namespace

TEST_CASE("giving up on a stopped peer ends in time, and the session and its other operations go on") {
  enum class work : std::uint8_t { write, read, small_reads, send, add };
  remote_peer peer;
  asio::io_context io{1};
  const cofab::runtime runtime(io, {.peer_timeout = 1h});
  run(io, [&]() -> task<> {
    co_await peer.dial(runtime);
    const region local = runtime.allocate(exposed_size());
    const region other = runtime.allocate(past_frames);
    for (const work kind : {work::write, work::read, work::small_reads, work::send, work::add}) {
      CAPTURE(static_cast<int>(kind));
      fill(local.bytes(), peer_seed);
      co_await warm_rail(runtime, peer.link, peer.memory);
      co_await peer.link.async_read(peer.memory, other);
      peer.program.stop();
      const pending bystander;
      const pending victim;
      peer.link.async_read(peer.memory, other, bystander.token());
      const std::vector<cofab::transfer> batch(
          4096, cofab::transfer(kind == work::small_reads ? local.slice(0, 1000) : local, peer.memory));
      if (kind == work::write) peer.link.async_write_batch(batch, victim.token());
      if (kind == work::read || kind == work::small_reads) peer.link.async_read_batch(batch, victim.token());
      if (kind == work::send) peer.link.async_send(local, victim.token());
      if (kind == work::add) peer.link.async_fetch_add(peer.memory, 0, victim.token());
      co_await asio::post(io, asio::use_awaitable);

      victim.cancel();
      const auto began = runtime.now();
      const std::error_code result = co_await victim.result();
      CHECK((result == aborted || (!result && !traits_of(peer.link).target_moves_data)));  // A NIC answers.
      CHECK(runtime.now() - began < patient(5s));  // The simulation holds the exact bound.
      fill(local.bytes(), canary);
      peer.program.resume();
      CHECK(co_await bystander.result() == success);
      co_await check_echo(peer.link);
      CHECK(holds(local.bytes(), canary));
      co_await peer.link.async_read(peer.memory, local);
      CHECK(holds(local.bytes(), peer_seed));
    }
    peer.link = {};
  });
}

TEST_CASE("a transfer on a healthy link stops at its next chunk, and closes nothing") {
  stage s({.cancel_grace = 1h});
  s.run_connected([&](session a, session b) -> task<> {
    const region target = s.server.allocate(MiB, access::remote_read_write);
    const std::vector<cofab::transfer> batch(100'000, cofab::transfer(s.client.allocate(MiB), target.remote()));
    co_await warm_rail(s, a);
    for (const bool reading : {false, true}) {
      const pending moving;
      reading ? a.async_read_batch(batch, moving.token()) : a.async_write_batch(batch, moving.token());
      co_await round_trip(b, a);
      co_await s.client.async_sleep(0s);  // Straight after a receive it could be an `||`'s loser, which gets no grace.
      moving.cancel();
      CHECK(co_await moving.result() == aborted);
    }
    co_await check_write(s, a);
    CHECK(a.stats().rails_opened <= 1);
  });
}

TEST_CASE("nothing of a cancelled write lands after a later message, or on top of a later write") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  for (const bool writes_again : {false, true}) {
    stage s({.cancel_grace = 1ms});
    s.run([&]() -> task<> {
      relayed link(s);
      co_await link.open();
      const region target = s.server.allocate(past_frames, access::remote_write);
      const pending writing = co_await half_a_write(s, link, target);
      writing.cancel();
      CHECK(co_await writing.result() == aborted);
      if (writes_again) {
        const region source = s.client.allocate(target.size());
        fill(source.bytes(), canary);
        co_await link.a.async_write(source, target.remote());
      } else {
        co_await link.a.async_send("the memory is yours");
        co_await link.b.async_receive();
        fill(target.bytes(), canary);
      }
      link.wire.release(relay::to_server);
      co_await link.wire.finished();
      co_await check_write(s, link.a);
      CHECK(holds(target.bytes(), canary));
    });
  }
}

TEST_CASE("a write on a rail does not overtake a cancelled one that is still in frames") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held");
  stage s({.cancel_grace = 1ms});
  s.run([&]() -> task<> {
    relayed link(s);
    co_await link.open();
    co_await check_write(s, link.a);
    const region target = s.server.allocate(past_frames, access::remote_write);
    const region source = s.client.allocate(target.size());
    link.wire.allow(relay::to_server, 0, relay::frames);
    CHECK(co_await error_of(link.a.async_write(source.slice(0, 64), target.remote(), cofab::within(0s))) ==
          errc::timed_out);
    fill(source.bytes(), 1);
    const pending later;
    link.a.async_write(source, target.remote(), later.token());
    CHECK(co_await error_of(link.a.async_receive(cofab::within(50ms))) == errc::timed_out);
    link.wire.release(relay::to_server, relay::frames);
    CHECK(co_await later.result() == success);
    co_await round_trip(link.a, link.b);
    CHECK(holds(target.bytes(), 1));
  });
}

TEST_CASE("a loan that has been recalled is reached neither in frames nor on a new rail") {
  using namespace cofab::detail;
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region lent = s.server.allocate(past_frames, access::remote_write);
    const region source = s.client.allocate(lent.size());
    fill(source.bytes(), 1);
    co_await warm_rail(s, a);
    REQUIRE(recall_loan(internals::core(b), 7));
    for (const std::size_t size : {std::size_t{64}, past_frames}) {
      const pending writing;
      pending::handler token = writing.token();
      const std::vector batch{cofab::transfer(source.slice(0, size), lent.remote())};
      initiate<loan_transfer, pending::handler>(internals::core(a).as<counted>().owner(), token, internals::core(a),
                                                cofab::detail::direction::write, batch, std::uint64_t{7});
      CHECK(co_await writing.result() != success);
    }
    CHECK(all_zero(lent.bytes()));
    co_await check_write(s, a);
  });
}

TEST_CASE("of reads that start together, each gets its own bytes, and only one of a revoked region fails") {
  for (const bool revokes : {false, true}) {
    stage s;
    s.run_connected([&](session a, session /*b*/) -> task<> {
      co_await check_write(s, a, 4 * MiB);  // So that a chunk has room for several.
      constexpr std::size_t revoked = 6;
      const std::array<pending, 12> reads;
      std::vector<region> sources;
      std::vector<cofab::remote_region> remotes;
      std::vector<region> copies;
      for (std::size_t index = 0; index < reads.size(); ++index) {
        fill(sources.emplace_back(s.server.allocate(past_frames + index, access::remote_read)).bytes(), index);
        remotes.push_back(sources.back().remote());
        copies.push_back(s.client.allocate(past_frames + index));
      }
      if (revokes) co_await sources[revoked].async_revoke();
      for (std::size_t index = 0; index < reads.size(); ++index)
        a.async_read(remotes[index], copies[index], reads[index].token());
      for (std::size_t index = 0; index < reads.size(); ++index) {
        const std::error_code result = co_await reads[index].result();
        if (revokes && index == revoked) {
          CHECK(result == errc::access_denied);
          CHECK(all_zero(copies[index].bytes()));
        } else {
          CHECK(result == success);
          CHECK(holds(copies[index].bytes(), index));
        }
      }
    });
  }
}

TEST_CASE("a write whose rail is cut goes on over another, and the failure is counted") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be cut by a relay");
  stage s;
  s.run([&]() -> task<> {
    relayed link(s);
    co_await link.open();
    const region target = s.server.allocate(4 * MiB, access::remote_write);
    const pending writing = co_await half_a_write(s, link, target);
    link.wire.cut();
    CHECK(co_await writing.result() == success);
    CHECK(holds(target.bytes(), 1));
    CHECK(link.a.stats().rails_lost + link.b.stats().rails_lost != 0);
    CHECK(link.a.stats().rails_opened == 2);
    CHECK(link.a.rails().at(0).bytes == target.size());
  });
}

TEST_CASE("on tcp a rail opens when either side needs one, outlives the listener, and closes when idle") {
  SKIP_UNLESS(one_stream(), "elsewhere there are always rails, or none");
  stage s({.peer_timeout = 1s});
  s.run_connected([&](session a, session b) -> task<> {
    co_await check_write(s, a, 64);
    CHECK(a.rails().at(0).state == rail_state::idle);
    const region source = s.client.allocate(MiB, access::remote_read);
    for (std::size_t round = 1; round <= 2; ++round) {
      co_await b.async_read(source.remote(), s.server.allocate(MiB));
      CHECK(b.rails().at(0).bytes == round * MiB);
      CHECK(a.rails().at(0).state == rail_state::open);
      const std::function<bool()> closed = [&] { return b.rails().at(0).state == rail_state::idle; };
      co_await until(s.client, closed);
    }
    CHECK(a.stats().rails_lost + b.stats().rails_lost == 0);
  });
}

TEST_CASE("with max_rails 0 at either end, everything goes in frames") {
  for (const bool at_client : {false, true}) {
    stage s({.max_rails = at_client ? 0 : 1}, {.max_rails = at_client ? 1 : 0});
    s.run_connected([&](session a, session b) -> task<> {
      co_await check_write(s, a, MiB);
      a.async_send(pattern(MiB, 1), asio::detached);
      CHECK(holds((co_await b.async_receive()).bytes(), 1));
      CHECK((a.rails().empty() && b.rails().empty()));
    });
  }
  asio::io_context io;
  CHECK(refusal_of([&] { cofab::runtime(io, {.max_rails = 33}); }).code == errc::invalid_option);
}

TEST_CASE("a rail that does not prove its session is refused, and the bytes go in frames") {
  SKIP_UNLESS(makes_posts(), "only connected links take rails");
  using cofab::detail::protocol::handshake;
  tampering controls;
  controls.on_handshake = [](std::vector<std::byte>& data) {
    if (handshake::decode(data).value_or(handshake()).kind == handshake::step::attach) data.back() ^= std::byte{1};
  };
  stage s({.secret = "sesame"});
  s.client = tampered_runtime(s.io, controls, {.secret = "sesame"});
  s.run_connected([&](session a, session b) -> task<> {
    co_await check_write(s, a);
    CHECK(b.rails().empty());
    const std::function<bool()> refused = [&] { return contains(a.rails().at(0).reason, "refused"); };
    co_await until(s.client, refused);
    CHECK(a.rails().at(0).state == rail_state::failed);
  });
}

TEST_CASE("dropping a region costs idle sessions nothing, even a stopped one") {
  remote_peer peer;
  stage s({.peer_timeout = 1h, .cancel_grace = 1h});
  s.run([&]() -> task<> {
    co_await peer.dial(s.client);
    const session_pair ends = co_await connect(s.client, s.server);
    co_await round_trip(ends.dialled, ends.accepted);
    peer.program.stop();
    const std::uint64_t frames = s.client.stats().frames_sent;
    for (int count = 0; count < 100; ++count) co_await s.client.allocate(4096, access::remote_write).async_revoke();
    CHECK(s.client.stats().frames_sent - frames < 10);
    peer.link.abort();
  });
}

TEST_CASE("a stall of our own loop after a drop is not blamed on the peer") {
  remote_peer peer;
  asio::io_context io{1};
  const auto timeout = patient(300ms);
  const cofab::runtime runtime(io, {.peer_timeout = timeout});
  run(io, [&]() -> task<> {
    co_await peer.dial(runtime);
    co_await peer.link.async_read(peer.memory, runtime.allocate(past_frames, access::remote_write));
    (void)runtime.allocate(4096, access::remote_write);
    co_await asio::post(io, asio::use_awaitable);
    std::this_thread::sleep_for(3 * timeout);  // The stall itself.
    co_await check_echo(peer.link);
    co_await peer.link.async_read(peer.memory, runtime.allocate(past_frames));
    peer.link = {};
  });
}

TEST_CASE("a link that falls to 2 Mbit/s in the middle of a write makes slow progress") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be slowed by a relay");
  stage s({.peer_timeout = 400ms});
  s.run([&]() -> task<> {
    relayed link(s);
    co_await link.open();
    co_await check_write(s, link.a, 32 * MiB);
    link.wire.limit_rate(250'000);
    co_await check_write(s, link.a, 300'000);
  });
}

// Software devices do not recycle keys, so the descriptor is given its successor's.
TEST_CASE("a revoked descriptor stays dead when the same buffer is registered again under the same key") {
  for (const bool used_before : {false, true}) {
    stage s;
    s.run_connected([&](session a, session /*b*/) -> task<> {
      std::vector<std::byte> buffer(past_frames);
      const region source = s.client.allocate(buffer.size());
      const region first = s.server.register_memory(buffer, access::remote_write);
      co_await warm_rail(s, a);
      if (used_before) co_await a.async_write(source, first.remote());
      co_await first.async_revoke();
      const region second = s.server.register_memory(buffer, access::remote_write);
      fill(source.bytes(), 1);
      const cofab::remote_region stale =
          traits_of(a).keys_recycle ? with_keys_of(first.remote(), second.remote()) : first.remote();
      CHECK(co_await error_of(a.async_write(source, stale)) == errc::access_denied);
      CHECK(all_zero(buffer));
      co_await a.async_write(source, second.remote());
      CHECK(holds(buffer, 1));
      co_await second.async_revoke();
    });
  }
}

TEST_CASE("on a NIC, a region is first read while its owner's loop is stopped") {
  SKIP_UNLESS(provider() != "efa", "the stand-in for its device stops with the process");
  remote_peer peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io);
    co_await peer.dial(runtime);
    const session link = std::exchange(peer.link, {});
    if (traits_of(link).target_moves_data) co_return skip("the target's loop moves the data");
    co_await warm_rail(runtime, link, peer.memory);
    peer.program.stop();
    const region copy = runtime.allocate(exposed_size());
    co_await link.async_read(peer.memory, copy);
    CHECK(holds(copy.bytes(), peer_seed));
    link.abort();
  });
}

TEST_CASE("cancelling a receive into a region keeps the session and the message, even at max_received_bytes") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  stage s({}, {.cancel_grace = 1ms, .max_received_bytes = 2 * MiB});
  s.run([&]() -> task<> {
    relayed link(s);
    co_await link.open();
    const region into = s.server.allocate(MiB);
    link.a.lane(1).async_send(pattern(MiB, 1), asio::detached);
    while (s.server.stats().receive_memory < MiB) {
      co_await link.b.lane(1).async_wait_readable();
      (void)link.b.lane(1).try_receive();
    }
    co_await link.b.lane(1).async_wait_readable();
    link.wire.allow(relay::to_server, 30'000);
    link.a.async_send(pattern(MiB, 2), asio::detached);
    const pending receiving;
    link.b.async_receive_into(into, receiving.token());
    co_await until_touched(s.server, into.bytes());
    receiving.cancel();
    CHECK(co_await receiving.result() == aborted);
    CHECK(holds((co_await link.b.async_receive()).bytes(), 2));
  });
}

TEST_CASE("on a connectionless NIC, reads, writes and large messages go direct") {
  SKIP_UNLESS(direct_rails(), "needs a connectionless provider whose device checks keys");
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region theirs = s.server.allocate(MiB, access::remote_read_write);
    const region ours = s.client.allocate(MiB);
    co_await warm_rail(s, a);
    const std::uint64_t before = a.rails().at(0).bytes;
    const std::uint64_t frames = a.stats().frames_sent + b.stats().frames_sent;
    fill(ours.bytes(), 1);
    co_await a.async_write(ours, theirs.remote());
    CHECK(holds(theirs.bytes(), 1));
    fill(theirs.bytes(), 2);
    co_await a.async_read(theirs.remote(), ours);
    a.async_send(ours, asio::detached);
    CHECK(holds((co_await b.async_receive()).bytes(), 2));
    CHECK(a.rails().at(0).bytes == before + (3 * MiB));
    CHECK(a.stats().frames_sent + b.stats().frames_sent - frames < 20);
  });
}

TEST_CASE("a connectionless session with a secret has no rail that a stranger could reach") {
  SKIP_UNLESS(direct_rails(), "needs a connectionless provider whose device checks keys");
  SKIP_UNLESS(provider() != "efa", "there a stranger lacks the endpoint's Q_Key, so rails are kept");
  stage s({.secret = "sesame"});
  s.run_connected([&](session a, session /*b*/) -> task<> {
    co_await check_write(s, a, MiB);
    CHECK(a.rails().empty());
  });
}
