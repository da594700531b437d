// Barriers and all-gathers, and the member that the tests of whole programs run.
#include <iostream>
#include <random>

#include "cluster.hpp"

namespace test {
namespace {

using cofab::mesh;

/// Returns once `to` has had all that `from` sent on the mesh's lane.
task<> let_arrive(cluster& all, unsigned from, unsigned to) {
  co_await round_trip(all.members[from].peer(to), all.members[to].peer(from));
}

TEST_CASE("a barrier lets nobody go until the last has come") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    const pending first = all.barrier(0);
    const pending second = all.barrier(1);
    co_await let_arrive(all, 0, 1);
    CHECK(!first.done());
    CHECK(!second.done());
    CHECK_ENDS(all.barrier(2).result(), success);
    CHECK_ENDS(first.result(), success);
    CHECK_ENDS(second.result(), success);
  });
}

TEST_CASE("all-gathers started together pair up in order, from empty values to the largest") {
  cluster all(3);
  all.run([&]() -> task<> {
    const std::array<std::size_t, 6> sizes{0, 1, mesh::max_value_size, mesh::max_value_size, 100, 0};
    std::vector<gathering> calls;
    for (unsigned rank = 0; rank < 3; ++rank) {
      all.start(rank);
      for (const std::size_t size : sizes) calls.emplace_back(all.members[rank], std::string(size, "abc"[rank]));
    }
    for (std::size_t index = 0; index < calls.size(); ++index) {
      CHECK_ENDS(calls[index].result(), success);
      CHECK(calls[index].text() == fmt::format("{0:a<{1}},{0:b<{1}},{0:c<{1}}", "", sizes[index % sizes.size()]));
    }
    const gathering oversized(all.members[0], std::string(mesh::max_value_size + 1, 'x'));
    CHECK_ENDS(oversized.result(), errc::message_too_large);
    co_await all.check_gather("after");
  });
}

TEST_CASE("a barrier that meets an all-gather fails on both sides") {
  cluster all(2);
  all.run([&]() -> task<> {
    co_await all.form();
    const gathering gather(all.members[0], "value");
    CHECK_ENDS(all.barrier(1).result(), errc::protocol_violation);
    CHECK_ENDS(gather.result(), errc::protocol_violation);
    co_await all.check_gather("after");
  });
}

TEST_CASE("collectives fail when a member is lost, and work again when it is back") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    co_await all.check_gather("before");
    const pending waiting = all.barrier(0);
    const pending queued = all.barrier(0);
    all.members[2].abort();
    CHECK_ENDS(waiting.result(), errc::member_lost);
    CHECK_ENDS(queued.result(), errc::member_lost);
    co_await all.until_missing(1, "rank 2");
    for (int call = 0; call < 3; ++call) CHECK_ENDS(all.barrier(1).result(), errc::member_lost);
    all.start(2);
    co_await all.form();
    co_await all.check_gather("after");
  });
}

TEST_CASE("members that slept through a restart hear of it once, and the new member never") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    co_await all.check_gather("before");
    all.members[2].abort();
    for (const unsigned rank : {0U, 1U}) co_await all.until_missing(rank, "rank 2");
    all.start(2);
    const gathering newcomer(all.members[2], "c");
    co_await all.form();
    co_await let_arrive(all, 2, 0);
    for (const unsigned rank : {0U, 1U}) CHECK_ENDS(all.barrier(rank).result(), errc::member_lost);
    const gathering first(all.members[0], "a");
    const gathering second(all.members[1], "b");
    for (const gathering* call : {&first, &second, &newcomer}) {
      CHECK_ENDS(call->result(), success);
      CHECK(call->text() == "a,b,c");
    }
  });
}

TEST_CASE("a member that has all its sessions hears that two others lost theirs") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    co_await all.check_gather("before");
    const pending bystander = all.barrier(0);
    all.members[1].peer(2).abort();
    for (const unsigned rank : {1U, 2U}) CHECK_ENDS(all.barrier(rank).result(), errc::member_lost);
    co_await all.form();
    // It may have had both contributions before they failed.
    const std::error_code first = co_await bystander.result();
    if (!first) CHECK_ENDS(all.barrier(0).result(), errc::member_lost);
    CHECK((!first || first == errc::member_lost));
    co_await all.check_gather("after");
  });
}

TEST_CASE("a member that leaves in the middle of a barrier fails it") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    const pending staying = all.barrier(0);
    const pending leaving = all.barrier(1);
    co_await let_arrive(all, 1, 0);
    co_await all.members[1].async_close();
    CHECK_ENDS(leaving.result(), errc::closed);
    CHECK_ENDS(staying.result(), errc::member_lost);
  });
}

