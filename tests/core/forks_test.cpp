// Processes that fork, become daemons or change their user while they have a runtime.
#include <grp.h>
#include <sys/wait.h>

#include <csignal>
#include <future>
#include <iostream>
#include <latch>
#include <thread>

#include "support/process.hpp"
#include "support/stage.hpp"

using namespace test;

namespace {

/// What a static runtime's program has.
struct service {
  stage both{{.peer_timeout = 1h}};  // Only a wake-up that was not lost can end a wait.
  cofab::listener listener = both.server.listen(any_port());
  cofab::region exposed = both.server.allocate(past_frames, access::remote_read);
  session_pair ends;
};

service& lasting() {
  static service only;
  return only;
}

task<> check_service(service& of) {
  const cofab::region copy = of.both.client.allocate(past_frames);
  co_await round_trip(of.ends.dialled, of.ends.accepted);
  co_await of.ends.dialled.async_read(of.exposed.remote(), copy);
  const cofab::session later = co_await of.both.client.async_connect(of.listener.address());
  const cofab::session accepted = co_await of.listener.async_accept();
  co_await round_trip(later, accepted);
  const bool stray_message = of.ends.accepted.try_receive().has_value();
  if (!holds(copy.bytes(), 1) || stray_message) throw std::runtime_error("the child has changed something");
}

void run_to_end(asio::io_context& io, task<> body) {
  io.restart();
  asio::co_spawn(io, std::move(body), [&io](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
    io.stop();
  });
  io.run();
}

bool is_refused(const std::function<void()>& call) {
  const refusal how = refusal_of(call);
  return how.code == errc::process_changed && contains(how.text, "forked");
}

task<> talk_on(stage& own, std::string address) {
  const session_pair ends = co_await connect(own.client, own.server, address);
  co_await round_trip(ends.dialled, ends.accepted);
}

/// Returns whether it went as it should.
bool act_as_child(const std::string& deed, service& of) {
  if (deed == "close") {
    of.ends.dialled.abort();
    of.listener.close();
    of.ends = {};
    of.exposed = {};
  } else if (deed == "use") {
    return !of.ends.dialled.try_send("stray") &&
           is_refused([&] { of.ends.dialled.async_send("stray", asio::detached); }) &&
           is_refused([&] { (void)of.both.server.listen(any_port()); }) &&
           is_refused([&] { (void)of.both.server.allocate(1); }) &&
           is_refused([&] { const cofab::runtime another(of.both.io); });
  } else if (deed == "run") {
    of.both.io.restart();
    return is_refused([&] { of.both.io.run(); }) && is_refused([&] { of.both.io.run(); });
  } else if (deed == "set a timer") {
    asio::steady_timer own(of.both.io, 1min);
    own.async_wait(asio::detached);
    of.both.io.restart();
    return is_refused([&] { of.both.io.run(); });
  } else if (deed == "start afresh") {
    if (provider() == "verbs") return is_refused([] { const stage own; });
    stage own;
    run_to_end(own.io, talk_on(own, "127.0.0.1:0"));
  }
  return true;
}

bool ends_well(pid_t child) {
  int status = -1;
  return ::waitpid(child, &status, 0) == child && status == 0;
}

task<> open_service(service& of) {
  fill(of.exposed.bytes(), 1);
  of.ends = co_await connect(of.both.client, of.both.server);
  co_await check_service(of);
  co_await of.both.client.async_sleep(5ms);  // So that the waits are with the kernel.
}

task<> fork_in_handler(service& of, pid_t& child) {
  co_await of.ends.dialled.async_send("once");  // It is sent at the end of the turn.
  child = ::fork();
  if (child != 0 && !ends_well(child)) throw std::runtime_error("the child was not told");
  co_await of.ends.accepted.async_receive();
}

// NOLINTBEGIN(concurrency-mt-unsafe): it is what `exit` does that is under test
const role forking("forking", [](const std::vector<std::string>& deed) {
  service& of = lasting();
  run_to_end(of.both.io, open_service(of));
  pid_t child = -1;
  if (deed.at(0) == "go on in a handler") {
    const bool refused = is_refused([&] { run_to_end(of.both.io, fork_in_handler(of, child)); });
    if (child == 0) std::exit(refused ? 0 : 1);
  } else {
    child = ::fork();
    if (child == 0) std::exit(act_as_child(deed.at(0), of) ? 0 : 1);
    if (!ends_well(child)) return 2;
  }
  run_to_end(of.both.io, check_service(of));
  return 0;
});

task<> answer_one(cofab::listener listener) {
  const cofab::session client = co_await listener.async_accept();
  co_await client.async_send("from the daemon");
  co_await client.async_close();
}

// The argument says what the parent does.
const role daemon_role("daemon", [](const std::vector<std::string>& parent) {
  asio::io_context io{1};
  const cofab::listener listener = cofab::runtime(io).listen(any_port());
  std::cout << listener.address() << '\n' << std::flush;
  if (const pid_t child = ::fork(); child != 0) {
    if (parent.at(0) == "returns") return 0;
    ::_exit(parent.at(0) == "exits" || ends_well(child) ? 0 : 1);
  }
  if (parent.size() > 1) io.notify_fork(asio::execution_context::fork_child);
  ::alarm(60);
  asio::signal_set signals(io, SIGUSR1);  // Its wait begins before the child has taken the loop over.
  signals.async_wait([&](const asio_code& /*result*/, int /*signal*/) {
    asio::co_spawn(io, answer_one(listener), [&io](const std::exception_ptr& /*failure*/) { io.stop(); });
  });
  (void)std::raise(SIGUSR1);
  std::cout << refusal_of([&] { io.run(); }).text << "\nended\n";
  return 0;
});

// Before anything has run, the child drops a wait of Asio's own and a group.
const role early_fork("early-fork", [](const std::vector<std::string>& /*arguments*/) {
  stage s;
  cofab::runtime_group group(2);
  asio::signal_set signals(s.io, SIGUSR1);
  signals.async_wait(asio::detached);
  const pid_t child = ::fork();
  ::alarm(60);
  if (child == 0) return is_refused([&] { group.run([](std::size_t /*index*/) -> task<> { co_return; }); }) ? 0 : 1;
  if (!ends_well(child)) return 2;
  run_to_end(s.io, talk_on(s, any_port()));
  return 0;
});

// Another thread runs the io_context, and has little to do when the fork comes.
const role fork_beside_runner("fork-beside-runner", [](const std::vector<std::string>& /*arguments*/) {
  service& of = lasting();
  run_to_end(of.both.io, open_service(of));
  of.both.io.restart();
  std::thread runner([&of] { of.both.io.run(); });
  ::alarm(120);
  bool refused = true;
  for (int forks = 0; forks < 20; ++forks) {
    std::future<void> checked = asio::co_spawn(of.both.io, check_service(of), asio::use_future);
    checked.get();
    const pid_t child = ::fork();
    if (child == 0) {
      ::alarm(60);
      ::_exit(is_refused([&] { of.both.io.run(); }) ? 0 : 1);
    }
    refused &= ends_well(child);
  }
  of.both.io.stop();
  runner.join();
  return refused ? 0 : 2;
});

// A line of the log comes from inside the making of a runtime, so the sink holds a thread there.
const role fork_while_opening("fork-while-opening", [](const std::vector<std::string>& /*arguments*/) {
  const scoped_variable logged("COFAB_LOG", "debug");
  std::latch inside(1);
  std::latch forked(1);
  cofab::set_log_sink([&](cofab::log_level /*level*/, std::string_view line) {
    if (!contains(line, "looking for NICs") || inside.try_wait()) return;
    inside.count_down();
    forked.wait();
  });
  std::thread opening([] { const stage own; });
  inside.wait();
  const pid_t child = ::fork();
  ::alarm(60);
  if (child == 0) ::_exit(is_refused([] { const stage own; }) ? 0 : 1);
  forked.count_down();
  opening.join();
  cofab::set_log_sink({});
  return ends_well(child) ? 0 : 2;
});
// NOLINTEND(concurrency-mt-unsafe)

task<> report_accept(cofab::listener listener) {
  std::cout << (co_await error_of(answer_one(listener))).message() << '\n';
}

const role dropping("dropping-privileges", [](const std::vector<std::string>& /*arguments*/) {
  asio::io_context io{1};
  const cofab::listener listener = cofab::runtime(io).listen(any_port());
  constexpr uid_t nobody = 65'534;
  if (::setgroups(0, nullptr) != 0 || ::setgid(nobody) != 0 || ::setuid(nobody) != 0) return 2;
  ::alarm(60);
  std::cout << listener.address() << '\n';
  run_to_end(io, report_accept(listener));
  return 0;
});

void hear_from(const std::string& address) {
  stage s;
  s.run([&]() -> task<> {
    const cofab::session server = co_await s.client.async_connect(address);
    CHECK((co_await server.async_receive()).text() == "from the daemon");
    co_await server.async_close();
  });
}

}  // namespace

