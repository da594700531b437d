// Promises 1, 4, 7 and 8: regions, reads, writes, atomics and revocation.
#include <sys/mman.h>

#include <numeric>
#include <random>
#include <thread>

#include "support/relay.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::region;
using cofab::remote_region;
using cofab::session;

namespace {

remote_region sent_over(const region& memory) { return remote_region::decode(memory.remote().encode()); }

}  // namespace

TEST_CASE("reads and writes of every boundary size move exactly their bytes") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const std::size_t most = scaled(70 * MiB, 9 * MiB);
    const region target = s.server.allocate(most + 16, access::remote_read_write);
    const region local = s.client.allocate(target.size());
    const remote_region remote = sent_over(target);
    for (const std::size_t edge :
         std::initializer_list<std::size_t>{1, 128, 256, 1024, 1500, 4096, 64 * KiB, MiB, most}) {
      for (std::size_t size = edge == most ? edge + 1 : edge - 1; size <= edge + 1; ++size) {
        CAPTURE(size);
        std::ranges::fill(target.bytes().first(size + 8), std::byte{});
        fill(local.bytes().subspan(5, size), size);
        co_await a.async_write(local.slice(5, size), remote.slice(3, size + 1));
        REQUIRE(holds(target.bytes().subspan(3, size), size));
        REQUIRE((all_zero(target.bytes().first(3)) && all_zero(target.bytes().subspan(3 + size, 5))));

        std::ranges::fill(local.bytes().first(size + 8), std::byte{});
        co_await a.async_read(sent_over(target.slice(3, size + 2)), local.slice(1, size));
        REQUIRE(holds(local.bytes().subspan(1, size), size));
        REQUIRE(all_zero(local.bytes().subspan(1 + size, 5)));
      }
    }
    CHECK(a.stats().bytes_read == a.stats().bytes_written);
    CHECK(a.stats().bytes_read > most);
  });
}

TEST_CASE("one domain and one registration serve dialled and accepted sessions") {
  stage s;
  const std::uint64_t domains = s.server.stats().domains;
  s.run([&]() -> task<> {
    const region target = s.server.allocate(4096, access::remote_write);
    const remote_region remote = sent_over(target);
    const region source = s.client.allocate(1024);
    for (std::size_t index = 0; index < 4; ++index) {
      const bool dials = index % 2 == 0;
      const session_pair ends = co_await connect(dials ? s.client : s.server, dials ? s.server : s.client);
      const session& ours = dials ? ends.dialled : ends.accepted;
      fill(source.bytes(), index);
      co_await ours.async_write(source, remote.slice(index * 1024, 1024));
      CHECK(holds(target.bytes().subspan(index * 1024, 1024), index));
    }
    CHECK(s.server.stats().domains == domains);
    CHECK(s.server.stats().registrations == domains);
  });
}

TEST_CASE("a batch moves scattered entries, and its notice follows every byte") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const std::size_t entries = scaled(100'000, 2000);
    constexpr std::size_t stride = 48;
    const region target = s.server.allocate(entries * stride, access::remote_read_write);
    const remote_region remote = target.remote();
    const region source = s.client.allocate(target.size());
    const region sink = s.client.allocate(target.size());
    std::vector<std::size_t> places(entries);
    std::iota(places.begin(), places.end(), 0);
    std::shuffle(places.begin() + 100, places.end(), std::mt19937(1));  // NOLINT(cert-*): the same every run
    std::vector<cofab::transfer> writes;
    std::vector<cofab::transfer> reads;
    const auto size_of = [&](std::size_t index) {
      return index + 1 == entries ? 0 : index < 50 ? stride : index % stride;
    };
    for (std::size_t index = 0; index < entries; ++index) {
      fill(source.bytes().subspan(index * stride, size_of(index)), index);
      writes.emplace_back(source.slice(index * stride, size_of(index)), remote.slice(places[index] * stride, stride));
      reads.emplace_back(sink.slice(index * stride, size_of(index)), writes.back().remote);
    }
    const pending writing;
    a.async_write_and_notify(std::move(writes), "landed", writing.token());
    CHECK((co_await b.async_receive()).text() == "landed");
    std::size_t wrong = 0;
    for (std::size_t index = 0; index < entries; ++index) {
      const auto place = target.bytes().subspan(places[index] * stride, stride);
      wrong += !holds(place.first(size_of(index)), index) || !all_zero(place.subspan(size_of(index)));
    }
    CHECK(wrong == 0);
    CHECK(co_await writing.result() == success);
    co_await a.async_read_batch(std::move(reads));
    CHECK(std::ranges::equal(source.bytes(), sink.bytes()));

    co_await a.async_write_and_notify(std::vector<cofab::transfer>(), "nothing");
    CHECK((co_await b.async_receive()).text() == "nothing");

    const pending keeping;
    a.async_write_and_notify({cofab::transfer(source.slice(0, 1), remote)}, std::string(100, 'k'), keeping.token());
    CHECK((co_await b.async_receive()).text() == std::string(100, 'k'));
  });
}

