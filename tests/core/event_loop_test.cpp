// The two ways in which the loop waits, and the choice between them.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <deque>
#include <iostream>
#include <thread>

#include "loop/poll_uring.hpp"
#include "loop/service.hpp"
#include "support/process.hpp"
#include "support/stage.hpp"

using namespace test;
using cofab::event_loop_kind;
using cofab::detail::unique_fd;

namespace {

bool deny_call(std::uint32_t number) {
  std::array<sock_filter, 4> program{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{program.size(), program.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

task<> talk_and_say_how(stage& s) {
  const session_pair ends = co_await connect(s.client, s.server);
  co_await round_trip(ends.dialled, ends.accepted);
  std::cout << "talked on " << s.client.stats().event_loop << '\n';
}

const role without_io_uring("without-io_uring", [](const std::vector<std::string>& call) {
  if (!deny_call(call.at(0) == "setup" ? SYS_io_uring_setup : SYS_io_uring_enter)) return 1;
  std::cout << refusal_of([] { const stage forced({.event_loop = event_loop_kind::io_uring}); }).text << '\n';
  stage s({.spin = 0us});
  asio::co_spawn(s.io, talk_and_say_how(s), asio::detached);
  s.io.run();
  return s.client.settings().event_loop == event_loop_kind::epoll ? 0 : 2;
});

std::vector<event_loop_kind> allowed_event_loops() {
  if (cofab::detail::poll_uring::try_kernel() != 0) return {event_loop_kind::epoll};
  return {event_loop_kind::io_uring, event_loop_kind::epoll};
}

/// Waits until its descriptor has been readable once.
class one_wait final : public cofab::detail::poller {
 public:
  one_wait(cofab::detail::loop& on, unique_fd awaited) : poller(on, {}), file(std::move(awaited)) { watch(file.get()); }
  ~one_wait() override { unwatch(); }

  unique_fd file;
  bool woken = false;

 private:
  void on_readable() noexcept override {
    woken = true;
    wake();
  }
  bool poll() override {
    if (woken) unwatch();
    return false;
  }
  bool may_sleep() override { return true; }
};

}  // namespace

TEST_CASE("where io_uring is denied the same program runs on epoll, unless it asks for io_uring") {
  const scoped_variable unchosen("COFAB_EVENT_LOOP", "");
  for (const std::string call : {"setup", "enter"}) {
    const outcome ran = run_program(process::in_role("without-io_uring", {call}));
    CHECK_MESSAGE(ran.status == 0, ran.output);
    CHECK_MESSAGE(contains(ran.output, "COFAB_EVENT_LOOP=epoll"), ran.output);
    CHECK_MESSAGE(contains(ran.output, "talked on epoll"), ran.output);
  }
}

TEST_CASE("the runtimes of an io_context share the event loop that the first one chose") {
  const scoped_variable unchosen("COFAB_EVENT_LOOP", "");
  CHECK(stage().client.settings().event_loop == allowed_event_loops().front());
  for (const event_loop_kind kind : allowed_event_loops()) {
    const bool is_epoll = kind == event_loop_kind::epoll;
    stage s({.event_loop = kind}, {});
    CHECK(s.server.settings().event_loop == kind);
    CHECK(s.server.stats().event_loop == (is_epoll ? "epoll" : "io_uring"));
    const event_loop_kind other = is_epoll ? event_loop_kind::io_uring : event_loop_kind::epoll;
    CHECK(refusal_of([&] { const cofab::runtime third(s.io, {.event_loop = other}); }).code == errc::invalid_option);
    CHECK(cofab::runtime_group(2, {.event_loop = kind})[1].settings().event_loop == kind);
  }
}

TEST_CASE("many descriptors that are ready at once all wake, though the thread that armed them has ended") {
  for (const event_loop_kind kind : allowed_event_loops()) {
    asio::io_context io{1};
    const auto owner = cofab::detail::loop_for(io, nullptr, kind);
    std::deque<one_wait> waits;
    while (waits.size() < 400) waits.emplace_back(*owner, unique_fd(::eventfd(0, EFD_CLOEXEC)));
    std::thread([&io] { io.poll(); }).join();
    for (const one_wait& next : waits) ::eventfd_write(next.file.get(), 1);
    io.run_for(60s);
    CHECK(io.stopped());
    CHECK(std::ranges::all_of(waits, &one_wait::woken));
  }
}

TEST_CASE("a descriptor that was waited for closes at once, and leaves the io_context no work") {
  for (const event_loop_kind kind : allowed_event_loops()) {
    asio::io_context io{1};
    const auto owner = cofab::detail::loop_for(io, nullptr, kind);
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
    const unique_fd other(ends[0]);
    {
      const one_wait wait(*owner, unique_fd(ends[1]));
      io.poll();
      CHECK(!io.stopped());
    }
    char byte = 0;
    CHECK(::recv(other.get(), &byte, 1, MSG_DONTWAIT) == 0);
    io.run_for(60s);
    CHECK(io.stopped());
  }
}
