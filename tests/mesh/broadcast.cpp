#include <sys/mman.h>

#include <asio/experimental/awaitable_operators.hpp>

#include "cluster.hpp"
#include "mesh/broadcast_tree.hpp"

namespace test {
namespace {

using cofab::region;
using region_list = std::vector<region>;

/// A broadcast that runs while the test goes on.
struct broadcasting : pending {
  broadcasting(const cofab::mesh& on, unsigned root, region_list memory) : regions(std::move(memory)) {
    asio::co_spawn(on.get_executor(), run(on, root, regions, words), token());
  }

  static task<> run(cofab::mesh on, unsigned root, region_list memory, std::shared_ptr<std::string> into) {
    try {
      co_await on.async_broadcast(root, std::move(memory));
    } catch (const cofab::error& failure) {
      *into = failure.what();
      throw;
    }
  }

  [[nodiscard]] std::vector<std::byte> contents() const {
    std::vector<std::byte> all;
    for (const region& next : regions) all.insert(all.end(), next.bytes().begin(), next.bytes().end());
    return all;
  }

  region_list regions;
  std::shared_ptr<std::string> words = std::make_shared<std::string>();
};

/// `total` bytes in regions of these sizes in turn, each its own allocation. They hold the seed's pattern, or zeros.
region_list cut(const cofab::runtime& on, std::size_t total, std::span<const std::size_t> sizes,
                std::optional<std::uint64_t> seed) {
  const std::vector<std::byte> bytes = seed ? pattern(total, *seed) : std::vector<std::byte>();
  region_list made;
  for (std::size_t done = 0; done < total; done += made.back().size()) {
    made.push_back(on.allocate(std::min(sizes[made.size() % sizes.size()], total - done)));
    if (seed) std::ranges::copy(std::span(bytes).subspan(done, made.back().size()), made.back().bytes().begin());
  }
  return made;
}

/// Every member starts one, with its memory cut in its own way.
std::vector<broadcasting> start_all(cluster& all, unsigned root, std::size_t total, std::uint64_t seed) {
  static const std::array<std::vector<std::size_t>, 4> cuts{
      {{SIZE_MAX}, {1, 0, 70'001, 4096, 4096, 3 * MiB}, {20'000, 33'000, 0}, {MiB + 1}}};
  std::vector<broadcasting> calls;
  for (unsigned rank = 0; rank < all.members.size(); ++rank) {
    const std::optional<std::uint64_t> contents = rank == root ? std::optional(seed) : std::nullopt;
    calls.emplace_back(all.members[rank], root, cut(all.runtimes[rank], total, cuts.at(rank % 4), contents));
  }
  return calls;
}

task<> check_all(std::vector<broadcasting> calls, std::uint64_t seed) {
  for (const broadcasting& call : calls) {
    CHECK_ENDS(call.result(), success);
    CHECK(holds(call.contents(), seed));
  }
}

std::size_t large_size() { return scaled(12 * MiB, 6 * MiB); }

TEST_CASE("a broadcast's tree reaches every member once, and is a chain when it is large") {
  for (const unsigned members : {1U, 2U, 8U, 100U}) {
    for (const std::size_t size : {std::size_t{0}, 10 * KiB, 100 * KiB, 1024 * MiB}) {
      const unsigned root = members / 3;
      const cofab::detail::broadcast_tree tree(members, root, size);
      std::vector<std::pair<unsigned, unsigned>> reached{{root, 0}};  // With the hops to each.
      for (std::size_t next = 0; next < reached.size() && next < members; ++next) {
        const auto [rank, hops] = reached[next];
        for (const unsigned child : tree.children_of(rank)) {
          CHECK(tree.parent_of(child) == rank);
          reached.emplace_back(child, hops + 1);
        }
      }
      CHECK(!tree.parent_of(root));
      CHECK(reached.size() == members);
      CHECK((size > MiB ? reached.back().second == members - 1 : reached.back().second <= std::bit_width(members)));
    }
  }
}

TEST_CASE("broadcasts of every size arrive in lists that are cut differently, in order with other collectives") {
  cluster all(5);
  all.run([&]() -> task<> {
    for (unsigned rank = 0; rank < 5; ++rank) all.start(rank);
    const std::array<std::size_t, 7> sizes{0, 1, 8000, 8001, 100'000, 400'000, scaled(5 * MiB, MiB) + 3};
    std::vector<std::vector<broadcasting>> started;
    std::vector<pending> barriers;
    for (unsigned index = 0; index < sizes.size(); ++index) {
      started.push_back(start_all(all, index % 5, sizes.at(index), index));
      co_await all.outsider.async_sleep(0s);  // They start as their coroutines first run.
      for (unsigned rank = 0; rank < 5; ++rank) barriers.push_back(all.barrier(rank));
    }
    for (unsigned index = 0; index < sizes.size(); ++index) co_await check_all(started[index], index);
    for (const pending& barrier : barriers) CHECK_ENDS(barrier.result(), success);
  });
}

TEST_CASE("a broadcast in a mesh of one ends at once") {
  cluster all(1);
  all.run([&]() -> task<> {
    co_await all.form();
    co_await check_all(start_all(all, 0, MiB, 1), 1);
  });
}

TEST_CASE("the root of a large broadcast sends each byte once, and the memory is not left exposed") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    const std::size_t size = scaled(66 * MiB, 3 * MiB);  // More than is exposed at once.
    const std::vector<broadcasting> calls = start_all(all, 1, size, 7);
    co_await check_all(calls, 7);
    CHECK(all.members[1].peer(2).stats().bytes_written == size);
    CHECK(all.members[1].peer(0).stats().bytes_written == 0);
    CHECK(all.runtimes[0].stats().pinned_bytes < size + 16 * MiB);
  });
}

TEST_CASE("thousands of small regions share a few registrations, and the bytes between them stay as they were") {
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    const std::size_t count = scaled(5000, 1500);
    std::vector<broadcasting> calls;
    region_list wholes;
    for (unsigned rank = 0; rank < 3; ++rank) {
      const region& whole = wholes.emplace_back(all.runtimes[rank].allocate(count * 256));
      if (rank == 0) fill(whole.bytes(), 3);
      region_list pages;
      for (std::size_t index = 0; index < count; ++index) pages.push_back(whole.slice(index * 256, 255));
      calls.emplace_back(all.members[rank], 0, std::move(pages));
    }
    const std::uint64_t before = all.runtimes[2].stats().registrations;
    for (const broadcasting& call : calls) {
      CHECK_ENDS(call.result(), success);
      CHECK((call.contents() == calls[0].contents()));
    }
    CHECK(all.runtimes[2].stats().registrations - before < 20);
    std::size_t touched = 0;
    for (std::size_t index = 0; index < count; ++index)
      touched += wholes[2].bytes()[(index * 256) + 255] != std::byte{};
    CHECK(touched == 0);
  });
}

