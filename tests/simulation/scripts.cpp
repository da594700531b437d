// Scripts on the simulated network: each makes one thing go wrong at one moment, and checks what must follow.
#include <doctest/doctest.h>
#include <fmt/ranges.h>

#include <cofab/cofab.hpp>

#include "session/session_core.hpp"
#include "simulation/connection.hpp"
#include "simulation/handler.hpp"
#include "simulation/simulated_gpu.hpp"
#include "support/marks.hpp"
#include "support/pattern.hpp"

namespace simulation {
namespace {

constexpr std::size_t MiB = std::size_t{1} << 20U;
constexpr duration one_way = 1ms;
constexpr time_point for_ever = time_point::max() - 1h;

std::uint64_t times_marked(std::string_view name) {
  const detail::mark_count* next = detail::mark_count::first;
  while (next && next->name != name) next = next->next;
  REQUIRE_MESSAGE(next, name);
  return next->times;
}

/// Node 0 dials node 1. Nothing happens by chance, and crossing the network takes `one_way`.
class script {
 public:
  using result = std::shared_ptr<std::optional<outcome>>;

  script(provider like, std::size_t paths) {
    cofab::set_log_level(cofab::log_level::off);
    w.behave_like(like, paths);
    w.fixed_crossing = one_way;
    for (std::size_t node = 0; node < node_count; ++node) nodes.start(node);
    listener = nodes.runtime(1).listen(machine::address_of(1));
  }
  script(const script&) = delete;
  script& operator=(const script&) = delete;
  ~script() {
    dialled = accepted = {};
    listener = {};
    for (std::size_t node = 0; node < node_count; ++node) nodes.stop(node);
  }

  /// A token that leaves the outcome in `into`.
  service_handler noting(result& into, std::size_t node) {
    into = std::make_shared<std::optional<outcome>>();
    return {issue_.plain("scripted", node, [into](outcome& done) { *into = std::move(done); })};
  }

  void wait(duration length) { nodes.advance(w.now + length); }
  outcome& await(const result& of) {
    for (const time_point limit = w.now + 10 * peer_timeout; !*of && w.now < limit;) wait(one_way / 10);
    REQUIRE_MESSAGE(of->has_value(), "an operation did not complete");
    return **of;
  }
  outcome& succeed(const result& of) {
    REQUIRE(await(of).code == std::error_code());
    return **of;
  }

  /// Returns as soon as the dialler has its session. On tcp its last word of the handshake is then still on its way.
  void dial() {
    result dialling;
    listener.async_accept(noting(accepting_, 1));
    nodes.runtime(0).async_connect(machine::address_of(1), noting(dialling, 0));
    dialled = std::move(succeed(dialling).session);
  }
  void accept() { accepted = std::move(succeed(accepting_).session); }
  void connect() {
    dial();
    accept();
    wait(10 * one_way);
  }

  /// Returns how long the message took, for a receiver that was waiting.
  duration deliver(std::size_t size, std::size_t from = 0) {
    const std::vector<std::byte> bytes = test::pattern(size, ++messages_);
    result sent;
    result received;
    (from == 0 ? accepted : dialled).async_receive(noting(received, 1 - from));
    wait(2 * one_way);
    const time_point began = w.now;
    (from == 0 ? dialled : accepted).async_send(bytes, noting(sent, from));
    CHECK(std::ranges::equal(succeed(received).message.bytes(), bytes));
    const duration took = w.now - began;
    succeed(sent);
    return took;
  }

  void each_end(auto visit) {
    for (const auto& known : w.endpoints) {
      if (const auto end = known.lock(); end && !end->dead) visit(*end);
    }
  }

  world w{1, false};
  cluster nodes{w};
  cofab::listener listener;
  cofab::session dialled;
  cofab::session accepted;

