// Messages from and into GPU memory.
#include <asio/experimental/awaitable_operators.hpp>

#include "gpu/program.hpp"

namespace test::cuda {
namespace {

using cofab::region;
using cofab::session;

TEST_CASE("messages of every size pass between the two kinds of memory, in order") {
  gpu_stage s;
  s.run_connected([&s](session a, session b) -> task<> {
    co_await warm_rail(s, a);
    const std::array sizes{
        std::size_t{0}, std::size_t{1}, 16 * KiB, 100 * KiB, scaled(41 * MiB, 3 * MiB) + 1, std::size_t{300}, MiB};
    for (const bool into_gpu : {false, true}) {
      std::vector<pending> sent;
      for (std::size_t index = 0; index < 2 * sizes.size(); ++index) {
        const region from = region_in(s.client, index % 2 == 0, sizes.at(index / 2));
        put(from, index);
        a.async_send(from, sent.emplace_back().token());
      }
      for (std::size_t index = 0; index < sent.size(); ++index) {
        const region into = region_in(s.server, into_gpu, sizes.at(index / 2) + 10);
        const std::size_t size = co_await b.async_receive_into(into);
        CHECK(size == sizes.at(index / 2));
        CHECK((holds(into.slice(0, size), index) && is_all(into.slice(size, 10), 0)));
      }
      for (const pending& next : sent) CHECK(co_await next.result() == success);
    }
  });
}

TEST_CASE(
    "a send waits for the stream that still fills its source, and a receive for the one that still uses its target") {
  gpu_stage s;
  s.run_connected([&s](session a, session b) -> task<> {
    for (const std::size_t size : {std::size_t{100}, 2 * MiB}) {
      const stream filling = make_stream();
      const stream using_it = make_stream();
      const region from = s.client.allocate_on(0, size);
      const region into = s.server.allocate_on(0, size);
      long_kernel first(filling.get());
      fill_on(filling.get(), from, 7);
      long_kernel second(using_it.get());
      fill_on(using_it.get(), into, 1);
      const pending sent;
      const pending behind;
      const pending received;
      a.async_send(from.after(filling.get()), sent.token());
      a.async_send("behind", behind.token());
      b.async_receive_into(into.after(using_it.get()), received.token());
      co_await round_trip(a, b);
      CHECK((!sent.done() && !behind.done()));
      first.finish();
      CHECK(co_await sent.result() == success);
      co_await round_trip(a, b);
      CHECK(!received.done());
      second.finish();
      CHECK(co_await received.result() == success);
      CHECK(is_all(into, 7));
      CHECK((co_await b.async_receive()).text() == "behind");
    }
  });
}

TEST_CASE("a receive into GPU memory that is cancelled, loses a race or is too small loses no message") {
  using namespace asio::experimental::awaitable_operators;
  gpu_stage s;
  s.run_connected([&s](session a, session b) -> task<> {
    const std::size_t size = scaled(24 * MiB, 2 * MiB);
    const region from = s.client.allocate_on(0, size);
    const region into = s.server.allocate_on(0, size);
    for (auto limit = 50us; limit < 30ms; limit *= 4) {
      const auto seed = static_cast<std::uint64_t>(limit.count());
      put(from, seed);
      const pending sent;
      a.async_send(from, sent.token());
      CHECK(co_await error_of(b.async_receive_into(into.slice(0, 1))) == errc::message_too_large);
      const auto first = co_await (b.async_receive_into(into) || s.server.async_sleep(limit));
      if (first.index() != 0) {
        put(into, canary);
        const cofab::message kept = co_await b.async_receive();
        CHECK(test::holds(kept.bytes(), seed));
      }
      CHECK(holds(into, first.index() != 0 ? canary : seed));
      CHECK(co_await sent.result() == success);
    }
  });
}

TEST_CASE("a message that is withdrawn half way leaves its receive for the next") {
  gpu_stage s;
  s.run_connected([&s](session a, session b) -> task<> {
    const std::size_t size = scaled(256 * MiB, 24 * MiB);
    const region from = s.client.allocate_on(0, size);
    const region into = s.server.allocate_on(0, size);
    put(from.slice(0, 64), 1);
    const pending sent;
    const pending received;
    b.async_receive_into(into, received.token());
    a.async_send(from, sent.token());
    // The copies overlap the network, or this would not be seen before the end.
    co_await eventually(s.server, [&into] { return holds(into.slice(0, 64), 1); });
    sent.cancel();
    CHECK(co_await sent.result() == aborted);
    const std::vector<std::byte> next = pattern(100, 2);
    co_await a.async_send(next);
    CHECK(co_await received.result() == success);
    CHECK((received.number() == next.size() && holds(into.slice(0, next.size()), 2)));
  });
}

TEST_CASE("cancelling a send that is on a rail does not block the loop on its loads") {
  SKIP_UNLESS(stand_in(), "only the stand-in can hold a copy up");
  gpu_stage s(cofab::options{.cancel_grace = patient(10s), .gpu_direct = false});
  s.run_connected([&s](session a, session b) -> task<> {
    const region from = s.client.allocate_on(0, scaled(256 * MiB, 64 * MiB));
    const pending sent;
    const pending received;
    b.async_receive(received.token());
    a.async_send(from, sent.token());
    co_await eventually(s.client, [&a] { return a.stats().gpu_bytes_staged > 17 * MiB; });
    std::optional<held_copies> held(std::in_place);
    co_await eventually(s.client, [] { return stand_in()->held_copies != 0; });
    sent.cancel();
    for (int round = 0; round < 20; ++round) co_await round_trip(a, b);
    CHECK(!sent.done());
    held.reset();
    CHECK(co_await sent.result() == aborted);
    received.cancel();
    CHECK(co_await received.result() == aborted);
  });
}

TEST_CASE("a closing session delivers its GPU messages, and they can be received after its end") {
  gpu_stage s;
  s.run_connected([&s](session a, session b) -> task<> {
    const region from = s.client.allocate_on(0, 50 * KiB);
    const region into = s.server.allocate_on(0, 50 * KiB);
    put(from, 1);
    const pending sent;
    a.async_send(from, sent.token());
    co_await a.async_close();
    co_await b.async_wait_closed();
    CHECK(co_await sent.result() == success);
    CHECK(co_await b.async_receive_into(into) == into.size());
    CHECK(holds(into, 1));
    CHECK(co_await error_of(b.async_receive_into(into)) == eof);
  });
}

}  // namespace
}  // namespace test::cuda
