// Shared memory: who moves to it, what happens where it cannot be had, and a peer that abuses it. The whole suite also
// runs on it, with COFAB_PROVIDER=shm.
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>

#include "link/ring/ring_exchange.hpp"
#include "link/ring/ring_memory.hpp"
#include "protocol/ring.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"
#include "support/own_network.hpp"
#include "support/process.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::session;

namespace {

const cofab::options neighbourly{.same_host = true};

/// The rings that this process has mapped.
std::vector<std::span<std::byte>> mapped_rings() {
  std::vector<std::span<std::byte>> found;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (!contains(line, "memfd:cofab-ring")) continue;
    const std::size_t start = std::stoul(line, nullptr, 16);
    found.emplace_back(reinterpret_cast<std::byte*>(start),
                       std::stoul(line.substr(line.find('-') + 1), nullptr, 16) - start);
  }
  return found;
}

task<std::string> provider_between(cofab::runtime from, cofab::runtime to) {
  const session_pair ends = co_await connect(from, to);
  co_await round_trip(ends.dialled, ends.accepted);
  CHECK(ends.accepted.provider() == ends.dialled.provider());
  co_await ends.dialled.async_close();
  co_return ends.dialled.provider().substr(0, ends.dialled.provider().find(';'));
}

task<> visit(cofab::runtime runtime, std::string address) {
  const session peer = co_await runtime.async_connect(address);
  co_await peer.async_send(peer.provider());
  co_await peer.async_close();
}

const role visitor_role("visitor", [](const std::vector<std::string>& arguments) {
  asio::io_context io{1};
  asio::co_spawn(io, visit(cofab::runtime(io, neighbourly), arguments.at(0)), asio::detached);
  io.run();
  return 0;
});

/// If it is set, these two calls act as on a kernel with pages of that size.
thread_local std::size_t pretended_page = 0;
thread_local std::uintptr_t pretended_page_start = 0;

}  // namespace

int getpagesize() noexcept { return static_cast<int>(pretended_page != 0 ? pretended_page : ::getauxval(AT_PAGESZ)); }

int madvise(void* addr, std::size_t len, int advice) noexcept {
  if (pretended_page != 0 && (reinterpret_cast<std::uintptr_t>(addr) - pretended_page_start) % pretended_page != 0) {
    errno = EINVAL;
    return -1;
  }
  return static_cast<int>(::syscall(SYS_madvise, addr, len, advice));
}

TEST_CASE("a ring grows and shrinks on pages of any size") {
  using cofab::detail::ring_memory;
  const stage s;
  cofab::detail::registry& limits = *cofab::detail::internals::core(s.client)->memory();
  for (const std::size_t page : {4 * KiB, 16 * KiB, 64 * KiB}) {
    if (page < ::getauxval(AT_PAGESZ)) continue;
    CAPTURE(page);
    const cofab::detail::unique_fd file = ring_memory::create_file();
    const auto resident = [&file] {
      struct stat status{};
      ::fstat(file.get(), &status);
      return static_cast<std::size_t>(status.st_blocks) * 512;
    };
    pretended_page = page;
    ring_memory memory(file, cofab::detail::protocol::role::acceptor, limits);
    pretended_page_start = reinterpret_cast<std::uintptr_t>(memory.outgoing());
    const std::size_t least = memory.backed();
    CHECK(least == std::max(32 * KiB, page));
    for (const std::size_t size : {128 * KiB, 512 * KiB}) {
      CHECK(memory.back(size));
      CHECK(resident() == least + size);
    }
    memory.shrink();
    CHECK(memory.backed() == least);
    CHECK(resident() == 2 * least);
    pretended_page = 0;
  }
}

TEST_CASE("peers on one host share memory by themselves, unless either says otherwise") {
  SKIP_UNLESS(one_stream(), "it names its providers, so once with the default is enough");
  const scoped_variable no_provider("COFAB_PROVIDER", "");
  const scoped_variable by_default("COFAB_SAME_HOST", "");
  stage s({.secret = "sesame"});
  const auto runtime_with = [&s](cofab::options settings) {
    settings.secret = "sesame";
    return cofab::runtime(s.io, settings);
  };
  const cofab::runtime only_ring = runtime_with({.provider = "shm"});
  const std::array elsewhere{runtime_with({.provider = "tcp"}), runtime_with({.same_host = false})};
  const cofab::runtime stranger(s.io);
  s.run([&]() -> task<> {
    CHECK(co_await provider_between(s.client, s.server) == "shm");
    CHECK(co_await provider_between(only_ring, s.server) == "shm");
    CHECK(co_await provider_between(s.client, only_ring) == "shm");
    CHECK(co_await error_of(connect(stranger, s.server)) == errc::not_admitted);
    for (const cofab::runtime& other : elsewhere) {
      CHECK(co_await provider_between(other, s.server) == "tcp");
      CHECK(co_await provider_between(s.client, other) == "tcp");
      CHECK(co_await error_of(connect(other, only_ring)) == errc::incompatible_peer);
      CHECK(co_await error_of(connect(only_ring, other)) == errc::incompatible_peer);
    }
  });
  CHECK(mapped_rings().empty());
  CHECK(contains(refusal_of([&] { runtime_with({.provider = "shm", .same_host = false}); }).text, "same_host"));
}