TEST_CASE("whatever a forked child does with what it inherited, its parent goes on") {
  const scoped_variable leaves_what_it_inherited("ASAN_OPTIONS", "detect_leaks=0");
  for (const std::string deed : {"exit", "close", "use", "run", "set a timer", "start afresh", "go on in a handler"}) {
    const outcome ran = run_program(process::in_role("forking", {deed}));
    CHECK_MESSAGE(ran.status == 0, deed, ": ", ran.output);
  }
  const outcome ran = run_program(process::in_role("early-fork"));
  CHECK_MESSAGE(ran.status == 0, ran.output);
}

TEST_CASE("a child that is forked while another thread runs the io_context cannot run it, and the parent goes on") {
  const outcome ran = run_program(process::in_role("fork-beside-runner"));
  CHECK_MESSAGE(ran.status == 0, ran.output);
}

TEST_CASE("a child that is forked while another thread makes a runtime is refused one") {
  const outcome ran = run_program(process::in_role("fork-while-opening"));
  CHECK_MESSAGE(ran.status == 0, ran.output);
}

TEST_CASE("a daemon takes over a listener that has not run, and a child whose parent stays is refused") {
  const scoped_variable leaves_what_it_inherited("ASAN_OPTIONS", "detect_leaks=0");
  for (const std::vector<std::string>& how :
       {std::vector<std::string>{"exits"}, {"returns"}, {"returns", "tells Asio"}}) {
    CAPTURE(how.back());
    process daemon(process::in_role("daemon", how));
    const std::string address = daemon.read_line();
    CHECK(daemon.wait() == 0);
    const bool can = one_stream() || on_ring();
    if (can) hear_from(address);
    CHECK(contains(daemon.read_all(), "forked") != can);
  }

  const outcome worker = run_program(process::in_role("daemon", {"stays"}));
  CHECK(worker.status == 0);
  CHECK_MESSAGE(contains(worker.output, "make new ones here"), worker.output);
}

TEST_CASE("a listener goes on after its process drops its privileges, or says why it cannot") {
  SKIP_UNLESS(::geteuid() == 0 && !sanitized(), "it takes root, and a sanitizer cannot inspect what is left");
  process server(process::in_role("dropping-privileges"));
  const std::string address = server.read_line();
  if (provider() != "verbs") hear_from(address);
  const std::string result = server.read_line();
  CHECK_MESSAGE(contains(result, provider() == "verbs" ? "changed its user" : "Success"), result);
  CHECK(server.wait() == 0);
}
