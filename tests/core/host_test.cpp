// cofab as a guest in someone else's process, and on hosts with many interfaces.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <future>
#include <iostream>
#include <set>

#include "loop/background_step.hpp"
#include "loop/service.hpp"
#include "mesh/launcher.hpp"
#include "mesh/own_addresses.hpp"
#include "support/process.hpp"
#include "support/stage.hpp"

using namespace test;
namespace detail = cofab::detail;
namespace files = std::filesystem;

namespace {

task<> talk(stage& s) {
  const session_pair ends = co_await connect(s.client, s.server);
  cofab::set_log_level(cofab::log_level::debug);
  const session_pair more = co_await connect(s.client, s.server);
  co_await round_trip(ends.dialled, ends.accepted);
  co_await round_trip(more.dialled, more.accepted);
}

int talk_to_end(stage& s) {
  int status = 1;
  asio::co_spawn(s.io, talk(s), [&status](const std::exception_ptr& failure) { status = failure ? 1 : 0; });
  s.io.run();
  return status;
}

const role closed_at_first("closed-at-first", [](const std::vector<std::string>& /*arguments*/) {
  for (const int standard : {0, 1, 2}) ::close(standard);
  stage s;
  for (const int standard : {0, 1, 2}) {
    if (files::read_symlink("/proc/self/fd/" + std::to_string(standard)) != "/dev/null") return 2;
  }
  return talk_to_end(s);
});

// Exits with 3 if anything was written to the socket that took standard error's number.
const role closed_later("closed-later", [](const std::vector<std::string>& /*arguments*/) {
  stage s;
  ::close(STDERR_FILENO);
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) != 0 || ends[0] != STDERR_FILENO) return 2;
  const int status = talk_to_end(s);
  char heard = 0;
  return ::read(ends[1], &heard, 1) > 0 ? 3 : status;
});

const role plain("plain", [](const std::vector<std::string>& /*arguments*/) {
  stage s;
  return talk_to_end(s);
});

const role explaining("explaining", [](const std::vector<std::string>& /*arguments*/) {
  stage s;
  asio::co_spawn(s.io, connect(s.client, s.server),
                 [](const std::exception_ptr& failure, const session_pair& /*ends*/) {
                   std::cout << (failure ? refusal_of([&] { std::rethrow_exception(failure); }).text : "connected");
                 });
  s.io.run();
  return 0;
});

const role untouched("untouched", [](const std::vector<std::string>& /*arguments*/) {
  std::ifstream file("/proc/self/environ");
  std::vector<std::string> at_start;
  for (std::string entry; std::getline(file, entry, '\0');) at_start.push_back(entry);
  const auto own = +[](int /*signal*/) {};
  const std::array signals{SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
  for (const int signal : signals) (void)std::signal(signal, own);
  stage s;
  const int status = talk_to_end(s);
  std::vector<std::string> now;
  for (char** entry = environ; *entry; ++entry) now.emplace_back(*entry);
  if (now != at_start) return 2;
  return std::ranges::all_of(signals, [own](int signal) { return std::signal(signal, SIG_DFL) == own; }) ? status : 3;
});

const role no_descriptors("no-descriptors", [](const std::vector<std::string>& /*arguments*/) {
  stage s;
  const cofab::listener listener = s.server.listen(any_port());
  const rlimit low{open_descriptors() + 16, open_descriptors() + 16};
  ::setrlimit(RLIMIT_NOFILE, &low);
  while (::dup(0) >= 0) {
  }
  std::cout << listener.address() << '\n';
  s.io.run();
  return 0;
});

std::vector<std::string> names_in(const std::vector<detail::interface_address>& addresses) {
  std::vector<std::string> names;
  std::ranges::transform(addresses, std::back_inserter(names), &detail::interface_address::name);
  return names;
}

}  // namespace

TEST_CASE("the log never goes into what took the place of a closed standard error") {
  CHECK(run_program(process::in_role("closed-at-first")).status == 0);
  CHECK(run_program(process::in_role("closed-later")).status == 0);
  CHECK(contains(run_program(process::in_role("plain")).output, "cofab debug: "));
}

TEST_CASE("a misspelt variable is refused by name, and its value is not shown") {
  for (const char* name : {"COFAB_SECRT", "COFAB_SECRETFILE", "COFAB_secret", "COFAB_PASSWORD"}) {
    const scoped_variable misspelt(name, "open sesame");
    const refusal refused = refusal_of([] { const stage s; });
    CHECK(refused.code == errc::invalid_option);
    CHECK_MESSAGE((contains(refused.text, name) && contains(refused.text, "COFAB_SECRET_FILE")), refused.text);
    CHECK(!contains(refused.text, "sesame"));
  }
}