TEST_CASE("members that disagree, or have a region that will not do, all hear why before anything is written") {
  static constexpr std::size_t size = 512 * KiB;
  cluster all(3);
  all.run([&]() -> task<> {
    co_await all.form();
    const auto pages = std::shared_ptr<void>(::mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                                             [](void* start) { ::munmap(start, size); });
    const region read_only =
        all.runtimes[2].register_memory({static_cast<std::byte*>(pages.get()), size}, access::local, pages);
    const region own = all.runtimes[2].allocate(size);
    struct oddity {
      unsigned root;
      region_list regions;
      errc code;
      const char* words;
    };
    const std::vector<oddity> oddities{
        {0, {own.slice(0, 100)}, errc::invalid_argument, "has 524288 bytes, and rank 2 has 100"},
        {1, {own}, errc::invalid_argument, "for the root"},
        {3, {own}, errc::out_of_range, "rank 2 cannot take part: its root is 3"},
        {0, {own.slice(0, 0), read_only}, errc::access_denied, "rank 2 cannot take part: its region 1 is read-only"},
        {0, {own, region()}, errc::null_handle, "its region 1 is null"},
        {0, {all.outsider.allocate(size)}, errc::foreign_region, "another runtime's"},
        {0, {own.slice(0, size / 2), own.slice(1, size / 2)}, errc::invalid_argument, "regions 0 and 1 overlap"}};
    const region source = all.runtimes[0].allocate(size);
    const region target = all.runtimes[1].allocate(size);
    fill(source.bytes(), 1);
    for (const oddity& odd : oddities) {
      const std::array calls{broadcasting(all.members[0], 0, {source}), broadcasting(all.members[1], 0, {target}),
                             broadcasting(all.members[2], odd.root, odd.regions)};
      for (const broadcasting& call : calls) {
        CHECK_ENDS(call.result(), odd.code);
        CHECK_MESSAGE(contains(*call.words, odd.words), *call.words);
      }
    }

    const std::array others{broadcasting(all.members[0], 0, {source}), broadcasting(all.members[1], 0, {target})};
    CHECK_ENDS(all.barrier(2).result(), errc::protocol_violation);
    for (const broadcasting& call : others) {
      CHECK_ENDS(call.result(), errc::protocol_violation);
      CHECK(contains(*call.words, "rank 2 began a barrier"));
    }
    CHECK((all_zero(target.bytes()) && all_zero(own.bytes())));

    // None of that was a loss, and a root's memory need not be writable.
    const std::array last{broadcasting(all.members[0], 2, {source}), broadcasting(all.members[1], 2, {target}),
                          broadcasting(all.members[2], 2, {read_only})};
    for (const broadcasting& call : last) CHECK_ENDS(call.result(), success);
    CHECK(all_zero(source.bytes()));
  });
}

