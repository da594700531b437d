// Very many of something, and too little memory.
#include <sys/resource.h>
#include <sys/syscall.h>

#include <deque>
#include <iostream>
#include <thread>

#include "loop/loop.hpp"
#include "loop/service.hpp"
#include "memory/registry.hpp"
#include "support/heap_counter.hpp"
#include "support/process.hpp"
#include "support/relay.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::region;
using cofab::session;

namespace {

constinit thread_local std::size_t peer_names_asked = 0;

/// Whether 8 times as many cost less than 24 times as much. If the cost is quadratic, it is 64 times.
bool grows_linearly(std::size_t many, const std::function<void(std::size_t)>& work) {
  const auto cost = [&work](std::size_t count) {
    const auto before = cpu_time();
    work(count);
    return cpu_time() - before;
  };
  const auto of_few = cost(many / 8);
  return cost(many) < 24 * of_few;
}

task<> dial_until_refused(cofab::runtime runtime, std::string address, std::size_t room) {
  std::vector<session> held;
  held.reserve(3000);
  held.push_back(co_await runtime.async_connect(address));
  rlimit limit{};
  ::getrlimit(RLIMIT_AS, &limit);
  const rlimit low{mapped_bytes() + room, limit.rlim_max};
  ::setrlimit(RLIMIT_AS, &low);
  asio_code last;
  for (int refusals = 0; refusals < 20 && held.size() < held.capacity();) {
    session next = co_await runtime.async_connect(address, asio::redirect_error(asio::use_awaitable, last));
    last ? (void)++refusals : held.push_back(std::move(next));
  }
  for (const session& next : held) next.abort();
  ::setrlimit(RLIMIT_AS, &limit);
  std::cout << last.message() << '\n';
  (co_await runtime.async_connect(address)).abort();
}

const role cramped_role("cramped", [](const std::vector<std::string>& arguments) {
  asio::io_context io{1};
  asio::co_spawn(io, dial_until_refused(cofab::runtime(io), arguments.at(0), std::stoul(arguments.at(1))),
                 [](const std::exception_ptr& failure) {
                   if (failure) std::rethrow_exception(failure);
                 });
  io.run();
  return 0;
});

}  // namespace

// Counts the calls, libfabric's too.
extern "C" int getpeername(int fd, sockaddr* addr, socklen_t* len) noexcept {
  ++peer_names_asked;
  return static_cast<int>(::syscall(SYS_getpeername, fd, addr, len));
}

TEST_CASE("a process that runs out of address space is told so, and goes on") {
  SKIP_UNLESS(!sanitized() && !emulated() && !connectionless(), "it takes thousands of sessions, and no sanitizer");
  for (const std::size_t room : {300 * KiB, 2 * MiB, 5 * MiB, 16 * MiB, 64 * MiB}) {
    CAPTURE(room);
    stage s;
    const cofab::listener listener = s.server.listen(any_port());
    const std::jthread serving([&s] { s.io.run(); });
    const outcome ran = run_program(process::in_role("cramped", {listener.address(), std::to_string(room)}));
    s.io.stop();
    CHECK(ran.status == 0);
    CHECK_MESSAGE(contains(ran.output, make_error_code(errc::out_of_resources).message()), ran.output);
  }
}

TEST_CASE("a message that there is no memory for ends its session, and is not passed over") {
  SKIP_UNLESS(!sanitized(), "the sanitizer owns the allocator");
  const std::jthread with_no_cached_blocks([] {
    stage s;
    s.run_connected([&](session a, session b) -> task<> {
      const std::vector<std::byte> bytes(5000);
      // Not awaited, so that none arrives before the allocator fails.
      a.async_send("before", asio::detached);
      a.async_send(bytes, asio::detached);
      a.async_send("after", asio::detached);
      fail_allocations_of(8 * KiB);
      CHECK((co_await b.async_receive()).text() == "before");
      CHECK(co_await error_of(b.async_receive()) == errc::out_of_resources);
      fail_allocations_of(0);
    });
  });
}