TEST_CASE("bounds, access and ownership are checked before posting, and the session goes on") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region readable = s.server.allocate(64, access::remote_read);
    const region writable = s.server.allocate(64, access::remote_write);
    const region local = s.client.allocate(65, access::remote_read_write);
    const region fits = local.slice(0, 64);
    fill(local.bytes(), 1);
    CHECK(co_await error_of(a.async_write(local, writable.remote())) == errc::out_of_range);
    CHECK(co_await error_of(a.async_read(readable.remote(), local)) == errc::out_of_range);
    CHECK(co_await error_of(a.async_write(fits, readable.remote())) == std::errc::permission_denied);
    CHECK(co_await error_of(a.async_read(writable.remote(), fits)) == errc::access_denied);
    CHECK(co_await error_of(a.async_write(fits, local.remote())) == errc::foreign_region);
    CHECK(co_await error_of(a.async_write(readable, writable.remote())) == errc::foreign_region);
    CHECK(co_await error_of(a.async_write(region(), writable.remote())) == errc::null_handle);
    CHECK(co_await error_of(a.async_write(fits, remote_region())) == errc::null_handle);
    CHECK(co_await error_of(readable.slice(0, 8).async_revoke()) == errc::invalid_argument);

    std::vector<cofab::transfer> batch;
    batch.emplace_back(fits, writable.remote());
    batch.emplace_back(fits, readable.remote());
    CHECK(co_await error_of(a.async_write_batch(batch)) == errc::access_denied);
    co_await round_trip(a, b);
    CHECK(all_zero(writable.bytes()));
  });
}

TEST_CASE("a key from before a restart fails") {
  stage s;
  s.run([&]() -> task<> {
    const region old = s.server.allocate(64, access::remote_write);
    const session_pair ends = co_await connect(s.client, cofab::runtime(s.io));
    CHECK(co_await error_of(ends.dialled.async_write(s.client.allocate(64), old.remote())) == errc::foreign_region);
  });
}

