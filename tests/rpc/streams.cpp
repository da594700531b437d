// Streams of items, and sessions that carry calls both ways.
#include "rpc/fixture.hpp"

#include <asio/experimental/awaitable_operators.hpp>

namespace test {
namespace {

struct streaming : service {
  explicit streaming(const cofab::options& both = {}) : service({}, both) {
    handlers.add("sizes", [this](rpc::call call, std::vector<std::size_t> sizes) -> task<std::size_t> {
      for (std::size_t index = 0; index < sizes.size(); ++index) {
        const std::string item = text_of(sizes[index], index);
        if (index % 2 == 0) co_await call.async_yield(item);
        if (index % 2 != 0) co_await call.async_yield(std::string_view(item));
        ++yielded;
      }
      co_return sizes.size();
    });
    handlers.add("endless", [this](rpc::call call) -> task<> {
      co_await asio::this_coro::throw_if_cancelled(false);
      const std::string item(1000, 'x');
      while (!(ended = co_await error_of(call.async_yield(item)))) ++yielded;
    });
  }

  std::size_t yielded = 0;
  std::error_code ended;
};

task<> check_sizes(rpc::caller client, std::vector<std::size_t> sizes) {
  const auto items = client.open_stream<std::string, std::size_t>("sizes", sizes);
  CHECK(refusal_of([&] { (void)items.result(); }).code == errc::invalid_argument);
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const std::optional<std::string> item = co_await items.async_next();
    REQUIRE(item);
    REQUIRE((*item == text_of(sizes[index], index)));
  }
  CHECK(!co_await items.async_next());
  CHECK(!co_await items.async_next());
  CHECK(items.result() == sizes.size());
}

TEST_CASE("rpc: items of every size come in order, and before the result, on several streams at once") {
  streaming on;
  on.run_client([&](rpc::client client) -> task<> {
    const std::array choices{std::size_t{0},   std::size_t{64}, 20 * KiB,         (128 * KiB) - 16,
                             (128 * KiB) - 15, 2 * MiB,         std::size_t{3000}};
    std::vector<pending> readers;
    for (std::size_t stream = 1; stream <= 4; ++stream) {
      std::vector<std::size_t> sizes;
      while (sizes.size() < scaled(60, 15)) sizes.push_back(choices[sizes.size() * stream % choices.size()]);
      sizes.push_back(200 * KiB);
      readers.push_back(spawn(on.client, check_sizes(client, sizes)));
    }
    for (const pending& next : readers) CHECK(co_await next.result() == success);
  });
}

TEST_CASE("rpc: the caller is told the one limit that a result or an item is over") {
  const auto check_refusals = [](service& on, const std::string& limit) {
    on.handlers.add("result", []() -> task<std::string> { co_return std::string(2 * MiB, 'x'); });
    on.handlers.add("item", [](rpc::call call) -> task<> {
      const std::string item(2 * MiB, 'x');
      co_await call.async_yield(item);
    });
    on.run_client([&](rpc::client client) -> task<> {
      const started_call call(client, "result", "");
      CHECK(co_await call.result() == errc::message_too_large);
      CHECK_MESSAGE(contains(call.text(), "the result takes 2097168 bytes, and " + limit), call.text());
      const auto items = client.open_stream<std::string>("item", "");
      refusal refused;
      try {
        co_await items.async_next();
      } catch (const cofab::error& failure) {
        refused = {failure.code(), failure.what()};
      }
      CHECK(refused.code == errc::message_too_large);
      CHECK_MESSAGE(contains(refused.text, "an item takes 2097168 bytes, and " + limit), refused.text);
      co_await check_echo(client);
    });
  };
  service little_memory({.max_memory = MiB});
  check_refusals(little_memory, "the server's max_memory is 1048576");
  service small_messages({}, {.max_message_size = MiB});
  check_refusals(small_messages, "the session's max_message_size is 1048576");
}

TEST_CASE("rpc: a slow reader holds up its own handler only, and may stop in any way") {
  streaming on;
  on.run_client([&](rpc::client client) -> task<> {
    auto items = client.open_stream<rpc::payload>("endless", "");
    co_await eventually(on.client, [&] { return on.yielded > 800; });
    for (int count = 0; count < 10; ++count) co_await check_echo(client);
    CHECK(on.yielded < 1000);
    for (int count = 0; count < 3000; ++count) REQUIRE(co_await items.async_next());
    SUBCASE("closing") {
      co_await items.async_close();
      CHECK(co_await error_of(items.async_next()) == aborted);
    }
    SUBCASE("dropping") { items = {}; }
    co_await eventually(on.client, [&] { return static_cast<bool>(on.ended); });
    CHECK(on.ended == aborted);
    co_await check_echo(client);
    co_await eventually(on.client, [&] { return on.handlers.stats().memory == 0; });
  });
}

TEST_CASE("rpc: a stream's failure follows its items, and a wait that times out loses none") {
  service on;
  on.handlers.add("two", [&](rpc::call call) -> task<> {
    co_await call.async_yield(1);
    co_await on.hold("");
    co_await call.async_yield(2);
    throw rpc::status(7, "no third");
  });
  on.run_client([&](rpc::client client) -> task<> {
    const auto items = client.open_stream<int>("two", "");
    CHECK(co_await items.async_next() == 1);
    CHECK(co_await error_of(items.async_next(cofab::within(5ms))) == errc::timed_out);
    co_await on.until_held(1);
    on.release(0);
    co_await eventually(on.client, [&] { return items.outcome().code().value() == 7; });
    CHECK(co_await items.async_next() == 2);
    CHECK((co_await error_of(items.async_next())).value() == 7);

    const auto wrong = client.open_stream<double>("two", "");
    CHECK(co_await error_of(wrong.async_next()) == errc::invalid_encoding);
    const started_call not_a_stream(client, "two", "");
    CHECK(co_await not_a_stream.result() == errc::invalid_argument);
    CHECK(contains(not_a_stream.text(), "open it as a stream"));
    CHECK(co_await error_of(client.open_stream<int>("absent", "").async_next()) == errc::unknown_method);

    rpc::call_options soon;
    soon.deadline = on.client.now() + patient(20ms);
    const auto late = client.open_stream<int>("hold", "", soon);
    CHECK(co_await error_of(late.async_next()) == errc::timed_out);
  });
}

TEST_CASE("rpc: a read that loses a race against a timer takes no item") {
  using namespace asio::experimental::awaitable_operators;
  const int count = static_cast<int>(scaled(3000, 300));
  service on;
  on.handlers.add("count", [&](rpc::call call) -> task<> {
    for (int next = 0; next < count; ++next) {
      co_await call.async_yield(next);
      if (next % 3 == 0) co_await on.server.async_sleep(20us);
    }
  });
  on.run_client([&](rpc::client client) -> task<> {
    const auto items = client.open_stream<int>("count", "");
    asio::steady_timer tick(on.io);
    for (int expected = 0, round = 0; expected < count; ++round) {
      tick.expires_after(round % 40 * 1us);
      task<> first = round % 2 == 0 ? tick.async_wait(asio::use_awaitable) : on.client.async_sleep(round % 40 * 1us);
      const auto won = co_await (items.async_next() || std::move(first));
      if (won.index() == 0) REQUIRE(std::get<0>(won) == expected++);
    }
    CHECK(!co_await items.async_next());
  });
}

TEST_CASE("rpc: an item follows the writes before it, and a stream that is given up returns its loan") {
  service on;
  constexpr std::size_t layer = 256 * KiB;
  const cofab::region source = on.server.allocate(layer);
  on.handlers.add("layers", [&](rpc::call call, std::size_t count) -> task<> {
    for (std::size_t index = 0; index < count; ++index) {
      fill(source.bytes(), index % 8);
      co_await call.async_write(source, 0, index % 8 * layer);
      co_await call.async_yield(index);
    }
  });
  on.run_client([&](rpc::client client) -> task<> {
    const cofab::region pages = on.client.allocate(8 * layer, access::remote_write);
    auto layers = client.open_stream<std::size_t>("layers", std::size_t{8}, rpc::loan(pages));
    while (const auto landed = co_await layers.async_next())
      CHECK(holds(pages.bytes().subspan(*landed * layer, layer), *landed));

    for (const int way : {0, 1, 2}) {
      layers = client.open_stream<std::size_t>("layers", SIZE_MAX, rpc::loan(pages));
      CHECK(co_await layers.async_next() == 0);
      if (way == 0) co_await layers.async_close();
      if (way == 1) layers = {};
      for (bool reading = way == 2; reading;)
        reading = co_await error_of(layers.async_next(cofab::within(0ms))) != errc::timed_out;
      fill(pages.bytes(), canary);
      co_await eventually(on.client, [&] { return on.handlers.stats().handlers == 0; });
      co_await check_echo(client);
      CHECK(holds(pages.bytes(), canary));
    }
  });
}

TEST_CASE("rpc: both ends of a session call each other, from inside handlers and past every window") {
  stage on;
  on.run_connected([&](cofab::session a, cofab::session b) -> task<> {
    const std::array clients{rpc::client(on.client, a), rpc::client(on.server, b)};
    const std::array servers{rpc::server(on.client), rpc::server(on.server)};
    std::deque<started_call> calls;
    for (std::size_t side = 0; side < 2; ++side) {
      servers[side].add("echo", [](std::string_view text) -> task<std::string_view> { co_return text; });
      servers[side].add("back",
                        [&back = clients[side]](std::string_view text) { return back.async_call("echo", text); });
      for (std::size_t index = 0; index < 200; ++index)
        calls.emplace_back(clients[side], "back", text_of(index % 50 == 0 ? 300 * KiB : 10'000, 1));
    }
    servers[0].serve(a);
    co_await round_trip(a, b);
    servers[1].serve(b);  // Calls have been waiting for it.
    for (const started_call& call : calls) CHECK(co_await call.result() == success);

    CHECK(refusal_of([&] { (void)rpc::client(on.client, a); }).code == errc::invalid_argument);
    CHECK(refusal_of([&] { servers[1].serve(b); }).code == errc::invalid_argument);
    co_await servers[0].async_drain();
    CHECK(co_await error_of(clients[1].async_call("echo", "")) == errc::server_draining);
    co_await check_echo(clients[0]);
  });
}

TEST_CASE("rpc: a server that closes beside a client answers its running calls, and keeps the session") {
  service on;
  on.run_connected([&](cofab::session a, cofab::session b) -> task<> {
    const rpc::client client(on.client, a);
    rpc::client backwards(on.server, b);
    on.handlers.serve(b);
    const started_call running(client, "hold", "");
    co_await on.until_held(1);
    on.handlers.close();
    CHECK(co_await running.result() == eof);
    CHECK(a.is_open());
    backwards = {};
    co_await a.async_wait_closed();
  });
}

TEST_CASE("rpc: a server that drains leaves its own side's client alone, though the peer has made none") {
  service on;
  on.run_connected([&](cofab::session a, cofab::session b) -> task<> {
    const rpc::client client(on.client, a);
    const rpc::server unused(on.client);
    unused.serve(a);
    on.handlers.serve(b);
    co_await unused.async_drain();
    co_await check_echo(client);
    CHECK(co_await error_of(rpc::client(on.server, b).async_call("echo", "")) == errc::server_draining);
  });
}

TEST_CASE("rpc: streams that wait for their share do not hold up their session's calls") {
  service on;
  on.run_client([&](rpc::client client) -> task<> {
    on.handlers.add("idle", [&]() -> task<> { co_await on.hold(""); });
    std::vector<rpc::reader<int>> streams;
    while (streams.size() < 1500) streams.push_back(client.open_stream<int>("idle", ""));
    co_await on.until_held(1);
    co_await check_echo(client);
  });
}

TEST_CASE("rpc: the io_context may go first, with streams and a channel's calls pending") {
  const auto witness = std::make_shared<int>();
  rpc::reader<std::string> unread;
  rpc::channel channel;
  {
    streaming on;
    const cofab::listener door = on.server.listen(any_port());
    on.handlers.serve(door);
    channel = rpc::channel(on.client, door.address());
    const auto ignore = [witness](const std::exception_ptr&, auto&&...) {};
    unread = channel.open_stream<std::string>("endless", "");
    channel.open_stream<int>("hold", "").async_next(ignore);
    channel.open_stream<int>("sizes", std::vector{4 * MiB}).async_next(ignore);
    while (on.yielded < 800) on.io.run_one();
    const cofab::listener unserved = on.server.listen(any_port());
    rpc::channel(on.client, unserved.address()).async_call<void>("any", "", ignore);
  }
  CHECK(witness.use_count() == 1);
}

}  // namespace
}  // namespace test