TEST_CASE("receives that wait behind a large message cost no more each as they grow in number") {
  CHECK(grows_linearly(scaled(80'000, 16'000), [](std::size_t count) {
    stage s;
    s.run_connected([&](session a, session b) -> task<> {
      a.async_send(std::vector<std::byte>(200'000), asio::detached);
      for (std::size_t sent = 0; sent < count / 8; ++sent) a.async_send("", asio::detached);
      co_await round_trip(a, b);
      for (std::size_t started = 0; started < count; ++started) b.async_receive(asio::detached);
      b.abort();
    });
  }));
}

TEST_CASE("revocations that time out together cost no more each as they grow in number") {
  SKIP_UNLESS(one_stream(), "only on tcp does a revocation wait for the peer");
  CHECK(grows_linearly(sanitized() ? 8000 : 64'000, [](std::size_t count) {
    stage s;
    s.run([&]() -> task<> {
      relayed link(s);
      co_await link.open();
      const region target = s.server.allocate(past_frames, access::remote_write);
      co_await half_a_write(s, link, target);
      const region whole = s.server.allocate(8);
      std::vector<asio::cancellation_signal> signals(count);
      std::size_t done = 0;
      for (asio::cancellation_signal& signal : signals) {
        s.server.register_memory(whole.bytes(), access::remote_read)
            .async_revoke(asio::bind_cancellation_slot(signal.slot(), [&done](std::error_code) { ++done; }));
      }
      for (asio::cancellation_signal& signal : signals) signal.emit(asio::cancellation_type::terminal);
      const std::function<bool()> all_done = [&] { return done == count; };
      co_await until(s.server, all_done);
      link.a.abort();
    });
  }));
}

TEST_CASE("thousands of heartbeats that are due together leave the io_context its turns") {
  struct heartbeat final : cofab::detail::timer, cofab::detail::deferred_work {
    heartbeat(cofab::detail::loop& on, std::size_t& steps) : timer(on), steps_(steps) { expire_at({}); }
    void on_expiry() override {
      run();
      owner().defer(*this);
    }
    void run() override {
      ++steps_;
      for (const auto end = std::chrono::steady_clock::now() + 5us; std::chrono::steady_clock::now() < end;) {
      }
    }
    std::size_t& steps_;
  };
  asio::io_context io{1};
  const auto loop = cofab::detail::loop_for(io);
  std::size_t steps = 0;
  std::deque<heartbeat> sessions;
  for (int count = 0; count < 10'000; ++count) sessions.emplace_back(*loop, steps);
  std::size_t longest_turn = 0;
  for (std::size_t before = 0; io.run_one() != 0; before = steps) longest_turn = std::max(longest_turn, steps - before);
  CHECK(steps == 20'000);
  CHECK(longest_turn < 100);
}

TEST_CASE("closing a session with a read in flight does not look at every descriptor") {
  SKIP_UNLESS(one_stream(), "only tcp has its socket looked for");
  std::vector<cofab::detail::unique_fd> others;
  while (others.size() < 600) others.emplace_back(::dup(0));
  stage s;
  s.run([&]() -> task<> {
    const region source = s.server.allocate(MiB, access::remote_read);
    std::array<session_pair, 8> all;  // They are not all on the same kind of queue.
    for (session_pair& ends : all) ends = co_await connect(s.client, s.server);
    for (const session_pair& ends : all) {
      const pending reading;
      ends.dialled.async_read(source.remote(), s.client.allocate(MiB), reading.token());
      peer_names_asked = 0;
      ends.dialled.abort();
      CHECK(peer_names_asked < 50);
      CHECK(co_await reading.result() == errc::closed);
    }
  });
}

TEST_CASE("more domains than a descriptor can name are refused when they are opened") {
  struct idle_domain final : cofab::detail::domain {
    std::unique_ptr<cofab::detail::registration> register_memory(std::span<const std::byte>,
                                                                 cofab::detail::usage) override {
      return nullptr;
    }
  };
  const auto refusal_for = [](std::size_t count) {
    const std::vector<std::shared_ptr<cofab::detail::domain>> domains(count, std::make_shared<idle_domain>());
    return refusal_of([&] { const cofab::detail::registry made(domains, {}); });
  };
  CHECK(refusal_for(255).code == success);
  CHECK(refusal_for(256).code == errc::limit_reached);
  CHECK(contains(refusal_for(256).text, "fewer threads"));
}

TEST_CASE("a large message to a peer that is closing gives eof, and a session that is not open") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    // Its own message keeps it closing until we have read that.
    b.async_send(pattern(MiB, 1), asio::detached);
    const pending closing;
    b.async_close(closing.token());
    CHECK(co_await error_of(a.async_send(pattern(MiB, 2))) == eof);
    CHECK(!a.is_open());
    CHECK(a.close_reason() == "the peer closed the session");
    CHECK(holds((co_await a.async_receive()).bytes(), 1));
    CHECK(co_await closing.result() == success);
  });
}

TEST_CASE("regions dropped in an order that leaves too many mappings are all unmapped in the end") {
  SKIP_UNLESS(one_stream() && !sanitized(), "once is enough, and a sanitizer needs mappings of its own");
  stage s;
  std::vector<region> regions(150'000);
  for (region& next : regions) next = s.server.allocate(4096);
  const std::size_t with_all = mapped_bytes();
  for (const std::size_t first : {0U, 1U}) {
    for (std::size_t index = first; index < regions.size(); index += 2) regions[index] = {};
  }
  CHECK(mapped_bytes() <= with_all - (regions.size() * 4096) + (2 * MiB));
}

TEST_CASE("spare message buffers count as pinned, and make way for a region") {
  stage s({}, {.max_pinned_bytes = 16 * MiB});
  s.run_connected([&](session a, session b) -> task<> {
    a.async_send(pattern(3 * MiB, 1), asio::detached);
    co_await b.async_receive();
    CHECK(s.server.stats().pinned_bytes >= 3 * MiB);
    const region large = s.server.allocate(14 * MiB);
    CHECK(s.server.stats().pinned_bytes < 16 * MiB);
  });
}

TEST_CASE("the buffers that a burst has left are freed while a trickle of messages goes on") {
  stage s({.peer_timeout = 1h}, {.peer_timeout = 1h});
  s.run_connected([&](session a, session b) -> task<> {
    const auto bytes = pattern(MiB, 1);
    const auto pass_one = [&] {
      a.async_send(bytes, asio::detached);
      return b.async_receive();
    };
    co_await pass_one();
    const std::uint64_t for_one = b.stats().pinned_bytes;
    std::vector<cofab::message> burst;
    while (burst.size() < 16) burst.push_back(co_await pass_one());
    burst.clear();
    CHECK(b.stats().pinned_bytes >= for_one + (15 * MiB));
    while (b.stats().pinned_bytes > for_one + (4 * MiB)) {
      co_await pass_one();
      co_await s.server.async_sleep(100ms);
    }
  });
}