 private:
  issuer issue_{w, nodes};
  result accepting_;
  std::uint64_t messages_ = 0;
};

void both_ways(world::by_pair& faults, std::size_t a, std::size_t b, time_point until) {
  faults[a][b] = faults[b][a] = until;
}

/// The median of several, once the rail is open and its chunks have grown.
std::int64_t trips(auto once) {
  std::vector<duration> times(15);
  std::ranges::generate(times, once);
  std::ranges::sort(times);
  return times[times.size() / 2] / one_way;
}

constexpr std::array with_rails{provider::tcp, provider::roce, provider::iwarp};

TEST_CASE("a session opens although its first path fails under the handshake's last word") {
  script s(provider::tcp, 2);
  const std::uint64_t before = times_marked("the first path fails under the handshake's last word");
  s.dial();
  SUBCASE("by falling silent") { both_ways(s.w.cut_until[0], 0, 1, for_ever); }
  SUBCASE("by a reset") {
    s.each_end([](endpoint& end) { end.collapse(); });
  }
  s.accept();
  s.deliver(100);
  CHECK(times_marked("the first path fails under the handshake's last word") == before + 1);
}

TEST_CASE("a large message gets past a rail that has refused a heartbeat for ever") {
  script s(provider::roce, 1);
  s.connect();
  s.each_end([](endpoint& end) { end.refuses_all = end.is_attachment && end.home->index == 0; });
  s.wait(peer_timeout);
  const std::uint64_t before = times_marked("an open rail refuses every post");
  s.deliver(MiB);
  CHECK(times_marked("an open rail refuses every post") == before + 1);
}

TEST_CASE("an all-gather does not mix the incarnations of a member that restarts during it") {
  script s(provider::tcp, 1);
  std::array<cofab::mesh, node_count> members;
  const auto join = [&](unsigned rank) {
    members[rank] = cofab::mesh(s.nodes.runtime(rank), rank,
                                {machine::address_of(0, 2), machine::address_of(1, 2), machine::address_of(2, 2)});
  };
  std::array<script::result, node_count> gathered;
  const auto gather = [&](unsigned rank) { members[rank].async_all_gather("value", s.noting(gathered[rank], rank)); };
  for (unsigned rank = 0; rank < node_count; ++rank) join(rank);
  s.wait(peer_timeout / 2);

  // Member 0 has the old member 2's value, and hears nothing of the restart. Member 1 begins with the new one.
  gather(0);
  gather(2);
  s.wait(5 * one_way);
  both_ways(s.w.cut_until[0], 0, 2, for_ever);
  s.nodes.stop(2);
  s.nodes.start(2);
  join(2);
  s.wait(peer_timeout / 2);
  REQUIRE(members[1].missing().empty());
  REQUIRE(members[0].missing().empty());
  gather(1);
  CHECK(s.await(gathered[0]).code == cofab::errc::member_lost);
}

TEST_CASE("the others name the member that dies or freezes in a broadcast, wherever it is in the chain") {
  bool freezes = false;
  SUBCASE("it dies") {}
  SUBCASE("it freezes") { freezes = true; }
  for (const provider like : {provider::tcp, provider::roce, provider::iwarp, provider::connectionless}) {
    for (unsigned victim = 0; victim < node_count; ++victim) {
      CAPTURE(static_cast<int>(like));
      CAPTURE(victim);
      std::array memory{test::pattern(6 * MiB, 1), std::vector<std::byte>(6 * MiB), std::vector<std::byte>(6 * MiB)};
      script s(like, 1);
      std::array<cofab::mesh, node_count> members;
      std::array<script::result, node_count> ended;
      for (unsigned rank = 0; rank < node_count; ++rank) {
        members[rank] = cofab::mesh(s.nodes.runtime(rank), rank,
                                    {machine::address_of(0, 2), machine::address_of(1, 2), machine::address_of(2, 2)});
        members[rank].async_broadcast(0, s.nodes.runtime(rank).register_memory(memory[rank]),
                                      s.noting(ended[rank], rank));
      }
      for (int left = 1000; left > 0 && test::all_zero(memory[2]); --left) s.wait(one_way / 2);
      REQUIRE((!test::all_zero(memory[2]) && memory[2] != memory[0]));

      const time_point began = s.w.now;
      s.each_end([&](endpoint& end) {
        if (freezes && end.home->index == victim) end.home->frozen_until = began + 2 * peer_timeout;
      });
      if (!freezes) {
        s.nodes.stop(victim);
        members[victim] = {};
      }
      for (unsigned rank = 0; rank < node_count; ++rank) {
        if (rank == victim) continue;
        CHECK(s.await(ended[rank]).code == cofab::errc::member_lost);
        const std::string& words = s.await(ended[rank]).words;
        CHECK_MESSAGE(words.find(fmt::format("lost rank {} at", victim)) != std::string::npos, words);
      }
      CHECK(s.w.now - began <= peer_timeout * 5 / 4 + 2 * one_way);
      const auto then = memory;
      s.wait(3 * peer_timeout);
      for (unsigned rank = 0; rank < node_count; ++rank) CHECK((rank == victim || memory[rank] == then[rank]));
    }
  }
}

TEST_CASE("a session that was refused a staging block between pumps, and no longer asks, holds up no other") {
  std::vector<std::byte> bytes = test::pattern(100, 1);
  script s(provider::tcp, 1);
  s.connect();
  const cofab::session refused = s.dialled;
  const cofab::session its_peer = s.accepted;
  s.connect();

  // These stand for other sessions' transfers.
  detail::staging_pool& pool = *detail::internals::core(s.nodes.runtime(0))->staging().own;
  std::vector<std::shared_ptr<detail::staging_block>> others;
  const auto taker =
      std::make_shared<detail::remote_wake>(detail::internals::core(refused).as<detail::counted>().owner(), [] {});
  while (auto block = pool.take(taker, 0)) others.push_back(std::move(block));
  pool.leave(taker);
  {
    detail::staging_area::turn asker;
    REQUIRE(!detail::internals::core(refused).as<detail::session_core>().context().staged().own.take(1, asker));
  }
  others.pop_back();  // The one pump that this causes is the session's only chance to leave the line.
  s.wait(one_way);
  CHECK(!pool.contended());

  script::result sent;
  script::result received;
  s.dialled.async_send(register_in(s.nodes.runtime(0), true, bytes), s.noting(sent, 0));
  s.accepted.async_receive(s.noting(received, 1));
  s.wait(10 * one_way);
  CHECK((*received && test::holds((*received)->message.bytes(), 1)));
}

TEST_CASE("frames find the one path of three that carries full packets") {
  for (const provider like : {provider::tcp, provider::roce, provider::iwarp, provider::connectionless}) {
    for (const std::size_t from : {0U, 1U}) {
      script s(like, 3);
      s.connect();
      for (const std::size_t path : {0U, 1U}) both_ways(s.w.narrow_until[path], 0, 1, for_ever);
      s.deliver(100, 0);
      s.deliver(100'000, from);
      CHECK(s.dialled.stats().failovers == 2);
    }
  }
}

TEST_CASE("a path that loses full packets holds up one write, and rejoins once it is mended") {
  for (const provider like : with_rails) {
    script s(like, 3);
    s.connect();
    const cofab::region source = s.nodes.runtime(0).allocate(MiB);
    const cofab::region target = s.nodes.runtime(1).allocate(MiB, cofab::access::remote_write);
    const auto write = [&] {
      s.wait(peer_timeout / 8);
      const time_point began = s.w.now;
      script::result written;
      s.dialled.async_write(source, target.remote(), s.noting(written, 0));
      s.succeed(written);
      return s.w.now - began;
    };
    write();
    both_ways(s.w.narrow_until[1], 0, 1, s.w.now + 10 * peer_timeout);
    unsigned stalls = 0;
    while (s.w.now < s.w.narrow_until[1][0][1]) stalls += write() > peer_timeout / 8 ? 1 : 0;
    CHECK(stalls == 1);
    CHECK(s.dialled.rails()[1].failures > 3);

    const std::uint64_t before = s.dialled.rails()[1].bytes;
    for (int left = 200; left > 0 && s.dialled.rails()[1].bytes == before; --left) write();
    CHECK(s.dialled.rails()[1].bytes > before);
  }
}

TEST_CASE("frames that are sent again on another path arrive once, and are copied only then") {
  script s(provider::tcp, 2);
  s.connect();
  const std::uint64_t copied = times_marked("a kept frame is copied");
  for (int count = 0; count < 50; ++count) s.deliver(8000);
  CHECK(times_marked("a kept frame is copied") == copied);

  // This one arrives, and its credit does not come back.
  const std::uint64_t skipped = times_marked("a frame that came before is skipped");
  s.w.cut_until[0][1][0] = for_ever;
  s.deliver(8000);
  s.wait(peer_timeout / 2);
  CHECK(s.dialled.stats().failovers == 1);
  CHECK(times_marked("a frame that came before is skipped") > skipped);
  CHECK(times_marked("a kept frame is copied") > copied);
  s.deliver(100);
}

TEST_CASE("a message of 1 MiB takes three one-way trips to a receiver that is waiting for another like the last") {
  for (const provider like : with_rails) {
    script s(like, 1);
    s.connect();
    CHECK(trips([&] { return s.deliver(MiB); }) == 3);
    CHECK(s.deliver(MiB / 4) / one_way == 5);

    // The memory that was set out for a message which never comes goes back.
    const std::size_t before = s.nodes.runtime(1).stats().receive_memory;
    script::result received;
    s.accepted.async_receive(s.noting(received, 1));
    CHECK(s.nodes.runtime(1).stats().receive_memory == before + MiB / 4);
    s.wait(peer_timeout / 2);
    CHECK(s.nodes.runtime(1).stats().receive_memory == before);
  }
}

TEST_CASE("a call of 1 MiB takes three one-way trips to reach its handler") {
  for (const provider like : with_rails) {
    script s(like, 1);
    s.connect();
    time_point handled;
    const cofab::rpc::server server(s.nodes.runtime(1));
    server.add("size", [&](std::span<const std::byte> argument) -> asio::awaitable<std::uint64_t> {
      handled = s.w.now;
      co_return argument.size();
    });
    server.serve(s.accepted);
    const cofab::rpc::client client(s.nodes.runtime(0), s.dialled);
    const std::vector<std::byte> argument(MiB);
    const auto call = [&] {
      const time_point began = s.w.now;
      script::result called;
      client.async_call<std::uint64_t>("size", argument, s.noting(called, 0));
      CHECK(s.succeed(called).number == MiB);
      return handled - began;
    };
    CHECK(trips(call) == 3);
  }
}

TEST_CASE("a call that waits for a server is let go when its program takes long to end") {
  script s(provider::tcp, 1);
  s.connect();
  s.w.cut_until[0][0][1] = for_ever;
  REQUIRE(s.dialled.try_send("this holds up the end"));
  const cofab::rpc::channel to_nobody(s.nodes.runtime(0), {machine::address_of(2)});
  script::result called;
  to_nobody.async_call<std::uint64_t>("size", 0, s.noting(called, 0));
  s.wait(3 * one_way);  // Its dial has been refused, and the next is not yet due.
  s.nodes.end_program(0);
  s.wait(2 * peer_timeout);
  CHECK(s.nodes.pending() == 0);
}

TEST_CASE("a large item or result does not pass the small item before it, while the caller's loop is busy") {
  bool last_is_result = false;
  SUBCASE("an item") {}
  SUBCASE("a result") { last_is_result = true; }
  for (const provider like : with_rails) {
    CAPTURE(static_cast<int>(like));
    script s(like, 1);
    s.connect();
    const std::vector<std::byte> small(10);
    const std::vector<std::byte> large(MiB / 4);
    const cofab::rpc::server server(s.nodes.runtime(1));
    constexpr cofab::rpc::method<void, std::vector<std::byte>, std::vector<std::byte>> items("items");
    server.add(items, [&](cofab::rpc::call call) -> asio::awaitable<std::vector<std::byte>> {
      co_await call.async_yield(small);
      if (last_is_result) co_return large;
      co_await call.async_yield(large);
      co_return small;
    });
    server.serve(s.accepted);
    const cofab::rpc::client client(s.nodes.runtime(0), s.dialled);
    const auto read = [&](duration busy) {
      std::vector<std::size_t> sizes;
      bool over = false;
      const auto reader = [&]() -> asio::awaitable<void> {
        const auto stream = client.open_stream(items, {});
        while (const auto next = co_await stream.async_next()) sizes.push_back(next->size());
        over = true;
      };
      asio::co_spawn(s.dialled.get_executor(), reader, asio::detached);
      s.wait(one_way / 2);
      s.each_end([&](endpoint& end) {
        if (end.home->index == 0) end.home->frozen_until = s.w.now + busy;
      });
      s.wait(busy + 20 * one_way);
      REQUIRE(over);
      return fmt::format("{}", fmt::join(sizes, " "));
    };
    const std::string in_order = last_is_result ? "10" : "10 262144";
    for (int count = 0; count < 3; ++count) CHECK(read({}) == in_order);
    for (int count = 0; count < 3; ++count) CHECK(read(10 * one_way) == in_order);
  }
}

TEST_CASE("an admitted call without a deadline waits for max_received_bytes to have room") {
  script s(provider::tcp, 1);
  s.connect();
  const cofab::rpc::server server(s.nodes.runtime(1));
  server.add("size", [](std::span<const std::byte> all) -> asio::awaitable<std::uint64_t> { co_return all.size(); });
  server.serve(s.accepted);
  const cofab::rpc::client client(s.nodes.runtime(0), s.dialled);
  // It stands for other sessions' messages that are unread or on their way.
  detail::budget& room = detail::internals::core(s.accepted).as<detail::session_core>().context().received_bytes;
  detail::budget::ticket others = room.take(room.limit() - room.used() - (MiB / 2));
  const std::vector<std::byte> argument(MiB);
  script::result called;
  client.async_call<std::uint64_t>("size", argument, s.noting(called, 0));
  s.wait(3 * peer_timeout);
  others = {};
  CHECK(s.await(called).code.message() == std::error_code().message());
}

TEST_CASE("a large call is not fetched before it is admitted") {
  script s(provider::tcp, 1);
  s.connect();
  const cofab::rpc::server server(s.nodes.runtime(1), {.max_memory = 2 * MiB});
  server.add("hold", [&](std::span<const std::byte> all) -> asio::awaitable<std::uint64_t> {
    co_await s.nodes.runtime(1).async_sleep(peer_timeout / 2);
    co_return all.size();
  });
  server.serve(s.accepted);
  const cofab::rpc::client client(s.nodes.runtime(0), s.dialled);
  const std::vector<std::byte> argument(3 * MiB / 2);
  std::array<script::result, 2> called;
  for (script::result& next : called) {
    client.async_call<std::uint64_t>("hold", argument, s.noting(next, 0));
    s.wait(30 * one_way);
  }
  CHECK(server.stats().waiting == 1);
  CHECK(s.dialled.stats().bytes_sent < 2 * MiB);
  for (const script::result& next : called) s.succeed(next);
}

TEST_CASE("a rail comes back after a reset on a path that is slow but sound") {
  script s(provider::roce, 2);
  s.connect();
  s.w.fixed_crossing = 32 * one_way;
  s.wait(peer_timeout);
  s.each_end([](endpoint& end) {
    if (end.is_attachment && end.path == 1) end.collapse();
  });
  const cofab::region source = s.nodes.runtime(0).allocate(64);
  const cofab::region target = s.nodes.runtime(1).allocate(64, cofab::access::remote_write);
  for (const time_point end = s.w.now + 10 * peer_timeout; s.w.now < end;) {
    script::result written;
    s.dialled.async_write(source, target.remote(), s.noting(written, 0));
    s.succeed(written);
  }
  CHECK(s.dialled.rails()[1].bytes > 0);
}

TEST_CASE("a session leaves a path that is dead towards the acceptor, although that keeps sending") {
  for (const provider like : {provider::tcp, provider::roce, provider::connectionless}) {
    CAPTURE(static_cast<int>(like));
    script s(like, 2);
    s.connect();
    s.w.cut_until[0][0][1] = for_ever;
    const std::array<std::byte, 8> bytes{};
    for (int count = 0; count < 20; ++count) {
      (void)s.accepted.try_send(bytes);
      s.wait(peer_timeout / 8);
    }
    CHECK(s.accepted.close_reason() == "");
    CHECK(s.dialled.stats().failovers == 1);
  }
}

}  // namespace
}  // namespace simulation
