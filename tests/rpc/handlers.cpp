// Handlers that are plain functions or tasks, and calls that live in a task's frame.
#include <asio/bind_cancellation_slot.hpp>
#include <asio/detached.hpp>
#include <thread>

#include <cofab/task.hpp>

#include "rpc/fixture.hpp"
#include "rpc/wire.hpp"

namespace test {
namespace {

using cofab::use_awaiter;

rpc::method_stats stats_of(const std::vector<rpc::method_stats>& all, std::string_view name) {
  const auto found = std::ranges::find(all, name, &rpc::method_stats::name);
  return found == all.end() ? rpc::method_stats() : *found;
}

TEST_CASE("function handlers: results of every size arrive, in any number, and are counted") {
  service on;
  const std::string kept = "kept";
  on.handlers.add("same", [](std::string_view text) { return text; });
  on.handlers.add("long", [](std::size_t size) { return text_of(size, 2); });
  on.handlers.add("kept", [&kept]() -> const std::string& { return kept; });
  on.handlers.add("who", [](const rpc::call& call) { return call.peer().peer_address(); });
  on.run_client([&](rpc::client client) -> task<> {
    for (const std::size_t size : {std::size_t{0}, std::size_t{64}, 20 * KiB, 300 * KiB, std::size_t{1}}) {
      const std::string argument = text_of(size, 1);
      CHECK((co_await client.async_call("same", argument)).text() == argument);
      CHECK((co_await client.async_call("long", size)).text() == text_of(size, 2));
    }
    CHECK((co_await client.async_call("kept", "")).text() == "kept");
    CHECK(!(co_await client.async_call("who", "")).text().empty());
    // More than the calls' window holds, so it must come back.
    constexpr std::size_t count = 1500;
    std::deque<started_call> calls;
    while (calls.size() < count) calls.emplace_back(client, "same", std::to_string(calls.size()));
    for (std::size_t index = 0; index < count; ++index) {
      co_await calls[index].result();
      REQUIRE(calls[index].text() == std::to_string(index));
    }
    CHECK(stats_of(on.handlers.stats().methods, "same").calls == count + 5);
    co_await eventually(on.server, [&] { return on.handlers.stats().memory == 0; });
    CHECK(on.handlers.stats().handlers + on.handlers.stats().waiting == 0);
  });
}

TEST_CASE("function handlers: one that fails runs once, and its caller hears why") {
  service on({.max_handlers = 1});
  const captured_log log;
  std::size_t runs = 0;
  on.handlers.add("check", [&](std::uint64_t number) {
    ++runs;
    if (number == 1) throw rpc::status(7, "seven");
    if (number == 2) throw std::runtime_error("a secret");
  });
  on.run_client([&](rpc::client client) -> task<> {
    CHECK((co_await client.async_try_call<void>("check", std::uint64_t{1})).is(7));
    const rpc::outcome hidden = co_await client.async_try_call<void>("check", std::uint64_t{2});
    CHECK((!hidden && !contains(hidden.message(), "a secret")));
    CHECK((co_await client.async_try_call<void>("check", 1.5)).code() == errc::invalid_encoding);
    CHECK((co_await client.async_try_call<void>("check", "abc")).code() == errc::invalid_encoding);
    CHECK(co_await client.async_try_call<void>("check", std::uint64_t{0}));
    CHECK(runs == 3);
    CHECK(stats_of(on.handlers.stats().methods, "check").errors == 4);
    CHECK(on.handlers.stats().handlers == 0);
  });
}

TEST_CASE("function handlers: they wait for a place and for their turn, and hooks see them") {
  std::size_t hooked = 0;
  rpc::server_options limits{.max_handlers = 1};
  SUBCASE("without a hook") {}
  SUBCASE("with one") {
    limits.hook = [&](const rpc::call_info&) {
      ++hooked;
      return nullptr;
    };
  }
  service on(limits);
  std::string order;
  on.handlers.add("note", [&](std::string_view text) { order += text; });
  on.handlers.add("await", [&](std::string_view text) -> task<> {
    order += text;
    co_return;
  });
  on.run_client([&](rpc::client client) -> task<> {
    const started_call first(client, "await", "a");
    co_await client.async_call("note", "b");
    co_await client.async_call("note", "c");
    const started_call holding(client, "hold", "");
    co_await on.until_held(1);
    const started_call last(client, "note", "d");
    co_await eventually(on.server, [&] { return on.handlers.stats().waiting == 1 || last.done(); });
    CHECK(order == "abc");
    on.release(0);
    CHECK(co_await last.result() == success);
    CHECK(order == "abcd");
    CHECK(hooked == (limits.hook ? 5 : 0));
  });
}

TEST_CASE("function handlers: slow ones let the loop's other work in, and a call that has expired does not run") {
  service on;
  std::size_t in_a_row = 0;
  std::size_t most_in_a_row = 0;
  bool ran_late = false;
  on.handlers.add("work", [&] {
    std::this_thread::sleep_for(2ms);
    most_in_a_row = std::max(most_in_a_row, ++in_a_row);
    asio::post(on.io, [&] { in_a_row = 0; });
  });
  on.handlers.add("late", [&](bool is_late) { ran_late = is_late; });
  on.run_client([&](rpc::client client) -> task<> {
    std::deque<started_call> calls;
    while (calls.size() < 40) calls.emplace_back(client, "work", "");
    for (const started_call& call : calls) CHECK(co_await call.result() == success);
    CHECK(most_in_a_row <= 8);

    rpc::output expired = rpc::detail::wire::begin_call("late", 0, {});
    rpc::codec<bool>::encode(true, expired);
    rpc::detail::wire::address(expired, 1, rpc::detail::wire::append_terms(expired, nullptr, {}, true));
    const session_pair ends = co_await connect(on.client, on.server);
    on.handlers.serve(ends.accepted);
    co_await ends.dialled.async_send(rpc::detail::bytes_of(expired));
    co_await ends.dialled.async_receive();
    CHECK(!ran_late);
    CHECK(on.handlers.stats().expired == 1);
  });
}

TEST_CASE("function handlers: one may drain, close or drop its own server") {
  service on;
  on.handlers.add("drain", [&] { on.handlers.async_drain(asio::detached); });
  on.handlers.add("close", [&] { on.handlers.close(); });
  on.handlers.add("drop", [&] { on.handlers = {}; });
  std::string how;
  SUBCASE("drain") { how = "drain"; }
  SUBCASE("close") { how = "close"; }
  SUBCASE("drop") { how = "drop"; }
  on.run_client([&](rpc::client client) -> task<> {
    const started_call call(client, how, "");
    const std::error_code result = co_await call.result();
    CHECK(result != errc::server_draining);  // That would say that it did not run.
    if (how == "drain") CHECK(result == success);
    co_await error_of(client.peer().async_wait_closed());
    CHECK(!client.peer().is_open());
  });
}

/// Resumes its coroutine on another thread.
struct leave_for {
  std::jthread* thread;
  static bool await_ready() noexcept { return false; }
  void await_suspend(std::coroutine_handle<> waiting) const {
    std::jthread& kept = *thread;  // This may be gone once that runs.
    kept = std::jthread(waiting);
  }
  static void await_resume() noexcept {}
};

TEST_CASE("task handlers: they wait, fail, use loans, end on any thread, and are cancelled with their calls") {
  service on;
  std::jthread other;
  std::size_t sleeping = 0;
  std::size_t cancelled = 0;
  const cofab::region page = on.server.allocate(KiB);
  fill(page.bytes(), 3);
  on.handlers.add("sleep", [&](int milliseconds) -> cofab::task<int> {
    if (milliseconds < 0) throw rpc::status(7, "seven");
    try {
      ++sleeping;
      if (milliseconds != 0) co_await on.server.async_sleep(1ms * milliseconds, use_awaiter);
    } catch (const std::exception&) {
      ++cancelled;
      throw;
    }
    co_return milliseconds;
  });
  on.handlers.add("fill", [&](rpc::call call) -> cofab::task<> { co_await call.async_write(page, 0, 0, use_awaiter); });
  on.handlers.add("away", [&](std::string_view text) -> cofab::task<std::string_view> {
    co_await leave_for{&other};
    co_return text;
  });
  on.handlers.add("null", [] { return cofab::task<>(); });
  on.run_client([&](rpc::client client) -> task<> {
    for (const int milliseconds : {0, 1}) CHECK(co_await client.async_call<int>("sleep", milliseconds) == milliseconds);
    CHECK((co_await client.async_try_call<int>("sleep", -1)).is(7));
    asio::cancellation_signal give_up;
    client.async_try_call<int>("sleep", 3'600'000, asio::bind_cancellation_slot(give_up.slot(), asio::detached));
    co_await eventually(on.server, [&] { return sleeping == 3; });
    give_up.emit(asio::cancellation_type::terminal);
    co_await eventually(on.server, [&] { return cancelled == 1; });
    CHECK(co_await client.async_call<int>("sleep", 1) == 1);

    const cofab::region mine = on.client.allocate(KiB, access::remote_write);
    co_await client.async_call<void>("fill", "", rpc::loan(mine));
    CHECK(holds(mine.bytes(), 3));
    CHECK((co_await client.async_call("away", "and back")).text() == "and back");
    const captured_log log;
    CHECK(!co_await client.async_try_call<void>("null", ""));
    CHECK(on.handlers.stats().handlers == 0);
  });
}

TEST_CASE("task handlers: one that drains its own server is answered") {
  service on;
  on.handlers.add("stop", [&]() -> cofab::task<> { co_await on.handlers.async_drain(use_awaiter); });
  std::string method = "stop";
  SUBCASE("with the bare token") {}
#if COFAB_ASIO_VERSION >= 102800  // An older one's adapters do not compile around it.
  on.handlers.add("adapted", [&]() -> cofab::task<> {
    std::error_code ignored;
    co_await on.handlers.async_drain(asio::redirect_error(use_awaiter, ignored));
  });
  SUBCASE("with an adapted one") { method = "adapted"; }
#endif
  on.run_client([&](rpc::client client) -> task<> {
    co_await client.async_call<void>(method, "");
    co_await client.peer().async_wait_closed();
    CHECK(on.handlers.stats().handlers == 0);
  });
}

TEST_CASE("task handlers: large replies are made only when there is room, and the io_context may go meanwhile") {
  const std::size_t size = scaled(MiB, 256 * KiB);
  constexpr std::size_t count = 40;
  std::size_t awaited = count;
  SUBCASE("all arrive") {}
  SUBCASE("the io_context goes") { awaited = 1; }
  const auto witness = std::make_shared<int>();
  std::size_t started = 0;
  std::size_t ended = 0;
  std::size_t most = 0;
  {
    service on({.max_memory = 4 * size});
    session_pair trigger;
    on.handlers.add("get", [&](std::size_t wanted) -> cofab::task<std::string> {
      const std::shared_ptr<void> in_frame = witness;
      started += wanted == size ? 1 : 0;
      if (wanted == size) co_await trigger.accepted.async_wait_readable(use_awaiter);
      most = std::max<std::size_t>(most, on.handlers.stats().memory + wanted);
      co_return std::string(wanted, 'x');
    });
    rpc::client kept;
    on.run_client([&](rpc::client client) -> task<> {
      kept = client;
      trigger = co_await connect(on.client, on.server);
      for (int small = 0; small < 100; ++small) co_await client.async_call("get", std::size_t{8});
      for (std::size_t index = 0; index < count; ++index)
        client.async_try_call("get", size, [&](const rpc::result<rpc::payload>& reply) { ended += reply ? 1 : 0; });
      co_await eventually(on.server, [&] { return started == count; });
      co_await trigger.dialled.async_send("go");
      co_await eventually(on.client, [&] { return ended >= awaited; });
      on.io.stop();
    });
  }
  CHECK(most <= 5 * size);  // One that has its memory already is counted twice.
  CHECK(witness.use_count() == 1);
}

void serve_one_client(stage& on, const rpc::server& server, rpc::client& client) {
  const cofab::listener door = on.server.listen(any_port());
  server.serve(door);
  on.client.async_connect(door.address(),
                          [&](std::error_code, const cofab::session& made) { client = rpc::client(on.client, made); });
  while (!client) on.io.run_one();
}

TEST_CASE("task handlers: one that the io_context's end destroys goes before its captures") {
  std::weak_ptr<int> capture;
  std::optional<bool> had_capture;
  {
    stage on;
    const rpc::server server(on.server);
    rpc::client client;
    bool started = false;
    auto made = std::make_shared<int>();
    capture = made;
    server.add("stuck", [&, kept = std::move(made)]() -> cofab::task<> {
      const std::shared_ptr<void> guard(nullptr, [&](void*) { had_capture = !capture.expired(); });
      started = true;
      asio::steady_timer never(on.io, asio::steady_timer::time_point::max());
      co_await never.async_wait(use_awaiter);
    });
    serve_one_client(on, server, client);
    client.async_call<void>("stuck", "", asio::detached);
    while (!started) on.io.run_one();
  }
  CHECK(had_capture == true);
}

TEST_CASE("task handlers: one ends at once after its io_context has moved to another thread") {
  stage on({.spin = 0us});
  const rpc::server server(on.server);
  rpc::client client;
  asio::steady_timer wake(on.io, asio::steady_timer::time_point::max());
  bool started = false;
  bool resumed = false;
  server.add("wait", [&]() -> cofab::task<> {
    started = true;
    try {
      co_await wake.async_wait(use_awaiter);
    } catch (const std::exception&) {
      resumed = true;
    }
  });
  serve_one_client(on, server, client);
  client.async_call<void>("wait", "", asio::detached);
  while (!started) on.io.run_one();
  for (int handlers = 0; handlers < 100 && on.io.poll_one() != 0;) ++handlers;
  std::jthread([&] {
    wake.cancel();
    while (!resumed) on.io.run_one();
    CHECK(server.stats().handlers == 0);
  }).join();
}

TEST_CASE("a call in a task's frame gives its result or its failure, and ends with its task") {
  service on;
  const auto ask = [](rpc::caller client, std::string method, rpc::call_options options) -> cofab::task<std::string> {
    co_return co_await client.async_call<std::string>(method, "hello", std::move(options), use_awaiter);
  };
  on.run_client([&](rpc::client client) -> task<> {
    CHECK(co_await cofab::spawn(on.io, ask(client, "echo", {})) == "hello");
    const pending unknown;
    cofab::spawn(on.io, ask(client, "nothing", {}),
                 [&](const std::exception_ptr& failure, const std::string&) { unknown.token()(failure); });
    CHECK(co_await unknown.result() == errc::unknown_method);

    const cofab::region lent = on.client.allocate(KiB, access::remote_write);
    // The second is what destroying a coroutine gives its operation.
    for (const auto how : {cofab::detail::cancellation::terminal, cofab::detail::cancellation::abandon}) {
      asio::cancellation_signal stop;
      const std::size_t before = on.held.size();
      cofab::spawn(on.io, ask(client, "hold", rpc::loan(lent)),
                   asio::bind_cancellation_slot(stop.slot(), asio::detached));
      co_await on.until_held(before + 1);
      stop.emit(static_cast<asio::cancellation_type>(how));
      co_await on.until_cancelled(before + 1);
      co_await eventually(on.client, [&] { return stats_of(client.stats(), "hold").errors == before + 1; });
      co_await check_echo(client);
    }
  });
}

}  // namespace
}  // namespace test
