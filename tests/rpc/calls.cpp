// Calls, codecs, errors, cancellation, back-pressure and the end of clients and servers.
#include <map>
#include <numeric>
#include <thread>

#include "rpc/fixture.hpp"

#ifdef COFAB_TEST_PROTOBUF
#include "sample.pb.h"
#endif

namespace {
struct shout {
  std::string word;
};
}  // namespace

template <>
struct cofab::rpc::codec<shout> {
  static void encode(const shout& value, output& out) { codec<std::string>::encode(value.word + "!", out); }
  static shout decode(std::span<const std::byte> bytes) {
    const std::string text = codec<std::string>::decode(bytes);
    if (!text.ends_with('!')) throw cofab::error(errc::invalid_encoding, "too quiet");
    return {text.substr(0, text.size() - 1)};
  }
};

namespace test {
namespace {

struct point {
  std::int32_t x;
  std::int32_t y;
};

TEST_CASE("rpc: arguments and results of every size arrive whole") {
  service on;
  on.run_client([&](rpc::client client) -> task<> {
    std::vector<started_call> calls;
    const std::vector<std::size_t> sizes{0, 1, 240, 15'980, 16'001, 128 * KiB, 3 * MiB, 64, MiB};
    calls.reserve(sizes.size());
    for (const std::size_t size : sizes) calls.emplace_back(client, "echo", text_of(size, size));
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      CHECK(co_await calls[index].result() == success);
      CHECK((calls[index].text() == text_of(sizes[index], sizes[index])));
    }
  });
}

TEST_CASE("rpc: thousands of calls are in flight on one session, and answered in any order") {
  const std::size_t count = scaled(5000, 500);
  service on({.max_handlers = count});
  on.run_client([&](rpc::client client) -> task<> {
    std::deque<started_call> calls;
    while (calls.size() < count) calls.emplace_back(client, "hold", std::to_string(calls.size()));
    co_await on.until_held(count);
    on.release(count - 1);
    co_await calls.back().result();
    CHECK(!calls.front().done());
    for (std::size_t index = count - 1; index-- > 0;) on.release(index);
    for (std::size_t index = 0; index < count; ++index) {
      CHECK(co_await calls[index].result() == success);
      CHECK(calls[index].text() == std::to_string(index));
    }
  });
}

TEST_CASE("rpc: codecs") {
  service on;
  on.handlers.add("flip", [](const point& given) -> task<point> { co_return point{given.y, given.x}; });
  on.handlers.add("sum", [](std::vector<int> all) -> task<int> { co_return std::reduce(all.begin(), all.end()); });
  on.handlers.add("twice", [](shout heard) -> task<shout> { co_return shout{heard.word + heard.word}; });
  on.handlers.add("size", [](std::span<const std::byte> raw) -> task<std::size_t> { co_return raw.size(); });
  on.handlers.add("nothing", [owned = std::make_unique<int>()]() -> task<> { co_return; });
  on.run_client([&](rpc::client client) -> task<> {
    const point flipped = co_await client.async_call<point>("flip", point{1, 2});
    CHECK((flipped.x == 2 && flipped.y == 1));
    const std::vector<int> numbers{1, 2, 39};
    CHECK(co_await client.async_call<int>("sum", numbers) == 42);
    CHECK(co_await client.async_call<std::size_t>("size", std::span(numbers)) == 3 * sizeof(int));
    const shout word{"ho"};
    const shout answer = co_await client.async_call<shout>("twice", word);
    CHECK(answer.word == "hoho");
    co_await client.async_call<void>("nothing", "");

    for (const auto& [method, cause] : std::map<std::string, std::string>{
             {"flip", "there are 5 bytes"}, {"sum", "a multiple of 4"}, {"twice", "too quiet"}}) {
      const started_call wrong(client, method, "12345");
      CHECK(co_await wrong.result() == errc::invalid_encoding);
      CHECK(contains(wrong.text(), cause));
    }
    CHECK(co_await error_of(client.async_call<point>("echo", "odd")) == errc::invalid_encoding);
    co_await check_echo(client);
  });
}

TEST_CASE("rpc: protobuf messages") {
#ifdef COFAB_TEST_PROTOBUF
  service on;
  on.handlers.add("more", [](sample::Order order) -> task<sample::Order> {
    order.add_amounts(order.amounts(0) + 1);
    co_return order;
  });
  on.run_client([&](rpc::client client) -> task<> {
    sample::Order order;
    order.add_amounts(7);
    CHECK(refusal_of([&] { (void)client.async_call<sample::Order>("more", order); }).code == errc::invalid_encoding);
    order.set_item("nails");
    const sample::Order larger = co_await client.async_call<sample::Order>("more", order);
    CHECK(larger.item() == "nails");
    CHECK(std::vector(larger.amounts().begin(), larger.amounts().end()) == std::vector{7, 8});
    const started_call wrong(client, "more", "\xff\xff\xff");
    CHECK(co_await wrong.result() == errc::invalid_encoding);
  });
#else
  skip("protobuf is missing");
#endif
}

TEST_CASE("rpc: failures reach the caller with their text, which stays text") {
  service on;
  on.handlers.add("throw", [](std::string text) -> task<> { co_return throw rpc::status(errc::call_failed, text); });
  on.handlers.add("error", []() -> task<> { co_return throw cofab::error(errc::unknown_method, "further on"); });
  on.handlers.add("odd", []() -> task<> { co_return throw 7; });
  on.handlers.add("hollow", [] { return task<>(); });
  const captured_log log;
  on.run_client([&](rpc::client client) -> task<> {
    const started_call thrown(client, "throw", "disk {} full\n\x1b[2J\xff");
    CHECK(co_await thrown.result() == errc::call_failed);
    CHECK(contains(thrown.text(), R"(the handler failed: "disk {} full\n\x1b[2J\xff")"));
    const started_call wordy(client, "throw", std::string(MiB, 'x'));
    CHECK(co_await wordy.result() == errc::call_failed);
    CHECK(std::ranges::count(wordy.text(), 'x') == 4096);
    const started_call coded(client, "error", "");
    CHECK(co_await coded.result() == errc::call_failed);
    CHECK(contains(log.lines.back(), "further on"));
    const started_call odd(client, "odd", "");
    CHECK(co_await odd.result() == errc::call_failed);
    const started_call hollow(client, "hollow", "");
    CHECK(co_await hollow.result() == errc::call_failed);
    const started_call unknown(client, "absent", "");
    CHECK(co_await unknown.result() == errc::unknown_method);
    CHECK(contains(unknown.text(), "\"absent\""));
    co_await check_echo(client);
  });
}

TEST_CASE("rpc: a call or a result past max_message_size fails alone") {
  service on({}, {.max_message_size = 64 * KiB});
  on.handlers.add("large", []() -> task<std::string> { co_return std::string(64 * KiB, 'x'); });
  on.run_client([&](rpc::client client) -> task<> {
    const started_call call(client, "echo", std::string(64 * KiB, 'x'));
    CHECK(co_await call.result() == errc::message_too_large);
    const started_call result(client, "large", "");
    CHECK(co_await result.result() == errc::message_too_large);
    co_await check_echo(client);
  });
}

TEST_CASE("rpc: misuse is refused") {
  service on;
  const auto nothing = []() -> task<> { co_return; };
  CHECK(refusal_of([&] { on.handlers.add("echo", nothing); }).code == errc::invalid_argument);
  CHECK(refusal_of([&] { on.handlers.add("", nothing); }).code == errc::invalid_argument);
  CHECK(refusal_of([&] { (void)rpc::server(on.server, {.max_handlers = 0}); }).code == errc::invalid_option);
  CHECK(refusal_of([&] { on.handlers.serve(cofab::session()); }).code == errc::null_handle);
  CHECK(refusal_of([&] { on.handlers.serve(cofab::listener()); }).code == errc::null_handle);
  CHECK(refusal_of([&] { (void)started_call({}, "echo", ""); }).code == errc::null_handle);
  on.run_client([&](rpc::client client) -> task<> {
    CHECK(refusal_of([&] { (void)started_call(client, std::string(256, 'm'), ""); }).code == errc::invalid_argument);
    co_await check_echo(client);
  });
}

TEST_CASE("rpc: a deadline ends one call, and reaches its handler as cancellation") {
  service on;
  on.run_client([&](rpc::client client) -> task<> {
    const started_call bystander(client, "hold", "unharmed");
    CHECK(co_await error_of(client.async_call("hold", "", cofab::within(patient(50ms)))) == errc::timed_out);
    co_await on.until_cancelled(1);
    CHECK(!bystander.done());
    on.release(0);
    CHECK(co_await bystander.result() == success);
    CHECK(bystander.text() == "unharmed");

    // Neither worker remembers the cancellation.
    const started_call first(client, "hold", "");
    const started_call second(client, "hold", "");
    co_await on.until_held(4);
    second.cancel(asio::cancellation_type::total);
    on.release(2);
    on.release(3);
    CHECK(co_await first.result() == success);
    CHECK(co_await second.result() == success);
    CHECK(on.cancelled == 1);
  });
}

TEST_CASE("rpc: cancelling large calls at any stage leaves the session open") {
  service on({}, {.cancel_grace = 1ms});
  on.run_client([&](rpc::client client) -> task<> {
    const std::string large(scaled(32, 2) * MiB, 'x');
    for (int delay = 0; delay < 12; ++delay) {
      const started_call call(client, "hold", large);
      co_await on.client.async_sleep(delay * delay * 100us);
      call.cancel();
      CHECK(co_await call.result() == aborted);
      co_await check_echo(client);
    }
    co_await on.until_cancelled(on.held.size());
  });
}

TEST_CASE("rpc: max_handlers holds over all sessions, by back-pressure") {
  service on({.max_handlers = 3});
  on.run_client([&](rpc::client busy) -> task<> {
    const rpc::client other = co_await on.dial();
    constexpr std::size_t count = 200;
    std::deque<started_call> calls;
    while (calls.size() < count) calls.emplace_back(busy, "hold", std::string(15'000, 'x'));
    co_await on.until_held(3);
    const started_call late(other, "echo", "fair");
    const std::function<bool()> both_wait = [&] {
      return on.handlers.stats().waiting > 1 && other.peer().stats().messages_sent == 1 &&
             on.server.stats().messages_received == busy.peer().stats().messages_sent + 1;
    };
    co_await until(on.server, both_wait);
    CHECK(busy.peer().stats().messages_sent < count / 2);
    on.release(0);
    on.release(1);
    CHECK(co_await late.result() == success);
    for (std::size_t index = 2; index < count; ++index) {
      co_await on.until_held(index + 1);
      on.release(index);
    }
    for (const started_call& call : calls) CHECK(co_await call.result() == success);
    CHECK(on.most_running == 3);
  });
}

TEST_CASE("rpc: cancellation gets through back-pressure, and calls that were waiting never run") {
  service on({.max_handlers = 1});
  on.run_client([&](rpc::client client) -> task<> {
    std::deque<started_call> calls;
    for (const std::size_t size : {std::size_t{8}, MiB}) calls.emplace_back(client, "hold", std::string(size, 'x'));
    while (calls.size() < 3000) calls.emplace_back(client, "hold", std::string(300, 'x'));
    co_await on.until_held(1);
    const std::function<bool()> backed_up = [&] { return on.handlers.stats().waiting > 500; };
    co_await until(on.client, backed_up);
    for (const started_call& call : calls | std::views::drop(1)) call.cancel();
    // A call whose send was still pending is cancelled when that ends, and the running one must come after.
    co_await calls.back().result();
    calls.front().cancel();
    for (const started_call& call : calls) CHECK(co_await call.result() == aborted);
    co_await check_echo(client);
    CHECK(on.held.size() == 1);
    CHECK(on.cancelled == 1);
  });
}

TEST_CASE("rpc: the room that cancelled calls leave does not go to others cancelled with them") {
  service on({.max_handlers = 2});
  on.run_client([&](rpc::client client) -> task<> {
    std::deque<started_call> calls;
    while (calls.size() < 100) calls.emplace_back(client, "hold", "");
    co_await on.until_held(2);
    for (const started_call& call : calls) call.cancel();
    for (const started_call& call : calls) CHECK(co_await call.result() == aborted);
    co_await check_echo(client);
    CHECK(on.held.size() <= 3);  // The first cancellation travels alone.
  });
}

TEST_CASE("rpc: handlers that never suspend still let the loop's other work in") {
  for (const std::size_t max_handlers : {std::size_t{1}, std::size_t{1024}}) {
    service on({.max_handlers = max_handlers});
    std::size_t in_a_row = 0;
    std::size_t most_in_a_row = 0;
    on.handlers.add("work", [&]() -> task<> {
      std::this_thread::sleep_for(5ms);
      most_in_a_row = std::max(most_in_a_row, ++in_a_row);
      asio::post(on.io, [&] { in_a_row = 0; });
      co_return;
    });
    on.run([&]() -> task<> {
      const rpc::client one = co_await on.dial();
      const rpc::client other = co_await on.dial();
      const started_call first(one, "hold", "");
      co_await on.until_held(1);
      std::deque<started_call> calls;
      while (calls.size() < 40) calls.emplace_back(calls.size() % 2 == 0 ? one : other, "work", "");
      const std::function<bool()> both_arrived = [&] { return on.server.stats().messages_received >= 3; };
      co_await until(on.server, both_arrived);
      on.release(0);
      for (const started_call& call : calls) CHECK(co_await call.result() == success);
    });
    CHECK(most_in_a_row <= 8);
  }
}

TEST_CASE("rpc: when a server closes, only the calls that did not run end with server_draining") {
  service on({.max_handlers = 1}, {.cancel_grace = 30s});
  on.run_client([&](rpc::client client) -> task<> {
    const started_call ran(client, "hold", "");
    const started_call waiting(client, "hold", "");
    const started_call lending(client, "hold", text_of(MiB, 1), rpc::loan(on.client.allocate(8, access::remote_write)));
    co_await on.until_held(1);
    on.handlers.close();
    CHECK(co_await ran.result() == eof);
    CHECK(co_await waiting.result() == errc::server_draining);
    CHECK(co_await lending.result() == errc::server_draining);
    CHECK(on.held.size() == 1);
  });
}

TEST_CASE("rpc: draining finishes what runs, refuses the rest, and closes") {
  service on({.max_handlers = 1});
  on.run([&]() -> task<> {
    const cofab::listener door = on.server.listen(any_port());
    const std::string address = door.address();
    on.handlers.serve(door);
    const rpc::client client(on.client, co_await on.client.async_connect(address));
    const started_call running(client, "hold", text_of(MiB, 1));
    const started_call waiting(client, "echo", "");
    co_await on.until_held(1);
    CHECK(co_await error_of(on.handlers.async_drain(cofab::within(1ms))) == errc::timed_out);
    const pending drained;
    on.handlers.async_drain(drained.token());
    const started_call late(client, "echo", "");
    CHECK(co_await waiting.result() == errc::server_draining);
    CHECK(co_await late.result() == errc::server_draining);
    CHECK(co_await error_of(on.client.async_connect(address)) == errc::connection_refused);
    CHECK(!drained.done());
    on.release(0);
    CHECK(co_await drained.result() == success);
    CHECK(co_await running.result() == success);
    CHECK((running.text() == text_of(MiB, 1)));
    const started_call after(client, "echo", "");
    CHECK(co_await after.result() == errc::server_draining);
    CHECK(refusal_of([&] { on.handlers.serve(door); }).code == errc::closed);
  });
}

TEST_CASE("rpc: a handler that drains its own server waits for the others, and is answered") {
  service on;
  on.handlers.add("stop", [&]() -> task<> {
    co_await on.server.async_sleep(1ms);
    co_await on.handlers.async_drain();
    CHECK(on.running == 0);
  });
  on.run_client([&](rpc::client client) -> task<> {
    const started_call running(client, "hold", "");
    const started_call stopping(client, "stop", "");
    while (co_await error_of(client.async_call("echo", "")) != errc::server_draining) {
    }
    on.release(0);
    CHECK(co_await running.result() == success);
    CHECK(co_await stopping.result() == success);
    co_await client.peer().async_wait_closed();
  });
}

TEST_CASE("rpc: the end of either side ends calls and cancels handlers") {
  service on;
  std::function<void(const rpc::client&)> end;
  std::error_code expected = errc::closed;
  SUBCASE("the client closes") {
    end = [](const rpc::client& client) { client.async_close(asio::detached); };
  }
  SUBCASE("the session is aborted") {
    end = [](const rpc::client& client) { client.peer().abort(); };
  }
  SUBCASE("the server is dropped") {
    end = [&](const rpc::client&) { on.handlers = {}; };
    expected = eof;
  }
  on.run_client([&](rpc::client client) -> task<> {
    const started_call call(client, "hold", "");
    co_await on.until_held(1);
    end(client);
    CHECK(co_await call.result() == expected);
    co_await on.until_cancelled(1);
    const started_call later(client, "echo", "");
    CHECK(co_await later.result() == (expected == eof ? errc::server_draining : expected));
  });
}

TEST_CASE("rpc: a pending call keeps its client") {
  service on;
  on.run([&]() -> task<> {
    const started_call call(co_await on.dial(), "echo", "kept");
    CHECK(co_await call.result() == success);
  });
}

TEST_CASE("rpc: the io_context may go first or last, with everything pending") {
  for (const bool handles_first : {false, true}) {
    const auto witness = std::make_shared<int>();
    rpc::server server;
    rpc::client client;
    {
      stage on;
      bool started = false;
      server = rpc::server(on.server);
      server.add("quick", [witness]() -> task<> { co_return; });
      server.add("stuck", [&](rpc::call /*call*/) -> task<> {
        const std::shared_ptr<void> in_frame = witness;
        started = true;
        co_await asio::this_coro::reset_cancellation_state(asio::disable_cancellation());
        co_await on.server.async_sleep(1h);
      });
      const cofab::listener door = on.server.listen(any_port());
      server.serve(door);
      on.client.async_connect(door.address(),
                              [&](std::error_code, cofab::session made) { client = rpc::client(on.client, made); });
      while (!client) on.io.run_one();
      const auto ignore = [witness](const std::exception_ptr&) {};
      client.async_call<void>("stuck", "", ignore);
      client.async_call<void>("quick", "", ignore);
      while (!started) on.io.run_one();
      server.async_drain([witness](std::error_code) {});
      client.async_call<void>("quick", std::string(MiB, 'x'), ignore);
      if (handles_first) server = {};
      if (handles_first) client = {};
    }
    server = {};
    client = {};
    CHECK(witness.use_count() == 1);
  }
}

}  // namespace
}  // namespace test