TEST_CASE("variables that Kubernetes and build tools name after cofab are let be") {
  for (const char* name : {"COFAB_SERVICE_HOST", "COFAB_CACHE_SERVICE_PORT_RPC", "COFAB_PORT",
                           "COFAB_PORT_7471_TCP_ADDR", "COFAB_ROOT", "COFAB_DIR"}) {
    const scoped_variable foreign(name, "1");
    CHECK(refusal_of([] { const stage s; }).text == "");
  }
}

TEST_CASE("a secret that failed to load is refused by name") {
  const without_secret none;
  const temporary_file empty("");
  const std::vector<std::pair<std::string, std::string>> failures{
      {"COFAB_SECRET", ""},
      {"COFAB_SECRET", " \n"},
      {"COFAB_SECRET_FILE", ""},
      {"COFAB_SECRET_FILE", empty.path()},
      {"COFAB_SECRET_FILE", empty.path() + "-missing"},
      {"COFAB_SECRET_FILE", files::path(empty.path()).parent_path()}};
  for (const auto& [name, value] : failures) {
    const scoped_variable failed(name, value);
    const refusal refused = refusal_of([] { const stage s; });
    CHECK(refused.code == errc::invalid_option);
    CHECK_MESSAGE(contains(refused.text, name), refused.text);
    CHECK(!refusal_of([] { const stage s({.secret = "an option wins"}); }).code);
  }
  for (const char* blank : {"", "\n"})
    CHECK(contains(refusal_of([blank] { const stage s({.secret = blank}); }).text, "options::secret"));
}

TEST_CASE("a provider that fails in a way of its own has its variables named") {
  SKIP_UNLESS(one_stream(), "it is connected tcp that libfabric's debug hook breaks");
  const scoped_variable hook("FI_HOOK", "debug");
  const outcome ran = run_program(process::in_role("explaining"));
  CHECK_MESSAGE((ran.output == "connected" || contains(ran.output, "\"FI_HOOK\"")), ran.output);
}

TEST_CASE("a link-local address without an interface is refused before anything is sent") {
  const stage s;
  const refusal listening = refusal_of([&] { (void)s.server.listen("[fe80::1]:0"); });
  CHECK(listening.code == errc::invalid_address);
  CHECK(contains(listening.text, "link-local"));
}

TEST_CASE("a program that is started inherits no descriptor") {
  const auto inheritable = [] {
    std::set<std::string> found;
    for (const auto& entry : files::directory_iterator("/proc/self/fd")) {
      if (::fcntl(std::stoi(entry.path().filename()), F_GETFD) == 0) found.insert(files::read_symlink(entry));
    }
    return found;
  };
  const std::set<std::string> before = inheritable();
  stage s;
  s.run_connected([&](cofab::session a, cofab::session /*b*/) -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const cofab::region target = s.server.allocate(MiB, access::remote_write);
    co_await a.async_write(s.client.allocate(MiB), target.remote());  // So that there is a rail too.
    for (const std::string& name : inheritable()) CHECK_MESSAGE(before.contains(name), name);
  });
}

TEST_CASE("linking and using cofab changes no signal handler and no variable") {
  const outcome ran = run_program(process::in_role("untouched"));
  CHECK_MESSAGE(ran.status == 0, ran.output);
}

TEST_CASE("a failed connect names the address, and the server counts whom it refuses") {
  stage s({.secret = "one"}, {.secret = "another"});
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    std::string text;
    try {
      co_await s.client.async_connect(listener.address(), cofab::within(1min));
    } catch (const cofab::error& failure) {
      text = failure.what();
    }
    CHECK_MESSAGE((contains(text, listener.address()) && contains(text, "same secret")), text);
    CHECK(s.server.stats().clients_refused == 1);
  });
}

TEST_CASE("a server that has run out of descriptors tells its clients and its log") {
  SKIP_UNLESS(listens_on_tcp() && !sanitized(), "it is about accept(), and a sanitizer needs descriptors");
  process server(process::in_role("no-descriptors"), true);
  const std::string address = server.read_line();
  stage s;
  s.run([&]() -> task<> {
    for (int client = 0; client < 3; ++client)
      CHECK(co_await error_of(s.client.async_connect(address)) == errc::peer_busy);
  });
  CHECK(contains(server.read_line(), "run out of file descriptors"));
}

TEST_CASE("within puts a limit on accepting a socket") {
  stage s;
  s.run([&]() -> task<> {
    asio::ip::tcp::acceptor sockets(s.io, {asio::ip::address_v4::loopback(), 0});
    CHECK(co_await error_of(sockets.async_accept(cofab::within(1ms))) == errc::timed_out);
    asio::ip::tcp::socket client(s.io);
    client.connect(sockets.local_endpoint());
    const asio::ip::tcp::socket accepted = co_await sockets.async_accept(cofab::within(1min));
    CHECK(accepted.remote_endpoint() == client.local_endpoint());
  });
}