TEST_CASE("a member that ends or gives up in mid-broadcast is named, nothing lands later, and the mesh goes on") {
  cluster all(4);
  all.run([&]() -> task<> {
    enum class way : std::uint8_t { abort, close, cancel };
    const std::array<std::pair<way, unsigned>, 5> faults{
        {{way::abort, 0}, {way::abort, 3}, {way::close, 1}, {way::cancel, 2}, {way::cancel, 0}}};
    for (const auto& [how, victim] : faults) {
      co_await all.form();
      co_await all.check_gather("before");
      const std::vector<broadcasting> calls = start_all(all, 0, large_size(), 5);
      while (all_zero(calls[1].regions[0].bytes())) co_await all.outsider.async_sleep(0s);
      const pending closed;
      if (how == way::abort) all.members[victim].abort();
      if (how == way::close) all.members[victim].async_close(closed.token());
      if (how == way::cancel) calls[victim].cancel();

      for (unsigned count = 0; count < 4; ++count) {
        const broadcasting& call = calls[(victim + count) % 4];
        const std::error_code own = how == way::cancel ? aborted : errc::closed;
        CHECK_ENDS(call.result(), count == 0 ? own : errc::member_lost);
        CHECK_MESSAGE((count == 0 || contains(*call.words, fmt::format("rank {} at", victim))), *call.words);
        for (const region& next : call.regions) std::ranges::fill(next.bytes(), std::byte{});
      }
      if (how == way::close) CHECK_ENDS(closed.result(), success);
      if (how != way::cancel) {
        for (unsigned rank = 0; rank < 4; ++rank) {
          if (rank != victim) co_await all.until_missing(rank, fmt::format("rank {}", victim));
        }
        all.start(victim);
      }
      co_await all.form();
      co_await check_all(start_all(all, victim, MiB, 6), 6);
      for (const broadcasting& call : calls)
        CHECK(std::ranges::all_of(call.regions, [](const region& next) { return all_zero(next.bytes()); }));
    }
  });
}

TEST_CASE("memory may be unmapped as soon as its broadcast has lost a race or run out of time") {
  using namespace asio::experimental::awaitable_operators;
  cluster all(2);
  all.run([&]() -> task<> {
    co_await all.form();
    co_await all.check_gather("before");
    const std::size_t size = large_size();
    const broadcasting sending(all.members[0], 0, cut(all.runtimes[0], size, std::array{size}, 1));
    {
      const region into = all.runtimes[1].allocate(size);
      const std::function<bool()> begun = [&into] { return !all_zero(into.bytes().first(8)); };
      const auto winner = co_await (all.members[1].async_broadcast(0, into) || until(all.outsider, begun));
      CHECK(winner.index() == 1);
    }
    CHECK_ENDS(sending.result(), errc::member_lost);
    const region unanswered = all.runtimes[1].allocate(MiB);
    CHECK_ENDS(error_of(all.members[1].async_broadcast(0, unanswered, cofab::within(1ms))), errc::timed_out);
  });
}

}  // namespace
}  // namespace test