TEST_CASE("a refused write never reports success, and the target itself refuses what the local checks would") {
  enum class attempt : std::uint8_t { write_read_only, read_write_only, past_the_end, revoked, revoked_among_good };
  for (const attempt what : {attempt::write_read_only, attempt::read_write_only, attempt::past_the_end,
                             attempt::revoked, attempt::revoked_among_good}) {
    for (const std::size_t size : {std::size_t{64}, past_frames}) {
      CAPTURE(static_cast<int>(what));
      CAPTURE(size);
      stage s;
      s.run_connected([&](session a, session b) -> task<> {
        const region whole = s.server.allocate(128 * KiB);
        const auto rights = what == attempt::write_read_only ? access::remote_read : access::remote_write;
        const region part = s.server.register_memory(whole.bytes().first(64 * KiB), rights);
        const region good = s.server.allocate(size, access::remote_write);
        const remote_region claim = forged(part.remote(), whole.size());
        const region local = s.client.allocate(size);
        fill(local.bytes(), 1);
        if (size == past_frames) co_await warm_rail(s, a);
        if (what == attempt::write_read_only) {
          // Reading into it must not make it writable, as it would on iWARP.
          const region theirs = s.client.allocate(part.size(), access::remote_read);
          co_await b.async_read(theirs.remote(), part);
        }
        if (what >= attempt::revoked) co_await part.async_revoke();

        std::vector<cofab::transfer> batch;
        batch.emplace_back(local, claim.slice(what == attempt::past_the_end ? part.size() - 6 : 0, size));
        if (what == attempt::revoked_among_good) batch.insert(batch.end(), 10, cofab::transfer(local, good.remote()));
        task<> operation = what == attempt::read_write_only ? a.async_read_batch(batch) : a.async_write_batch(batch);
        CHECK(co_await error_of(std::move(operation)) == errc::access_denied);
        CHECK(all_zero(whole.bytes()));
        CHECK(holds(local.bytes(), 1));
        co_await a.async_write(local, good.remote());
        CHECK(holds(good.bytes(), 1));
      });
    }
  }
}

TEST_CASE("a revoked region stays usable locally, even by a write in flight") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const region source = s.client.allocate(2 * MiB, access::remote_read_write);
    const region target = s.server.allocate(source.size(), access::remote_read_write);
    fill(source.bytes(), 1);
    co_await warm_rail(s, a);
    const pending writing;
    a.async_write(source, target.remote(), writing.token());
    co_await source.async_revoke();
    co_await source.async_revoke();
    CHECK(co_await writing.result() == success);
    CHECK(holds(target.bytes(), 1));
    fill(target.bytes(), 2);
    co_await a.async_read(target.remote(), source);
    CHECK(holds(source.bytes(), 2));
  });
}

TEST_CASE("a write in flight cannot land after async_revoke") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  enum class peer : std::uint8_t { resumes, stays_silent };
  for (const peer behaviour : {peer::resumes, peer::stays_silent}) {
    CAPTURE(static_cast<int>(behaviour));
    const std::size_t connection = relay::first_rail;
    stage s({.peer_timeout = 60s, .cancel_grace = behaviour == peer::resumes ? 60s : 500ms});
    s.run([&]() -> task<> {
      relayed link(s);
      co_await link.open();
      const region target = s.server.allocate(past_frames, access::remote_write);
      const pending writing = co_await half_a_write(s, link, target, connection);
      const pending revoking;
      target.async_revoke(revoking.token());
      co_await link.b.async_send("after the fence");
      co_await link.a.async_receive();
      CHECK(!revoking.done());

      if (behaviour == peer::resumes) link.wire.release(relay::to_server);
      CHECK(co_await revoking.result() == success);
      CHECK(link.b.is_open());
      fill(target.bytes(), canary);
      link.wire.release(relay::to_server, connection);
      CHECK(co_await writing.result() == (behaviour == peer::resumes ? success : errc::access_denied));
      link.a.abort();
      co_await link.wire.finished(connection);
      CHECK(holds(target.bytes(), canary));
    });
  }
}

TEST_CASE("dropping a region releases its owner only once a write in flight has ended") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  stage s({.cancel_grace = 60s});
  s.run([&]() -> task<> {
    relayed link(s);
    co_await link.open();
    auto memory = std::make_shared<std::vector<std::byte>>(60'000);
    const std::weak_ptr<void> owner = memory;
    region target = s.server.register_memory(*memory, access::remote_write, memory);
    memory.reset();
    const pending writing = co_await half_a_write(s, link, target);
    std::thread([last = std::move(target)]() mutable { last = {}; }).join();
    co_await link.b.async_send("after the fence");
    co_await link.a.async_receive();
    CHECK(!owner.expired());
    link.wire.release(relay::to_server);
    CHECK(co_await writing.result() == success);
    const std::function<bool()> released = [&] { return owner.expired(); };
    co_await until(s.server, released);
  });
}