TEST_CASE("the first host of a Slurm list is found in every spelling") {
  using detail::launcher::first_host_of;
  CHECK(first_host_of("gpu7") == "gpu7");
  CHECK(first_host_of("gpu[007-009,012],cpu3") == "gpu007");
  CHECK(first_host_of("rack[2,4]-node[10-11]-ib,b") == "rack2-node10-ib");
  CHECK(first_host_of("a,b[1-2]") == "a");
}

TEST_CASE("a read-only mapping can be sent and read, and every way to write it is refused") {
  constexpr std::size_t size = 256 * KiB;
  const std::vector<std::byte> contents = pattern(size, 1);
  const temporary_file file({reinterpret_cast<const char*>(contents.data()), size});
  const detail::unique_fd opened(::open(file.path().c_str(), O_RDONLY | O_CLOEXEC));
  const std::shared_ptr<void> mapped(::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, opened.get(), 0),
                                     [](void* start) { ::munmap(start, size); });
  const std::span memory(static_cast<std::byte*>(mapped.get()), size);
  stage s;
  CHECK(refusal_of([&] { (void)s.server.register_memory(memory, access::remote_write); }).code == errc::access_denied);
  s.run_connected([&](cofab::session a, cofab::session b) -> task<> {
    const cofab::region fixed = s.server.register_memory(memory, access::remote_read, mapped);
    const cofab::region copy = s.client.allocate(size, access::remote_read_write);
    co_await a.async_read(fixed.remote(), copy);
    CHECK(holds(copy.bytes(), 1));
    CHECK(co_await error_of(b.async_read(copy.remote(), fixed)) == errc::access_denied);
    co_await a.async_send("kept");
    CHECK(co_await error_of(b.async_receive_into(fixed)) == errc::access_denied);
    CHECK((co_await b.async_receive()).text() == "kept");

    co_await fixed.async_revoke();
    fill(copy.bytes(), 2);
    co_await b.async_write(fixed, copy.remote());
    CHECK(holds(copy.bytes(), 1));
  });
  REQUIRE(::mprotect(&memory[size / 2], 4096, PROT_NONE) == 0);
  CHECK(refusal_of([&] { (void)s.server.register_memory(memory); }).code == errc::registration_failed);
}

TEST_CASE("blocking work takes few threads, is shared by name, and is dropped if nobody waits for it") {
  asio::io_context io{1};
  const std::shared_ptr<detail::loop> owner = detail::loop_for(io);
  std::promise<void> gate;
  std::atomic<std::size_t> begun = 0;
  const auto work = [&begun, open = gate.get_future().share()] {
    sigset_t blocked{};
    ::pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
    ++begun;
    begun.notify_all();
    open.wait();
    return std::any(::sigismember(&blocked, SIGTERM));
  };
  std::size_t ended = 0;
  const auto count = [&ended](const std::exception_ptr& /*failure*/, const std::any& result) {
    ended += std::any_cast<int>(result);
  };

  constexpr std::size_t most = detail::background_step::most_threads;
  std::deque<detail::background_step> steps;
  while (steps.size() < 100) steps.emplace_back().share(*owner, "the same", work, count);
  while (steps.size() < 300) steps.emplace_back().share(*owner, std::to_string(steps.size()), work, count);
  for (std::size_t seen = 0; (seen = begun) < most;) begun.wait(seen);
  for (std::size_t index = 200; index < 299; ++index) steps[index].disown();
  CHECK(begun == most);
  gate.set_value();
  const auto keep_running = asio::make_work_guard(io);
  while (ended < 201) io.run_one();
  CHECK(begun == 102);
}

TEST_CASE("a launcher's rank takes its address by carrier, device and route, and never by name") {
  const temporary_file routes(
      "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n"
      "docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\n"
      "vlan7\t00000000\t0100000A\t0003\t0\t0\t0\t00000000\n");
  const files::path root = files::path(routes.path()).parent_path() / "net";
  for (const char* made : {"docker0/bridge", "dead0/device/infiniband", "eth0/device", "vlan7/lower_eth1/device",
                           "veth0", "zvlan/lower_bond0/lower_ib0/device/infiniband"})
    files::create_directories(root / made);
  std::vector<detail::interface_address> found;
  for (const std::string name : {"dead0", "docker0", "eth0", "lo", "veth0", "vlan7", "zvlan"})
    found.push_back({name, *detail::numeric_address({"127.0.0.1", 0}), name == "lo", name != "dead0"});

  using names = std::vector<std::string>;
  CHECK(names_in(detail::launcher::rank_addresses(found, false, {root, routes.path()})) ==
        names{"zvlan", "vlan7", "eth0", "veth0", "docker0", "dead0"});
  CHECK(names_in(detail::launcher::rank_addresses(found, true, {root, routes.path()})).at(1) == "lo");
  files::remove_all(root);
}
