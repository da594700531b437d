// Promises 3 and 4 against real processes: killed, stopped, cut off, forked, and short of locked memory.
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>

#include "support/own_network.hpp"
#include "support/remote_peer.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::region;
using cofab::remote_region;
using cofab::session;
using cofab::within;

namespace {

// Adds to the first word by fetch-add, and to the second by compare-swap.
const role contender_role("contender", [](const std::vector<std::string>& arguments) {
  return run_role([&](cofab::runtime runtime) -> task<> {
    const session owner = co_await runtime.async_connect(arguments.at(0));
    const auto words = remote_region::decode((co_await owner.async_receive()).bytes());
    std::uint64_t guess = 0;
    for (std::size_t count = 0; count < std::stoul(arguments.at(1)); ++count) {
      co_await owner.async_fetch_add(words, 1);
      for (;;) {
        const std::uint64_t expected = guess;
        guess = co_await owner.async_compare_swap(words.slice(8, 8), expected, expected + 1);
        if (guess == expected) break;
      }
    }
    co_await owner.async_close();
  });
});

// It keeps only the right to read files, since the libraries under test may be in root's home.
bool become_nobody() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  constexpr unsigned kept = 1U << CAP_DAC_READ_SEARCH;
  std::array<__user_cap_data_struct, 2> rights{{{kept, kept, 0}, {}}};
  return ::prctl(PR_SET_KEEPCAPS, 1) == 0 && ::setuid(65534) == 0 && ::syscall(SYS_capset, &header, rights.data()) == 0;
}

const role unprivileged_role("unprivileged", [](const std::vector<std::string>& arguments) {
  const rlimit limit{8 * MiB, 8 * MiB};
  const scoped_variable enforced("EFA_STAND_IN_MEMLOCK", "1");  // The stand-in for efa's device holds root to it too.
  const bool exempt = ::getuid() == 0 && provider() != "efa";
  if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || (exempt && !become_nobody())) return 2;
  return run_role([&](cofab::runtime runtime) -> task<> {
    const std::function<void()> too_much = [&] { (void)runtime.allocate(9 * MiB); };
    std::cout << refusal_of(too_much).text << '\n';
    const session peer = co_await runtime.async_connect(arguments.at(0));
    const std::vector<std::byte> bytes = pattern(64 * MiB, 1);
    co_await peer.async_send(bytes);
    std::cout << (holds((co_await peer.async_receive()).bytes(), 2) ? "intact" : "damaged") << '\n';
  });
});

task<> keep_echoing(session peer, const bool& stop) {
  while (!stop) co_await check_echo(peer);
}

task<> keep_sending(session peer, std::span<const std::byte> bytes) {
  for (;;) {
    co_await peer.async_send(bytes);
    co_await peer.async_receive();
  }
}

task<> keep_flooding(session peer) {
  const std::vector<std::byte> bytes(1000);
  for (;;) co_await peer.async_send(bytes);
}

task<> keep_moving(session peer, region local, remote_region remote, bool reading) {
  for (;;) {
    task<> next = reading ? peer.async_read(remote, local) : peer.async_write(local, remote);
    co_await std::move(next);
  }
}

task<> keep_adding(session peer, remote_region word) {
  for (;;) co_await peer.async_fetch_add(word, 1);
}