TEST_CASE("a read that times out half received leaves memory and queues intact") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be held at an exact byte");
  stage s;
  s.run_connected([&](session bystander, session its_peer) -> task<> {
    for (int round = 0; round < 3; ++round) {
      relayed link(s);
      co_await link.open();
      const region source = s.server.allocate(60'000, access::remote_read);
      const region sink = s.client.allocate(source.size());
      fill(source.bytes(), 1);
      link.wire.allow(relay::to_client, 30'000);
      const pending reading;
      link.a.async_read(source.remote(), sink, reading.token());
      co_await until_touched(s.client, sink.bytes());
      reading.cancel(asio::cancellation_type::partial | asio::cancellation_type::total);
      CHECK(co_await error_of(link.a.async_receive(cofab::within(150ms))) == errc::timed_out);
      CHECK((link.a.is_open() && !reading.done()));

      reading.cancel();
      CHECK(co_await reading.result() == aborted);
      fill(sink.bytes(), canary);
      link.wire.release(relay::to_client);
      co_await link.wire.finished();
      CHECK(holds(sink.bytes(), canary));
      co_await link.a.async_read(source.remote(), sink);
      CHECK(holds(sink.bytes(), 1));

      const session_pair next = co_await connect(s.client, s.server);
      for (int turn = 0; turn < 20; ++turn) co_await round_trip(next.dialled, next.accepted);
      co_await round_trip(bystander, its_peer);
    }
  });
}

TEST_CASE("a healthy session on a slow link is not declared dead") {
  SKIP_UNLESS(one_stream(), "only a TCP stream can be slowed by a relay");
  // Four of the largest chunks take twice the timeout.
  stage s({.peer_timeout = 500ms});
  s.run([&]() -> task<> {
    relayed link(s);
    co_await link.open();
    link.wire.limit_rate(4 * MiB);
    const region target = s.server.allocate(5 * MiB, access::remote_read_write);
    const region local = s.client.allocate(target.size());
    co_await link.a.async_write(local, target.remote());
    co_await link.a.async_read(target.remote(), local);
    const pending sending;
    link.a.async_send(local.bytes(), sending.token());
    const pending closing;
    link.a.async_close(closing.token());
    CHECK((co_await link.b.async_receive()).size() == local.size());
    CHECK(co_await closing.result() == success);
  });
}

TEST_CASE("gigabytes in flight, for many timeouts on end, starve neither heartbeats nor messages") {
  stage s({.peer_timeout = patient(300ms)});
  s.run_connected([&](session a, session b) -> task<> {
    const region target = s.server.allocate(scaled(16 * MiB, MiB), access::remote_read_write);
    const std::vector<cofab::transfer> batch(scaled(128, 24),
                                             cofab::transfer(s.client.allocate(target.size()), target.remote()));
    for (const bool reading : {false, true}) {
      const pending moving;
      reading ? a.async_read_batch(batch, moving.token()) : a.async_write_batch(batch, moving.token());
      co_await round_trip(b, a);
      CHECK(!moving.done());
      CHECK(co_await moving.result() == success);
    }
  });
}

TEST_CASE("atomics return the old value, and refuse what is not an exposed, aligned word") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region words = s.server.allocate(24, access::remote_read_write);
    const remote_region second = sent_over(words).slice(8, 8);
    CHECK(co_await a.async_fetch_add(second, 0x1'0000'0005) == 0);
    CHECK(co_await a.async_compare_swap(second, 5, 9) == 0x1'0000'0005);
    CHECK(co_await a.async_compare_swap(second, 0x1'0000'0005, UINT64_MAX) == 0x1'0000'0005);
    CHECK(co_await a.async_fetch_add(second, 3) == UINT64_MAX);
    std::array<std::uint64_t, 3> seen{};
    std::memcpy(seen.data(), words.bytes().data(), words.size());
    CHECK((seen == std::array<std::uint64_t, 3>{0, 2, 0}));

    const region odd = s.server.register_memory(words.bytes().subspan(4), access::remote_read_write);
    CHECK(co_await error_of(a.async_fetch_add(odd.remote(), 1)) == errc::misaligned);
    CHECK(co_await a.async_fetch_add(odd.remote().slice(4, 8), 0) == 2);
    CHECK(co_await error_of(a.async_fetch_add(second.slice(0, 7), 1)) == errc::out_of_range);
    const region write_only = s.server.allocate(8, access::remote_write);
    CHECK(co_await error_of(a.async_fetch_add(write_only.remote(), 1)) == errc::access_denied);

    const std::vector<pending> many(300);
    for (const pending& next : many) a.async_fetch_add(second, 1, next.token());
    for (const pending& next : many) REQUIRE(co_await next.result() == success);
    CHECK(co_await a.async_fetch_add(second, 0) == 302);
    co_await round_trip(a, b);

    co_await words.async_revoke();
    CHECK(co_await error_of(a.async_fetch_add(second, 1)) == errc::access_denied);
  });
}

