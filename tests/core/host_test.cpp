// cofab as a guest in someone else's process, and on hosts with many interfaces.
#include <fcntl.h>
#include <sys/mman.h>

#include <csignal>
#include <deque>
#include <future>

#include "loop/background_step.hpp"
#include "loop/service.hpp"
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

TEST_CASE("a misspelt variable is named once, and its value is not shown") {
  const scoped_variable misspelt("COFAB_SECRT", "open sesame");
  const outcome ran = run_program(process::in_role("plain"));
  CHECK(ran.status == 0);
  CHECK(contains(ran.output, "\"COFAB_SECRT\" is set, and is ignored"));
  CHECK(ran.output.find("COFAB_SECRT") == ran.output.rfind("COFAB_SECRT"));
  CHECK(!contains(ran.output, "sesame"));
}

TEST_CASE("a link-local address without an interface is refused before anything is sent") {
  const stage s;
  const refusal listening = refusal_of([&] { (void)s.server.listen("[fe80::1]:0"); });
  CHECK(listening.code == errc::invalid_address);
  CHECK(contains(listening.text, "link-local"));
}

TEST_CASE("a program that is started inherits no connection") {
  SKIP_UNLESS(!connectionless(), "connectionless providers open their sockets unseen");
  stage s;
  s.run_connected([&](cofab::session a, cofab::session /*b*/) -> task<> {
    const cofab::region target = s.server.allocate(MiB, access::remote_write);
    co_await a.async_write(s.client.allocate(MiB), target.remote());  // So that there is a rail too.
    for (const auto& entry : files::directory_iterator("/proc/self/fd")) {
      const int fd = std::stoi(entry.path().filename());
      if (fd > STDERR_FILENO && detail::socket_address::peer_of(fd).valid()) CHECK(::fcntl(fd, F_GETFD) == FD_CLOEXEC);
    }
  });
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