/// Strikes one peer in the middle of every kind of operation, while another carries on.
void check_loss(const std::function<void(remote_peer&)>& strike, const std::string& victim_host = host()) {
  const auto timeout = patient(1s);
  remote_peer victim(victim_host);
  remote_peer bystander;
  asio::io_context io{1};
  const cofab::runtime runtime(io, {.peer_timeout = timeout});
  run(io, [&]() -> task<> {
    co_await bystander.dial(runtime);
    bool stop = false;
    const pending carrying_on = spawn(runtime, keep_echoing(bystander.link, stop));
    const region local = runtime.allocate(exposed_size());
    fill(local.bytes(), peer_seed);  // It is written to the victim, who passes it on to `lent`.
    // Apart from the others, whose end its revocation would otherwise bring about.
    const cofab::runtime lender(io, runtime.settings());
    const region lent = lender.allocate(exposed_size(), access::remote_write);
    std::vector<pending> struck(3);
    co_await victim.dial(lender);
    victim.link.async_receive(struck[0].token());
    co_await victim.link.lane(1).async_send(lent.remote().encode());
    co_await victim.dial(runtime);
    victim.link.lane(2).async_send(local.bytes(), asio::detached);  // A peer that is itself stalled takes one in.
    victim.link.lane(2).async_send(local.bytes(), struck[1].token());
    const session closing = victim.link;
    for (int kind = 0; kind < 5; ++kind) {
      co_await victim.dial(runtime);
      if (kind == 0) struck.push_back(spawn(runtime, keep_sending(victim.link, local.bytes())));
      if (kind == 1) struck.push_back(spawn(runtime, keep_flooding(victim.link)));
      if (kind == 2 || kind == 3)
        struck.push_back(spawn(runtime, keep_moving(victim.link, local, victim.memory, kind == 3)));
      if (kind == 4) struck.push_back(spawn(runtime, keep_adding(victim.link, victim.memory)));
    }
    const std::function<bool()> under_way = [&] {
      return victim.link.stats().frames_sent > 5 && !all_zero(lent.bytes());
    };
    co_await until(runtime, under_way);

    strike(victim);
    const auto began = std::chrono::steady_clock::now();
    closing.async_close(struck[2].token());
    co_await lent.async_revoke();
    for (std::size_t index = 0; index < struck.size(); ++index) {
      const std::error_code result = co_await struck[index].result();
      CAPTURE(index);
      // A close also has a limit of its own, which may come first.
      CHECK_MESSAGE((result == errc::peer_lost || (result == errc::timed_out && (index == 1 || index == 2))),
                    result.message());
    }
    CHECK(std::chrono::steady_clock::now() - began < 3 * timeout);  // The simulation holds the exact bound.
    victim.link = {};
    stop = true;
    CHECK(co_await carrying_on.result() == success);
    co_await bystander.link.async_close();
  });
}

bool succeeds(const std::vector<std::string>& command) { return run_program(command).status == 0; }

}  // namespace

TEST_CASE("a killed peer ends every operation, and disturbs no other") {
  check_loss([](remote_peer& victim) { victim.program.signal(SIGKILL); });
}

TEST_CASE("a stopped peer ends every operation, and disturbs no other") {
  check_loss([](remote_peer& victim) { victim.program.stop(); });
}

TEST_CASE("a peer cut off silently ends every operation, and disturbs no other") {
  SKIP_UNLESS(!on_ring(), "shared memory has no network to cut");
  SKIP_UNLESS(provider() != "efa", "no IP filter sees its packets");
  if (!in_own_network()) return;
  bool over_tcp = false;
  stage probe;
  probe.run_connected([&](session a, session /*b*/) -> task<> {
    over_tcp = !a.provider().starts_with("verbs") || traits_of(a).write_needs_fence;
    co_return;
  });
  SKIP_UNLESS(over_tcp, "Soft-RoCE loops traffic back before any filter sees it");
  // A connectionless endpoint has a port of its own, so there the victim gets an address of its own.
  const auto cut = [](remote_peer& victim) {
    const std::string port = victim.address.substr(victim.address.rfind(':') + 1);
    const std::string rules = connectionless() ? "ip daddr 127.0.0.2 drop; ip saddr 127.0.0.2 drop;"
                                               : "tcp dport " + port + " drop; tcp sport " + port + " drop;";
    REQUIRE(succeeds({"nft", "table ip cut { chain in { type filter hook input priority 0; " + rules + " }; }"}));
  };
  check_loss(cut, connectionless() ? "127.0.0.2" : host());
  CHECK(succeeds({"nft", "delete table ip cut"}));
}

