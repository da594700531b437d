// Channels: connecting, spreading, and what is sent again.
#include "rpc/fixture.hpp"

namespace test {
namespace {

constexpr rpc::method<std::string, std::string> repeatable("hold", rpc::repeat::safe);

/// A server of its own on the stage's runtime, which can be killed and come back.
struct replica {
  explicit replica(service& beside) : on(beside) { start(); }

  void start() {
    handlers = rpc::server(on.server, {.max_handlers = 64});
    handlers.add("echo", [this](std::string_view text) -> task<std::string_view> {
      ++served;
      co_return text;
    });
    handlers.add("hold", [this](rpc::call call, std::string_view text) {
      ++served;
      latest = call.peer();
      return on.hold(text);
    });
    const cofab::listener door = on.server.listen(address);
    address = door.address();
    handlers.serve(door);
  }

  service& on;
  std::string address = any_port();
  rpc::server handlers;
  cofab::session latest;
  std::size_t served = 0;
};

TEST_CASE("rpc: a channel connects when it is first used, and calls wait for their server") {
  service on;
  on.run([&]() -> task<> {
    replica only(on);
    const rpc::channel channel(on.client, only.address);
    co_await on.client.async_sleep(5ms);
    CHECK(on.client.stats().sessions_opened == 0);
    co_await check_echo(channel);

    co_await only.handlers.async_drain();
    const auto late = co_await channel.async_try_call("echo", "", cofab::within(patient(100ms)));
    CHECK(late.code() == errc::timed_out);
    CHECK(contains(late.message(), only.address));
    const started_call waiting(channel, "echo", text_of(MiB, 1));
    only.start();
    CHECK(co_await waiting.result() == success);
    CHECK(channel.peers().size() == 1);

    const started_call running(channel, "hold", "");
    co_await on.until_held(1);
    channel.close();
    CHECK(co_await running.result() == errc::closed);
    CHECK(co_await error_of(channel.async_call("echo", "")) == errc::closed);
    co_await on.until_cancelled(1);
  });
}

TEST_CASE("rpc: a channel says why it has no server") {
  stage on({.secret = "the first secret"}, {.secret = "the other secret"});
  CHECK(refusal_of([&] { (void)rpc::channel(on.client, "no port"); }).code == errc::invalid_address);
  CHECK(refusal_of([&] { (void)rpc::channel(on.client, std::vector<std::string>()); }).code == errc::invalid_address);
  on.run([&]() -> task<> {
    const cofab::listener door = on.server.listen(any_port());
    const std::string address = door.address();
    const rpc::channel stranger(on.client, address);
    CHECK(co_await error_of(stranger.async_call("echo", "", cofab::within(1h))) == errc::not_admitted);
    for (int count = 0; count < 100; ++count)  // These would take minutes if each waited for a dial.
      CHECK(co_await error_of(stranger.async_call("echo", "")) == errc::not_admitted);
    door.close();
    const rpc::channel brief(on.client, address, {.max_wait = patient(200ms)});
    CHECK(co_await error_of(brief.async_call("echo", "")) == errc::connection_refused);
  });
}

TEST_CASE("rpc: a channel spreads calls, and steers round servers that are down, draining or busy") {
  service on;
  on.run([&]() -> task<> {
    std::array servers{replica(on), replica(on), replica(on)};
    servers[2].handlers.close();
    const rpc::channel channel(on.client, {servers[0].address, servers[1].address, servers[2].address});
    while (channel.peers().size() < 2) co_await check_echo(channel);
    servers[0].served = servers[1].served = 0;
    for (int count = 0; count < 30; ++count) co_await check_echo(channel);
    CHECK((servers[0].served >= 10 && servers[1].served >= 10));

    // Calls that were waiting at the draining server go to the other.
    std::deque<started_call> calls;
    while (calls.size() < 200) calls.emplace_back(channel, "hold", "");
    co_await on.until_held(126);
    const pending drained;
    servers[0].handlers.async_drain(drained.token());
    for (std::size_t index = 0; index < calls.size(); ++index) {
      co_await on.until_held(index + 1);
      on.release(index);
    }
    for (const started_call& call : calls) CHECK(co_await call.result() == success);
    CHECK(on.held.size() == calls.size());
    CHECK(co_await drained.result() == success);

    servers[2].start();
    while (servers[2].served == 0) co_await check_echo(channel);
  });
}

TEST_CASE("rpc: a call that may have run is sent again only if that is safe, and not for ever") {
  service on;
  on.run([&]() -> task<> {
    replica only(on);
    const rpc::channel channel(on.client, only.address);
    const started_call once(channel, "hold", "");
    co_await on.until_held(1);
    only.latest.abort();
    CHECK(co_await once.result() == errc::peer_lost);

    const std::string argument = text_of(300 * KiB, 2);
    const pending repeated = spawn(on.client, [](rpc::channel over, std::string text) -> task<> {
      CHECK((co_await over.async_call(repeatable, text) == text));
    }(channel, argument));
    co_await on.until_held(2);
    only.latest.abort();
    co_await on.until_held(3);
    on.release(2);
    CHECK(co_await repeated.result() == success);

    const rpc::channel by_name(on.client, only.address, {.safe_to_repeat = {"hold"}, .max_attempts = 2});
    const started_call poison(by_name, "hold", "");
    for (const std::size_t count : {4U, 5U}) {
      co_await on.until_held(count);
      only.latest.abort();
    }
    CHECK(co_await poison.result() == errc::peer_lost);
    CHECK(on.held.size() == 5);
  });
}

}  // namespace
}  // namespace test