TEST_CASE("the owner's runtime checks an atomic for itself") {
  stage s({.native_atomics = false});
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const region read_only = s.server.allocate(8, access::remote_read);
    const region word = s.server.allocate(8, access::remote_read_write);
    CHECK(co_await error_of(a.async_fetch_add(forged(read_only.remote(), 8), 1)) == errc::access_denied);
    CHECK(co_await error_of(a.async_fetch_add(forged(word.remote(), 16).slice(8, 8), 1)) == errc::access_denied);
    CHECK(co_await a.async_fetch_add(word.remote(), 1) == 0);
  });
}

TEST_CASE("an atomic cannot read a region that may only be written") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    const region write_only = s.server.allocate(8, access::remote_write);
    CHECK(co_await error_of(a.async_fetch_add(forged(write_only.remote(), 8), 1)));
    CHECK(all_zero(write_only.bytes()));
  });
}

TEST_CASE("memory unmapped and mapped again at the same address is reached afresh") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    constexpr std::size_t size = 256 * KiB;
    const region source = s.client.allocate(size);
    void* place = nullptr;
    co_await warm_rail(s, a);
    for (std::uint64_t round = 1; round <= 3; ++round) {
      place = ::mmap(place, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED : 0), -1, 0);
      const region target = s.server.register_memory({static_cast<std::byte*>(place), size}, access::remote_write);
      fill(source.bytes(), round);
      co_await a.async_write(source, target.remote());
      CHECK(holds(target.bytes(), round));
      const pending sending;
      b.async_send(target.bytes(), sending.token());
      CHECK(holds((co_await a.async_receive()).bytes(), round));
      CHECK(co_await sending.result() == success);
      co_await target.async_revoke();
    }
    ::munmap(place, size);
  });
}

TEST_CASE("more operations than the queues hold, on many sessions at once") {
  stage s;
  s.run([&]() -> task<> {
    const std::size_t sessions = scaled(70, 36);
    const std::size_t each = scaled(1000, 150);
    const region target = s.server.allocate(sessions * each * 8, access::remote_write);
    const region source = s.client.allocate(target.size());
    const remote_region remote = target.remote();
    fill(source.bytes(), 1);
    std::vector<session_pair> ends(sessions);
    for (session_pair& next : ends) next = co_await connect(s.client, s.server);
    std::size_t succeeded = 0;
    const auto count = [&succeeded](std::error_code code) { succeeded += !code; };
    for (std::size_t index = 0; index < sessions * each; ++index) {
      const session& peer = ends[index % sessions].dialled;
      peer.async_write(source.slice(index * 8, 8), remote.slice(index * 8, 8), count);
      peer.async_send(source.bytes().first(2000), count);
    }
    for (std::size_t index = 0; index < sessions * each; ++index)
      co_await ends[index % sessions].accepted.async_receive();
    for (const session_pair& next : ends) co_await next.dialled.async_close();
    CHECK(succeeded == 2 * sessions * each);
    CHECK(holds(target.bytes(), 1));
  });
}