namespace {

void check_stuck_sessions() {
  remote_peer victim;
  remote_peer bystander;
  stage s({.peer_timeout = 1h});
  s.run([&]() -> task<> {
    co_await bystander.dial(s.client);
    const region local = s.client.allocate(exposed_size());
    std::vector<session> stuck(scaled(140, 4));  // Enough to fill a shared endpoint's queue.
    for (session& next : stuck) {
      co_await victim.dial(s.client);
      next = std::move(victim.link);
    }
    victim.program.stop();
    const std::vector<pending> writes(stuck.size());
    for (std::size_t index = 0; index < stuck.size(); ++index)
      stuck[index].async_write(local, victim.memory, writes[index].token());
    for (int round = 0; round < 3; ++round)
      co_await bystander.link.async_write(local, bystander.memory, within(patient(20s)));

    for (const session& next : stuck) next.abort();
    for (const pending& write : writes) {
      const std::error_code result = co_await write.result();
      CHECK((result == errc::closed || (!result && !traits_of(stuck.front()).target_moves_data)));  // A NIC answers.
    }
    co_await check_echo(bystander.link);
    co_await bystander.dial(s.client);
    co_await bystander.link.async_write(local, bystander.memory, within(patient(20s)));
    bystander.link = {};
  });
}

}  // namespace

TEST_CASE("many sessions stuck on a stopped peer hold up no other, then or afterwards") { check_stuck_sessions(); }

TEST_CASE("many sessions stuck on a stopped peer hold up no other on a scalable endpoint") {
  SKIP_UNLESS(one_stream(), "once is enough");
  const scoped_variable small_queue("COFAB_PROVIDER", "sockets");
  const scoped_variable never_replaced("COFAB_ENDPOINTS", "scalable");
  check_stuck_sessions();
}

TEST_CASE("a canary survives a stopped peer that resumes in the middle of a transfer") {
  enum class ending : std::uint8_t { revoke, abort, close, read_timeout };
  remote_peer peer;
  asio::io_context io{1};
  const cofab::runtime runtime(io, {.peer_timeout = patient(400ms)});
  for (const ending how : {ending::revoke, ending::abort, ending::close, ending::read_timeout}) {
    CAPTURE(static_cast<int>(how));
    run(io, [&]() -> task<> {
      co_await peer.dial(runtime);
      co_await warm_rail(runtime, peer.link, peer.memory);
      const region memory = runtime.allocate(exposed_size(), access::remote_write);
      const pending reading;
      if (how == ending::read_timeout) {
        const std::vector<cofab::transfer> batch(4096, cofab::transfer(memory, peer.memory));
        peer.link.async_read_batch(batch, reading.token());
      } else {
        co_await peer.link.lane(1).async_send(memory.remote().encode());
      }
      const std::function<bool()> under_way = [&] { return !all_zero(memory.bytes().last(8)); };
      co_await until(runtime, under_way);
      peer.program.stop();

      if (how == ending::revoke) co_await memory.async_revoke();
      if (how == ending::abort) peer.link.abort();
      if (how == ending::close) CHECK(co_await error_of(peer.link.async_close(within(10ms))) == errc::timed_out);
      if (how == ending::read_timeout) {
        reading.cancel();
        CHECK(co_await reading.result() == aborted);
      }
      fill(memory.bytes(), canary);
      peer.program.resume();

      // By the time that a new session has moved this much, the old one has had every chance.
      const session old = peer.link;
      co_await peer.dial(runtime);
      const region copy = runtime.allocate(exposed_size());
      co_await peer.link.async_read(peer.memory, copy);
      CHECK(holds(copy.bytes(), peer_seed));
      co_await check_echo(peer.link);
      CHECK(holds(memory.bytes(), canary));
      peer.link = {};
    });
  }
}

TEST_CASE("atomics from contending processes lose no update") {
  stage s;
  s.run([&]() -> task<> {
    const std::size_t each = scaled(500, 40);
    const region words = s.server.allocate(16, access::remote_read_write);
    const cofab::listener listener = s.server.listen(any_port());
    const std::vector<std::string> arguments{listener.address(), std::to_string(each)};
    std::deque<process> contenders;
    std::array<session, 3> peers;
    for (int count = 0; count < 3; ++count) contenders.emplace_back(process::in_role("contender", arguments));
    for (session& peer : peers) peer = co_await listener.async_accept();
    for (const session& peer : peers) co_await peer.async_send(words.remote().encode());
    for (const session& peer : peers) CHECK(co_await error_of(peer.async_receive()) == eof);
    for (const session& peer : peers) co_await peer.async_close();
    for (process& contender : contenders) CHECK(contender.wait() == 0);
    std::array<std::uint64_t, 2> totals{};
    std::memcpy(totals.data(), words.bytes().data(), words.size());
    CHECK(totals[0] == 3 * each);
    CHECK(totals[1] == 3 * each);
  });
}

