// Reads, writes, pools, loans and revocation, with GPU memory at either end or both.
#include <numeric>

#include "gpu/program.hpp"

namespace test::cuda {
namespace {

using cofab::region;
using cofab::session;

struct ends {
  bool here;
  bool there;
};
constexpr std::array placements{ends{true, false}, ends{false, true}, ends{true, true}};

void for_each_placement(const std::function<task<>(gpu_stage&, session, session, ends)>& body) {
  for (const ends on_gpu : placements) {
    INFO("on the GPU here: ", on_gpu.here, ", there: ", on_gpu.there);
    gpu_stage s;
    s.run_connected([&](session a, session b) -> task<> {
      co_await warm_rail(s, a);
      co_await body(s, a, b, on_gpu);
    });
  }
}

std::vector<cofab::transfer> repeated(const region& here, const cofab::remote_region& there, std::size_t times) {
  return {times, cofab::transfer(here, there)};
}

TEST_CASE("reads and writes of every size move just their bytes") {
  for_each_placement([](gpu_stage& s, session a, session /*b*/, ends on_gpu) -> task<> {
    constexpr std::size_t offset = 4093;
    const std::array sizes{std::size_t{1}, std::size_t{200}, 4 * KiB,
                           past_frames,    MiB + 1,          scaled(37 * MiB, 2 * MiB) + 3};
    for (const std::size_t size : sizes) {
      const region here = region_in(s.client, on_gpu.here, size + (2 * offset));
      const region there = region_in(s.server, on_gpu.there, size + (2 * offset), access::remote_read_write);
      const auto stored = cofab::remote_region::decode(there.remote().encode()).slice(offset, size);
      put(here.slice(offset, size), 1);
      co_await a.async_write(here.slice(offset, size), stored);
      CHECK(holds(there.slice(offset, size), 1));
      put(there.slice(offset, size), 2);
      co_await a.async_read(stored, here.slice(offset, size));
      CHECK(holds(here.slice(offset, size), 2));
      for (const region& whole : {here, there})
        CHECK((is_all(whole.slice(0, offset), 0) && is_all(whole.slice(offset + size, offset), 0)));
    }
    CHECK(a.stats().gpu_bytes_staged + a.stats().gpu_bytes_direct >= 2 * sizes.back());
  });
}

TEST_CASE("scattered pages share copies, and their notice comes once every stream can see them") {
  for_each_placement([](gpu_stage& s, session a, session b, ends on_gpu) -> task<> {
    constexpr std::size_t page = 2 * KiB;
    const std::size_t pages = scaled(3000, 600);
    const region here = region_in(s.client, on_gpu.here, 2 * pages * page);
    const region there = region_in(s.server, on_gpu.there, 2 * pages * page, access::remote_write);
    put(here, 1);
    std::vector<cofab::transfer> batch;
    for (std::size_t at = 2 * pages * page; at != 0; at -= 2 * page)
      batch.emplace_back(here.slice(at - page, page), there.remote().slice(at - page, page));
    const std::size_t calls = stand_in() ? stand_in()->copy_calls.load() : 0;
    const pending written;
    a.async_write_and_notify(batch, "done", written.token());
    co_await b.async_receive();
    if (stand_in()) CHECK(stand_in()->copy_calls - calls < pages / 100 * 2);
    std::vector<std::byte> expected = contents(here);
    for (std::size_t at = 0; at < expected.size(); at += 2 * page) std::memset(&expected[at], 0, page);
    CHECK(contents(there) == expected);
    CHECK(co_await written.result() == success);
  });
}

TEST_CASE("one batch spans the host and every GPU, at both ends") {
  gpu_stage s;
  s.run_connected([&s](session a, session /*b*/) -> task<> {
    constexpr std::size_t size = 9000;
    const auto on = [](const cofab::runtime& of, int place, access rights) {
      return place < 0 ? of.allocate(size, rights) : of.allocate_on(place % gpu_count(), size, rights);
    };
    std::vector<region> theirs;
    std::vector<cofab::transfer> batch;
    for (int index = 0; index < 9; ++index) {
      theirs.push_back(on(s.server, (index / 3) - 1, access::remote_read_write));
      batch.emplace_back(on(s.client, (index % 3) - 1, access::local), theirs.back().remote());
      put(batch.back().local, batch.size());
    }
    co_await a.async_write_batch(batch);
    for (std::size_t index = 0; index < batch.size(); ++index) {
      CHECK(holds(theirs[index], index + 1));
      put(theirs[index], index + 20);
    }
    co_await a.async_read_batch(batch);
    for (std::size_t index = 0; index < batch.size(); ++index) CHECK(holds(batch[index].local, index + 20));
  });
}

TEST_CASE("memory of every allocator registers as a GPU's, and a tensor may span mappings") {
  gpu_stage s;
  s.run_connected([&s](session a, session /*b*/) -> task<> {
    const std::size_t size = scaled(21 * MiB, 3 * MiB);
    for (const allocator from :
         {allocator::plain, allocator::expandable, allocator::stream_ordered, allocator::managed}) {
      const auto ours = allocate(size + 512, from);
      const auto theirs = allocate(size + 512, from);
      const region here = s.client.register_memory({ours.get() + 512, size});
      const region there = s.server.register_memory({theirs.get() + 512, size}, access::remote_write);
      CHECK(here.gpu() == 0);
      put(here, 1);
      co_await a.async_write(here, there.remote());
      CHECK(holds(there, 1));
      co_await there.async_revoke();
    }
    CHECK(!s.client.allocate(1).gpu());
  });
}

TEST_CASE("two small tensors of one segment keep to their own bytes and rights") {
  gpu_stage s;
  s.run_connected([&s](session a, session /*b*/) -> task<> {
    constexpr std::size_t size = 4608;
    const auto segment = allocate(2 * MiB);
    const region first = s.server.register_memory({segment.get() + 512, size}, access::remote_read, segment);
    const region second = s.server.register_memory({segment.get() + 512 + size, size}, access::remote_write, segment);
    const region here = s.client.allocate_on(0, size);
    put(first, 1);
    co_await a.async_read(first.remote(), here);
    CHECK(holds(here, 1));
    put(here, 2);
    co_await a.async_write(here, second.remote());
    CHECK((holds(first, 1) && holds(second, 2)));
    CHECK(co_await error_of(a.async_write(here, first.remote())) == errc::access_denied);
    CHECK(co_await error_of(a.async_read(second.remote(), here)) == errc::access_denied);
    co_await first.async_revoke();
    co_await second.async_revoke();
  });
}

TEST_CASE("an operation waits for its memory's stream, and holds up no other") {
  gpu_stage s;
  s.run_connected([&s](session a, session /*b*/) -> task<> {
    const stream own = make_stream();
    const stream idle = make_stream();
    const region there = s.server.allocate(2 * MiB, access::remote_read_write);
    const region plain = s.client.allocate_on(0, MiB);
    const region other = s.client.allocate_on(0, MiB).after(idle.get());
    for (void* const busy : {static_cast<void*>(nullptr), own.get()}) {
      const region here = busy ? plain.after(busy).slice(0, MiB) : plain;
      const unsigned char value = busy ? 7 : 8;
      long_kernel kernel(busy);
      fill_on(busy, plain, value);
      const pending written;
      const pending ready;
      a.async_write(here, there.remote(), written.token());
      s.client.async_wait_ready(here, ready.token());
      co_await a.async_write(other, there.remote().slice(MiB, MiB));
      CHECK((!written.done() && !ready.done()));
      kernel.finish();
      CHECK(co_await written.result() == success);
      CHECK(co_await ready.result() == success);
      CHECK(is_all(there.slice(0, MiB), value));

      long_kernel again(busy);
      fill_on(busy, plain, 1);
      const pending read;
      a.async_read(there.remote(), here, read.token());
      co_await a.async_read(there.remote(), other);
      again.finish();
      CHECK(co_await read.result() == success);
      CHECK(is_all(plain, value));
    }
  });
}

TEST_CASE("a timeout behind a long kernel ends at once, and the memory is left alone") {
  gpu_stage s;
  s.run_connected([&s](session a, session b) -> task<> {
    const region here = s.client.allocate_on(0, MiB);
    const region there = s.server.allocate_on(0, MiB, access::remote_read_write);
    put(there, 1);
    long_kernel kernel(nullptr);
    CHECK(co_await error_of(a.async_read(there.remote(), here, cofab::within(5ms))) == errc::timed_out);
    CHECK(co_await error_of(a.async_write(here, there.remote(), cofab::within(5ms))) == errc::timed_out);
    CHECK(co_await error_of(a.async_send(here, cofab::within(5ms))) == errc::timed_out);
    CHECK(co_await error_of(s.client.async_wait_ready(here, cofab::within(5ms))) == errc::timed_out);
    kernel.finish();
    co_await s.client.async_wait_ready(here);
    co_await round_trip(a, b);
    CHECK((is_all(here, 0) && holds(there, 1) && !b.try_receive()));
  });
}

TEST_CASE("a cancellation waits for a copy that has begun, and the loop does not") {
  SKIP_UNLESS(stand_in(), "only the stand-in can hold a copy up");
  gpu_stage s(cofab::options{.cancel_grace = 1ms, .gpu_direct = false});
  s.run_connected([&s](session a, session b) -> task<> {
    const region here = s.client.allocate_on(0, 3 * MiB);
    const region there = s.server.allocate(3 * MiB, access::remote_read_write);
    const pending taken;
    for (int which = 0; which < 4; ++which) {
      const pending moved;
      std::optional<held_copies> held(std::in_place);
      if (which == 0) a.async_write(here, there.remote(), moved.token());
      if (which == 1) a.async_read(there.remote(), here, moved.token());
      if (which == 2) a.async_send(here, moved.token());
      if (which == 2) b.async_receive(taken.token());
      if (which == 3) a.async_receive_into(here, moved.token());
      if (which == 3) co_await b.async_send("kept");
      co_await eventually(s.client, [] { return stand_in()->held_copies != 0; });
      moved.cancel();
      co_await s.client.async_sleep(10ms);
      co_await round_trip(a, b);
      CHECK(!moved.done());
      held.reset();
      CHECK(co_await moved.result() == aborted);
    }
    CHECK((co_await a.async_receive()).text() == "kept");
    taken.cancel();
    CHECK(co_await taken.result() == aborted);
  });
}

TEST_CASE("a transfer that is cut short touches neither end afterwards") {
  for_each_placement([](gpu_stage& s, session a, session b, ends on_gpu) -> task<> {
    const region here = region_in(s.client, on_gpu.here, MiB);
    const region there = region_in(s.server, on_gpu.there, MiB, access::remote_read_write);
    const auto batch = repeated(here, there.remote(), 20'000);
    for (auto limit = 100us; limit < patient(20ms); limit *= 3) {
      CHECK(co_await error_of(a.async_read_batch(batch, cofab::within(limit))) == errc::timed_out);
      put(here, canary);
      co_await round_trip(a, b);
      CHECK(holds(here, canary));
      CHECK(co_await error_of(a.async_write_batch(batch, cofab::within(limit))) == errc::timed_out);
      co_await a.async_send("later");
      co_await b.async_receive();
      put(there, 5);
      co_await round_trip(a, b);
      CHECK(holds(there, 5));
    }
  });
}

TEST_CASE("nothing lands in GPU memory once it is revoked, or dropped and unmapped") {
  for (const bool drops : {false, true}) {
    gpu_stage s;
    s.run_connected([&](session a, session b) -> task<> {
      co_await warm_rail(s, a);
      auto memory = allocate(2 * MiB, allocator::expandable);
      region there = s.server.register_memory({memory.get(), 2 * MiB}, access::remote_write);
      const region here = s.client.allocate(2 * MiB);
      put(here, 1);
      const pending written;
      a.async_write_batch(repeated(here, there.remote(), 20'000), written.token());
      co_await eventually(s.server, [&there] { return holds(there.slice(0, 64), 1); });
      if (drops) {
        there = {};
        memory.reset();
      } else {
        co_await there.async_revoke();
        put(there, canary);
      }
      CHECK(co_await written.result() == errc::access_denied);
      co_await round_trip(a, b);
      CHECK((drops || holds(there, canary)));
    });
  }
}

TEST_CASE("a revocation waits for a peer's copy that has begun") {
  SKIP_UNLESS(stand_in(), "only the stand-in can hold a copy up");
  gpu_stage s(cofab::options{.gpu_direct = false});
  s.run_connected([&s](session a, session b) -> task<> {
    const region there = s.server.allocate_on(0, KiB, access::remote_write);
    const pending written;
    const pending revoked;
    std::optional<held_copies> held(std::in_place);
    a.async_write(s.client.allocate(KiB), there.remote(), written.token());
    co_await eventually(s.client, [] { return stand_in()->held_copies != 0; });
    there.async_revoke(revoked.token());
    co_await round_trip(a, b);
    CHECK(!revoked.done());
    held.reset();
    CHECK(co_await revoked.result() == success);
    CHECK(co_await written.result() == success);
  });
}

TEST_CASE("a pool's block on a GPU comes back cleared, and out of its last user's reach") {
  gpu_stage s;
  s.run_connected([&s](session a, session /*b*/) -> task<> {
    const cofab::pool blocks(s.server, 5000, 1, access::remote_read_write, 0);
    const region here = s.client.allocate(5000);
    put(here, 1);
    region block = co_await blocks.async_acquire();
    const cofab::remote_region stale = block.remote();
    CHECK(block.gpu() == 0);
    co_await a.async_write(here, stale);
    CHECK(holds(block, 1));
    block = {};
    block = co_await blocks.async_acquire();
    CHECK(co_await error_of(a.async_write(here, stale)) == errc::access_denied);
    CHECK(is_all(block, 0));
  });
}

TEST_CASE("a call lends GPU pages once their stream has passed, and a stream's items follow its writes") {
  use_gpu(0);
  service s;
  constexpr std::size_t page = 32 * KiB;
  const region cache = s.server.allocate_on(0, page);
  s.handlers.add("swap", [&cache](rpc::call call) -> task<> {
    for (std::size_t piece = 0; piece < call.pieces(); ++piece) {
      co_await call.async_read(piece, 0, cache);
      CHECK(is_all(cache, 9));
      put(cache, piece);
      co_await call.async_write(cache, piece, 0);
      co_await call.async_yield(piece);
    }
  });
  s.run_client([&s](rpc::client client) -> task<> {
    const stream own = make_stream();
    const region pool = s.client.allocate_on(0, 8 * page, access::remote_read_write);
    const std::array offsets{5 * page, page, 7 * page};
    rpc::loan lent;
    lent.add_pages(pool.after(own.get()), offsets, page);
    long_kernel kernel(own.get());
    fill_on(own.get(), pool, 9);
    const started_call given_up(client, "echo", "", lent);
    auto items = client.open_stream<std::size_t>("swap", std::string_view(), lent);
    co_await check_echo(client);
    CHECK(!given_up.done());
    given_up.cancel();
    CHECK(co_await given_up.result() == aborted);
    kernel.finish();
    std::size_t count = 0;
    for (; const auto piece = co_await items.async_next(); ++count)
      CHECK(holds(pool.slice(offsets.at(*piece), page), *piece));
    CHECK(count == offsets.size());
  });
}

TEST_CASE("a call that is given up has its GPU pages back, even from a handler that would go on") {
  use_gpu(0);
  for (const auto grace : {0ms, 100ms}) {
    service s({}, {.cancel_grace = grace});
    const region source = s.server.allocate_on(0, MiB);
    put(source, 1);
    s.handlers.add("flood", [&source](rpc::call call) -> task<> {
      for (;;) co_await call.async_write_batch(std::vector<rpc::transfer>(64, rpc::transfer(source, 0)));
    });
    s.run_client([&s](rpc::client client) -> task<> {
      const region page = s.client.allocate_on(0, MiB, access::remote_write);
      for (int round = 0; round < 3; ++round) {
        const started_call call(client, "flood", "", rpc::loan(page));
        co_await eventually(s.client, [&page] { return holds(page.slice(0, 64), 1); });
        call.cancel();
        CHECK(co_await call.result() == aborted);
        put(page, canary);
        co_await check_echo(client);
        CHECK(holds(page, canary));
      }
    });
  }
}

TEST_CASE("with the least pinned budget, many sessions move memory both ways and keep within it") {
  gpu_stage s(cofab::options{.max_staging_bytes = 2 * MiB, .gpu_direct = false});
  s.run([&s]() -> task<> {
    const std::size_t size = scaled(3 * MiB, MiB) + 5;
    std::vector<pending> started;
    std::vector<region> targets;
    std::vector<session_pair> sessions;
    const region ours = s.client.allocate_on(0, size, access::remote_read);
    const region theirs = s.server.allocate_on(0, size, access::remote_read);
    put(ours, 1);
    put(theirs, 1);
    while (sessions.size() < scaled(5, 2)) sessions.push_back(co_await connect(s.client, s.server));
    const auto target_in = [&](const cofab::runtime& of) {
      return targets.emplace_back(of.allocate_on(0, size, access::remote_write));
    };
    for (const auto& [a, b] : sessions) {
      a.async_write(ours, target_in(s.server).remote(), started.emplace_back().token());
      b.async_write(theirs, target_in(s.client).remote(), started.emplace_back().token());
      a.async_read(theirs.remote(), target_in(s.client), started.emplace_back().token());
      b.async_send(theirs, started.emplace_back().token());
      a.async_receive_into(target_in(s.client), started.emplace_back().token());
    }
    for (const pending& next : started) CHECK(co_await next.result() == success);
    for (const region& next : targets) CHECK(holds(next, 1));
    CHECK(s.client.stats().staging_bytes == 2 * MiB);
    CHECK(s.server.stats().staging_bytes == 2 * MiB);
  });
}

TEST_CASE("a session's long transfer keeps none of its messages from the staging memory") {
  gpu_stage s(cofab::options{.gpu_direct = false});
  s.run_connected([&s](session a, session b) -> task<> {
    const region here = s.client.allocate_on(0, MiB);
    const region there = s.server.allocate(MiB, access::remote_write);
    const region small = s.client.allocate_on(0, 64);
    const pending written;
    a.async_write_batch(repeated(here, there.remote(), scaled(20'000, 500)), written.token());
    co_await eventually(s.client, [&a] { return a.stats().gpu_bytes_staged != 0; });
    co_await a.lane(1).async_send(small);
    co_await b.lane(1).async_send("back");
    co_await a.lane(1).async_receive_into(small);
    CHECK(!written.done());
    written.cancel();
    CHECK(co_await written.result() == aborted);
  });
}

TEST_CASE("an idle session gives back the blocks that were lent to its peer") {
  gpu_stage s(cofab::options{.peer_timeout = patient(2s), .gpu_direct = false});
  s.run([&s]() -> task<> {
    const region there = s.server.allocate_on(0, MiB, access::remote_write);
    const auto [a, b] = co_await connect(s.client, s.server);
    co_await a.async_write(s.client.allocate(MiB), there.remote());
    const std::uint64_t with_a_block = s.server.stats().pinned_bytes;
    co_await eventually(s.server, [&] { return s.server.stats().pinned_bytes + MiB <= with_a_block; });
    CHECK(a.is_open());
  });
}

TEST_CASE("a call that waits for its loan's stream ends with its session") {
  use_gpu(0);
  service s;
  s.run_client([&s](rpc::client client) -> task<> {
    const rpc::loan lent(s.client.allocate_on(0, 64, access::remote_read));
    const long_kernel kernel(nullptr);
    const started_call waiting(client, "echo", "", lent);
    client.peer().abort();
    CHECK(co_await waiting.result() == errc::closed);
    const started_call late(client, "echo", "", lent);
    CHECK(co_await late.result() == errc::closed);
  });
}

TEST_CASE("a session that ends under a GPU transfer lets go of the memory") {
  for_each_placement([](gpu_stage& s, session a, session b, ends on_gpu) -> task<> {
    const region here = region_in(s.client, on_gpu.here, MiB);
    const region there = region_in(s.server, on_gpu.there, MiB, access::remote_read_write);
    put(here, 1);
    const pending written;
    a.async_write_batch(repeated(here, there.remote(), 20'000), written.token());
    co_await eventually(s.server, [&there] { return holds(there.slice(0, 64), 1); });
    b.abort();
    put(there, canary);
    CHECK(co_await written.result() == errc::peer_lost);
    CHECK(holds(there, canary));
  });
}

}  // namespace
}  // namespace test::cuda