TEST_CASE("one listener serves neighbours and other peers together, with one descriptor") {
  SKIP_UNLESS(!on_ring(), "the provider shm serves only neighbours");
  stage s(neighbourly);
  const std::array clients{s.client, cofab::runtime(s.io, {.same_host = false})};
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const cofab::region words = s.server.allocate(MiB, access::remote_read_write);
    std::vector<session> held;
    for (const cofab::runtime& client : clients) {
      const session peer = co_await client.async_connect(listener.address());
      CHECK((peer.provider() == "shm") == held.empty());
      CHECK(co_await peer.async_fetch_add(words.remote(), 1) == held.size());
      const cofab::region source = client.allocate(MiB - 8);
      fill(source.bytes(), held.size());
      co_await peer.async_write(source, words.remote().slice(8, source.size()));
      CHECK(holds(words.bytes().subspan(8), held.size()));
      held.push_back(peer);
    }
  });
}

TEST_CASE("a peer in another network namespace is no neighbour, and one with no /dev/shm is") {
  SKIP_UNLESS(one_stream(), "once is enough");
  if (!in_own_network()) return;
  const std::string self = process::in_role("").front();
  const std::string far_away =
      "ip link add far type veth peer name near netns $0 && ip address add 198.18.0.2/30 dev far && "
      "ip link set far up && nsenter -t $0 -n sh -c 'ip address add 198.18.0.1/30 dev near && "
      "ip link set near up' && exec $1 --role visitor 198.18.0.1:$2";
  const std::string cramped = "mount -t tmpfs -o ro none /dev/shm && exec $1 --role visitor 127.0.0.1:$2";
  stage s(neighbourly);
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen("0.0.0.0:0");
    const std::string port = listener.address().substr(listener.address().rfind(':') + 1);
    for (const bool near : {false, true}) {
      const std::vector<std::string> command{"unshare",
                                             near ? "--mount" : "--net",
                                             "sh",
                                             "-c",
                                             near ? cramped : far_away,
                                             std::to_string(::getpid()),
                                             self,
                                             port};
      const process visitor(command);
      const session peer = co_await listener.async_accept(cofab::within(20s));
      CHECK((co_await peer.async_receive()).text() == (near ? "shm" : "tcp"));
      co_await peer.async_wait_closed();
    }
  });
}

TEST_CASE("where a ring cannot be set up, the session stays where it was") {
  SKIP_UNLESS(one_stream() && !sanitized(), "once is enough, and the sanitizer needs descriptors of its own");
  stage s(neighbourly);
  const cofab::runtime cramped(s.io, {.max_pinned_bytes = 40 * KiB, .same_host = true});
  const cofab::runtime only_ring(s.io, {.provider = "shm"});
  s.run([&]() -> task<> {
    CHECK(co_await provider_between(cramped, s.server) == "tcp");
    CHECK(co_await provider_between(s.client, cramped) == "tcp");
    CHECK(co_await error_of(connect(only_ring, cramped)) == errc::peer_busy);

    rlimit before{};
    ::getrlimit(RLIMIT_FSIZE, &before);
    const rlimit small{64 * KiB, before.rlim_max};
    const session_pair anchor = co_await connect(cramped, s.server);  // Nothing is printed under the limit.
    ::setrlimit(RLIMIT_FSIZE, &small);
    const session_pair limited = co_await connect(s.client, s.server);
    ::setrlimit(RLIMIT_FSIZE, &before);
    CHECK(limited.dialled.provider() == "tcp");

    // Descriptors come back one at a time, so that every step meets the limit.
    const cofab::listener listener = s.server.listen(any_port());
    ::getrlimit(RLIMIT_NOFILE, &before);
    const rlimit low{open_descriptors() + 64, before.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &low);
    std::vector<cofab::detail::unique_fd> hoard;
    while (hoard.emplace_back(::dup(0))) {
    }
    std::string reached;
    for (; !hoard.empty() && !reached.ends_with("shm"); hoard.pop_back()) {
      const pending dialling;
      s.client.async_connect(listener.address(), cofab::within(200ms, dialling.token()));
      if (co_await dialling.result()) continue;
      const session accepted = co_await listener.async_accept();
      co_await round_trip(dialling.session(), accepted);
      co_await accepted.async_close();
      co_await dialling.session().async_wait_closed();
      reached += accepted.provider();
    }
    ::setrlimit(RLIMIT_NOFILE, &before);
    CHECK_MESSAGE((reached.starts_with("tcp") && reached.ends_with("shm")), reached);
  });
}