TEST_CASE("a fork during a transfer harms neither it nor the close") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const region source = s.client.allocate(4 * MiB);
    const region target = s.server.allocate(source.size(), access::remote_write);
    fill(source.bytes(), 1);
    const pending writing;
    a.async_write(source, target.remote(), writing.token());
    const pid_t child = ::fork();
    if (child == 0) {
      ::alarm(60);
      ::pause();
    }
    CHECK(co_await writing.result() == success);
    CHECK(holds(target.bytes(), 1));
    fill(source.bytes(), 2);  // If the pages were now shared with the child, the NIC would keep the old ones.
    co_await a.async_write(source, target.remote());
    CHECK(holds(target.bytes(), 2));
    a.abort();
    CHECK(co_await error_of(b.async_receive(within(5s))) == errc::peer_lost);
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);
  });
}

TEST_CASE("an unprivileged user with 8 MiB of memlock sends and receives 64 MiB") {
  SKIP_UNLESS(provider() != "verbs;ofi_rxm", "rxm itself locks more than that");
  stage s;
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const std::vector<std::string> arguments(1, listener.address());
    process user(process::in_role("unprivileged", arguments));
    const std::string registering = user.read_line();
    const session peer = co_await listener.async_accept(within(patient(10s)));
    if (traits_of(peer).registers_local_memory)
      CHECK_MESSAGE(contains(registering, "memlock limit is 8388608"), registering);
    const cofab::message got = co_await peer.async_receive();
    CHECK((got.size() == 64 * MiB && holds(got.bytes(), 1)));
    const std::vector<std::byte> bytes = pattern(64 * MiB, 2);
    co_await peer.async_send(bytes);
    co_await peer.async_close();
    CHECK(user.read_line() == "intact");
  });
}

TEST_CASE("a signal ends a program as it would without libfabric") {
  remote_peer peer;
  peer.program.signal(SIGTERM);
  CHECK(peer.program.wait() == 128 + SIGTERM);
}

TEST_CASE("a process on another libfabric is talked to, or refused with a reason") {
  SKIP_UNLESS(std::filesystem::exists(variable("LD_LIBRARY_PATH") + "/libfabric.so.1"),
              "needs a second libfabric, in LD_LIBRARY_PATH");
  const scoped_variable system_library("LD_LIBRARY_PATH", "");
  const scoped_variable as_1_17_needs("FI_EFA_ENABLE_SHM_TRANSFER", "0");
  remote_peer older;
  if (connectionless() && !contains(provider(), "ofi_rxm") && provider() != "efa") {
    stage s;
    return s.run([&]() -> task<> { CHECK(co_await error_of(older.dial(s.client)) == errc::connection_refused); });
  }
  for (const bool native : {false, true}) {
    stage s({.native_atomics = native});
    s.run([&]() -> task<> {
      co_await older.dial(s.client);
      const session link = std::move(older.link);
      const region local = s.client.allocate(exposed_size());
      co_await link.async_read(older.memory, local);
      CHECK(holds(local.bytes(), peer_seed));
      co_await link.async_write(local, older.memory);
      co_await link.async_send(local.bytes());
      CHECK(holds((co_await link.async_receive()).bytes(), peer_seed));
      co_await link.async_fetch_add(older.memory, 0);

      const cofab::listener listener = s.server.listen(any_port());
      const std::vector<std::string> arguments{listener.address(), "1"};
      process contender(process::in_role("contender", arguments), true);
      const session dialled_us = co_await listener.async_accept();
      const region words = s.server.allocate(16, access::remote_read_write);
      co_await dialled_us.async_send(words.remote().encode());
      co_await error_of(dialled_us.async_receive());
      co_await error_of(dialled_us.async_close());
      const bool refused = native && traits_of(dialled_us).native_atomics;
      CHECK(contains(contender.read_all(), "native_atomics=false") == refused);
      CHECK(all_zero(words.bytes()) == refused);
    });
  }
}