TEST_CASE("cancelling a collective loses nothing before it is sent, and counts as a loss after") {
  cluster all(2);
  all.run([&]() -> task<> {
    all.start(0);
    const pending unsent = all.barrier(0);
    unsent.cancel(asio::cancellation_type::total);
    CHECK_ENDS(unsent.result(), aborted);
    co_await all.form();
    co_await all.check_gather("first");

    const pending sent = all.barrier(0);
    sent.cancel(asio::cancellation_type::partial);
    CHECK_ENDS(all.barrier(1).result(), success);
    CHECK_ENDS(sent.result(), success);

    const cofab::session before = all.members[0].peer(1);
    CHECK_ENDS(error_of(all.members[0].async_barrier(cofab::within(1ms))), errc::timed_out);
    co_await let_arrive(all, 0, 1);
    CHECK_ENDS(all.barrier(1).result(), success);  // Rank 0 did get there.
    CHECK_ENDS(all.barrier(1).result(), errc::member_lost);
    co_await all.check_gather("second");
    CHECK(all.members[0].peer(1) == before);
  });
}

/// Counts from 0 after each failure, until it gets to `goal` once the trouble has stopped.
task<> count_together(mesh member, const bool& calm, int& failures) {
  constexpr int goal = 50;
  for (int count = 0;;) {
    const gathering call(member, fmt::format("{}{}", count, calm ? "+" : "-"));
    const std::error_code result = co_await call.result();
    if (result) {
      CHECK(result == std::error_code(errc::member_lost));
      ++failures;
      count = 0;
      co_await member.async_wait_ready();
      continue;
    }
    for (const std::string& value : *call.values) CHECK(std::stoi(value) == count);
    if (++count >= goal && !contains(call.text(), "-")) co_return;
  }
}

TEST_CASE("while sessions are cut at random, no all-gather mixes two rounds") {
  cluster all(4);
  all.run([&]() -> task<> {
    co_await all.form();
    bool calm = false;
    int failures = 0;
    std::vector<pending> counters;
    counters.reserve(all.members.size());
    for (const mesh& member : all.members)
      counters.push_back(spawn(all.outsider, count_together(member, calm, failures)));
    std::minstd_rand random(1);
    for (std::size_t cut = 0; cut < scaled(25, 5); ++cut) {
      co_await all.form();
      co_await all.outsider.async_sleep(100us * (random() % 50));
      const auto from = static_cast<unsigned>(random() % 4);
      all.members[from].peer(static_cast<unsigned>(from + 1 + random() % 3) % 4).abort();
    }
    co_await all.outsider.async_sleep(0s);
    calm = true;
    for (const pending& counter : counters) CHECK_ENDS(counter.result(), success);
    CHECK(failures > 0);
    co_await all.check_one_session_a_pair();
  });
}

// The role "member HOSTS RANK": it says what it sees, a line at a time, and runs until it is killed.

task<> report_restarts(mesh member) {
  for (;;) {
    const cofab::mesh_event event = co_await member.async_next_event();
    if (event.restarted) std::cout << "restarted " << event.rank << '\n';
  }
}

task<> take_part(cofab::runtime on, mesh member) {
  const cofab::region slots = on.allocate(member.size() * 4 * KiB, access::remote_write);
  const auto slot = [](const auto& memory, unsigned rank) { return memory.slice(rank * 4 * KiB, 4 * KiB); };
  for (;;) {
    co_await member.async_wait_ready();
    try {
      std::ranges::fill(slots.bytes(), std::byte{});
      fill(slot(slots, member.rank()).bytes(), member.rank());
      const auto descriptors = co_await member.async_all_gather(slots.remote().encode());
      for (unsigned other = 0; other < member.size(); ++other) {
        if (other == member.rank()) continue;
        const cofab::remote_region target = slot(cofab::remote_region::decode(descriptors[other]), member.rank());
        co_await member.peer(other).async_write(slot(slots, member.rank()), target);
      }
      co_await member.async_barrier();
      unsigned right = 0;
      for (unsigned other = 0; other < member.size(); ++other)
        right += holds(slot(slots, other).bytes(), other) ? 1 : 0;
      std::cout << "verified " << right << '\n';
      for (;;) {
        co_await on.async_sleep(10ms);
        co_await member.async_barrier();
      }
    } catch (const std::system_error& failure) {
      std::cout << (failure.code() == errc::member_lost ? "member lost" : failure.what()) << '\n';
    }
  }
}

const role member_role("member", [](const std::vector<std::string>& arguments) {
  asio::io_context io{1};
  const cofab::runtime on(io);
  const mesh member(on, static_cast<unsigned>(std::stoul(arguments.at(1))), cofab::read_host_file(arguments.at(0)));
  asio::co_spawn(io, report_restarts(member), asio::detached);
  asio::co_spawn(io, take_part(on, member), asio::detached);
  io.run();
  return 1;
});

}  // namespace
}  // namespace test