TEST_CASE("a ring is taken only from the peer that was invited, and only if it is sealed") {
  using namespace cofab::detail;
  ring_invitation invitation;
  protocol::ring_invitation guessed = invitation.terms();
  guessed.secret = {};
  const unique_fd file = ring_memory::create_file();
  const unique_fd silent = call_neighbour(guessed);
  const unique_fd impostor = call_neighbour(guessed);
  pass_ring(impostor.get(), file, guessed);
  CHECK(refusal_of([&] { invitation.collect(); }).code == errc::incompatible_peer);

  const unique_fd unsealed(::memfd_create("unsealed", MFD_CLOEXEC));
  REQUIRE(::ftruncate(unsealed.get(), 2 * protocol::ring_control::memory_size) == 0);
  const unique_fd ahead = call_neighbour(guessed);
  const unique_fd invited = call_neighbour(invitation.terms());
  pass_ring(invited.get(), unsealed, invitation.terms());
  const passed_ring passed = invitation.collect();
  registry limits({}, {});
  CHECK(contains(refusal_of([&] { ring_memory(passed.file, protocol::role::dialler, limits); }).text, "not sealed"));
  CHECK(::ftruncate(file.get(), 0) != 0);
}

TEST_CASE("a peer that scribbles over a ring costs its own session and no other") {
  stage s({.peer_timeout = patient(200ms), .same_host = true});
  s.run_connected([&](session bystander, session its_peer) -> task<> {
    const std::vector<std::span<std::byte>> others = mapped_rings();
    const cofab::region exposed = s.server.allocate(4096, access::remote_read);
    std::mt19937_64 chance(1);  // NOLINT(cert-*): the same every run
    for (std::size_t round = 0; round < scaled(12, 3); ++round) {
      const session_pair ends = co_await connect(s.client, s.server);
      std::vector<std::span<std::byte>> rings = mapped_rings();
      std::erase_if(
          rings, [&](auto ring) { return std::ranges::count(others, ring.data(), &std::span<std::byte>::data) != 0; });
      REQUIRE(!rings.empty());
      const std::span words(reinterpret_cast<std::uint64_t*>(rings.front().data()), rings.front().size() / 8);
      while (ends.dialled.is_open() && ends.accepted.is_open()) {
        for (const session& end : {ends.dialled, ends.accepted}) {
          while (end.try_receive() || (chance() % 8 != 0 && end.try_send(exposed.bytes().first(chance() % 4096)))) {
          }
        }
        // Any word, what looks like an entry's, or a small number; in the part that is in use.
        for (int count = 0; count < 64; ++count) {
          const std::uint64_t value = round % 3 == 0 ? chance() : ((chance() % 3) << 32U) | (chance() % 40'000);
          words[(chance() % 2 * words.size() / 2) + (chance() % 512 * (round % 2 == 0 ? 8 : 1))] = value;
        }
        co_await round_trip(bystander, its_peer);
      }
      ends.dialled.abort();
      ends.accepted.abort();
    }
    CHECK(all_zero(exposed.bytes()));
  });
}

TEST_CASE("killed neighbours leave no file, no mapping and no descriptor") {
  SKIP_UNLESS(one_stream() || on_ring(), "once is enough");
  // Other programs' files come and go there.
  const auto files = [] {
    return std::ranges::count_if(std::filesystem::directory_iterator("/dev/shm"),
                                 [](const auto& entry) { return contains(entry.path().string(), "cofab"); });
  };
  const auto files_before = files();
  stage s(neighbourly);
  std::size_t descriptors = 0;
  for (int round = 0; round < 8; ++round) {
    if (round == 1) descriptors = open_descriptors();
    s.run([&]() -> task<> {
      const cofab::listener listener = s.server.listen(any_port());
      const std::vector<std::string> arguments(1, listener.address());
      const process visitor(process::in_role("visitor", arguments));
      // Each is killed at a later step of the move.
      while (s.server.stats().sessions == 0 || (round > 1 && mapped_rings().empty())) co_await s.server.async_sleep(0s);
      for (int turn = 2; turn < round; ++turn) co_await s.server.async_sleep(0s);
    });
  }
  CHECK(files() == files_before);
  CHECK(mapped_rings().empty());
  CHECK(open_descriptors() == descriptors);
}
