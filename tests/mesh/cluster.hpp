// The members of a mesh in one process, each with a runtime of its own.
#pragma once

#include <fmt/format.h>

#include "support/stage.hpp"

namespace test {

/// An all-gather that runs while the test goes on.
struct gathering : pending {
  gathering(const cofab::mesh& on, std::string value) {
    asio::co_spawn(on.get_executor(), gather(on, std::move(value), values), token());
  }

  static task<> gather(cofab::mesh on, std::string value, std::shared_ptr<std::vector<std::string>> into) {
    const auto gathered = co_await on.async_all_gather(value);
    for (const auto& each : gathered) into->emplace_back(reinterpret_cast<const char*>(each.data()), each.size());
  }

  [[nodiscard]] std::string text() const { return fmt::format("{}", fmt::join(*values, ",")); }

  std::shared_ptr<std::vector<std::string>> values = std::make_shared<std::vector<std::string>>();
};

struct cluster {
  explicit cluster(unsigned size, const cofab::options& settings = {}) : members(size), outsider(io, settings) {
    for (unsigned rank = 0; rank < size; ++rank) {
      listeners.push_back(runtimes.emplace_back(io, settings).listen(any_port()));
      addresses.push_back(listeners.back().address());
    }
  }

  /// Afterwards it only drops the members, so every test checks that run() then returns.
  void run(const std::function<task<>()>& body) {
    test::run(io, [&]() -> task<> {
      co_await body();
      members.clear();
      listeners.clear();
    });
  }

  /// The second time, or once its listener is dropped, the mesh listens for itself.
  void start(unsigned rank) {
    cofab::listener own = std::exchange(listeners[rank], {});
    members[rank] =
        own ? cofab::mesh(runtimes[rank], rank, addresses, own) : cofab::mesh(runtimes[rank], rank, addresses);
  }

  task<> form() {
    for (unsigned rank = 0; rank < members.size(); ++rank) {
      if (!members[rank]) start(rank);
    }
    for (const cofab::mesh& member : members) co_await member.async_wait_ready();
  }

  [[nodiscard]] pending barrier(unsigned rank) const {
    pending started;
    members[rank].async_barrier(started.token());
    return started;
  }

  /// Every member gathers `label` and its rank.
  task<> check_gather(std::string label) {
    std::vector<gathering> calls;
    std::vector<std::string> expected;
    calls.reserve(members.size());
    for (const cofab::mesh& member : members) {
      calls.emplace_back(member, expected.emplace_back(label + std::to_string(member.rank())));
    }
    for (const gathering& call : calls) {
      const std::error_code result = co_await call.result();
      CHECK(result == success);
      CHECK(*call.values == expected);
    }
  }

  /// Waits for the spare sessions to go, and checks that both ends of each pair kept the same one.
  task<> check_one_session_a_pair() {
    const std::function<bool()> no_spares = [this] {
      return std::ranges::all_of(runtimes,
                                 [this](const auto& on) { return on.stats().sessions == members.size() - 1; });
    };
    co_await until(outsider, no_spares);
    for (const cofab::mesh& from : members) {
      for (const cofab::mesh& to : members) {
        if (from.rank() == to.rank()) continue;
        const std::string text = fmt::format("{} to {}", from.rank(), to.rank());
        co_await from.peer(to.rank()).async_send(text);
        const cofab::message received = co_await to.peer(from.rank()).async_receive();
        CHECK(received.text() == text);
      }
    }
  }

  /// Skips events of other ranks.
  task<cofab::mesh_event> event(unsigned at, unsigned about) {
    for (;;) {
      const cofab::mesh_event next = co_await members[at].async_next_event();
      if (next.rank == about) co_return next;
    }
  }

  task<> until_missing(unsigned at, std::string words) {
    const std::function<bool()> said = [&] { return contains(members[at].missing(), words); };
    co_await until(outsider, said);
  }

  asio::io_context io{1};
  std::vector<cofab::runtime> runtimes;
  std::vector<cofab::listener> listeners;
  std::vector<std::string> addresses;
  std::vector<cofab::mesh> members;
  cofab::runtime outsider;
};

}  // namespace test

/// Awaits first, since doctest's macros cannot hold a co_await.
#define CHECK_ENDS(operation, expected)                 \
  do {                                                  \
    const std::error_code ended = co_await (operation); \
    CHECK(ended == std::error_code(expected));          \
  } while (false)
