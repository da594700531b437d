// Providers that fail for good, devices that come late, and what cofab leaves alone in libfabric.
#include <dlfcn.h>
#include <rdma/fi_domain.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include "fabric/discovery.hpp"
#include "support/own_network.hpp"
#include "support/process.hpp"
#include "support/stage.hpp"

using namespace test;
namespace fabric = cofab::detail::fabric;

namespace {

outcome run_with_fault(const std::string& fault, const std::string& role_name) {
  const scoped_variable preloaded("LD_PRELOAD", FAULTY_FABRIC);
  const scoped_variable in_any_order("ASAN_OPTIONS", "verify_asan_link_order=0");
  const scoped_variable chosen("COFAB_TEST_FAULT", fault);
  return run_program(process::in_role(role_name));
}

/// Prints what became of a session, a listener and a later connect, once the fault has begun.
task<> meet_fault(stage& s) {
  const cofab::listener listener = s.server.listen(any_port());
  const cofab::session dialled = co_await s.client.async_connect(listener.address());
  const cofab::session accepted = co_await listener.async_accept();
  reinterpret_cast<void (*)()>(::dlsym(RTLD_DEFAULT, "begin_fault"))();
  listener.async_accept(
      [](std::error_code code, const cofab::session& /*made*/) { std::cout << "accept: " << code.message() << '\n'; });
  const std::error_code later = co_await error_of(s.client.async_connect(listener.address()));
  const std::error_code session = co_await error_of(round_trip(dialled, accepted));

  const auto used = cpu_time();
  co_await s.client.async_sleep(200ms);
  std::cout << (cpu_time() - used < 100ms ? "idle" : "spinning") << "\nsession: " << session.message() << "; "
            << dialled.close_reason() << "\nconnect: " << later.message() << '\n';
  s.io.stop();
}

const role faulted("faulted", [](const std::vector<std::string>& /*arguments*/) {
  stage s({.spin = 0us});
  asio::co_spawn(s.io, meet_fault(s), asio::detached);
  s.io.run();
  return 0;
});

const role exposing("exposing", [](const std::vector<std::string>& /*arguments*/) {
  const stage s;
  std::cout << "exposed: " << refusal_of([&] { (void)s.server.allocate(4096, access::remote_read); }).text << '\n';
  return 0;
});

/// As other code in the process would find it.
bool registration_cache_is_on() {
  const fabric::library& shared = fabric::libfabric();
  fi_info* found = nullptr;
  if (shared.getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, fabric::connected_hints("verbs").get(), &found) != 0)
    return false;
  const fabric::info_ptr info(found);
  const auto opened =
      fabric::open<fid_fabric>("fi_fabric", [&](auto out) { return shared.fabric(info->fabric_attr, out, nullptr); });
  const auto domain =
      fabric::open<fid_domain>("fi_domain", [&](auto out) { return fi_domain(opened.get(), found, out, nullptr); });
  static std::array<std::byte, 64> memory;
  const auto enter = [&](auto out) {
    return fi_mr_reg(domain.get(), memory.data(), memory.size(), FI_SEND, 0, 0, 0, out, nullptr);
  };
  const auto first = fabric::open<fid_mr>("fi_mr_reg", enter);
  return fabric::open<fid_mr>("fi_mr_reg", enter).get() == first.get();
}

// With an argument, the other code comes first.
const role beside_other_code("beside-other-code", [](const std::vector<std::string>& comes_first) {
  if (!comes_first.empty() && !registration_cache_is_on()) return 2;
  const stage s;
  return s.server.allocate(4096, access::remote_read) && registration_cache_is_on() ? 0 : 3;
});

void change_network(const std::string& command) { REQUIRE(run_program({"sh", "-ec", command}).status == 0); }

task<> print_provider(stage& s, std::string address) {
  const session_pair ends = co_await connect(s.client, s.server, address);
  co_await round_trip(ends.dialled, ends.accepted);
  std::cout << "on " << ends.dialled.provider() << '\n';
}

const role late_device("late-device", [](const std::vector<std::string>& /*arguments*/) {
  const auto shell = [](const std::string& command) { return run_program({"sh", "-ec", command}).status; };
  const auto show = [](stage& s, const std::string& address) {
    s.io.restart();
    asio::co_spawn(s.io, print_provider(s, address), asio::detached);
    s.io.run();
  };
  shell(
      "ip link add late0 type veth peer name late1; ip addr add 10.77.0.1/24 dev late0; rdma link add rxe_late type "
      "rxe netdev late0");
  stage early;
  shell("ip link set late1 up; ip link set late0 up; until rdma link show rxe_late/1 | grep -q ACTIVE; do :; done");
  stage late;
  show(late, "10.77.0.1:0");
  shell("ip addr add 10.77.0.2/24 dev late0");
  show(late, "10.77.0.2:0");
  show(early, "10.77.0.1:0");
  return 0;
});

}  // namespace

TEST_CASE("an event queue that fails for good ends its listener and its connects with the cause, and sessions go on") {
  SKIP_UNLESS(one_stream(), "the fault is put into tcp");
  const std::string said = run_with_fault("events_fail", "faulted").output;
  CAPTURE(said);
  CHECK(contains(said, "idle\nsession: Success"));
  CHECK(contains(said, "connect: this process was forked, or changed its user"));
  CHECK(contains(said, "accept: this process was forked, or changed its user"));
  CHECK(contains(said, "fi_eq_read keeps failing with -13"));
}

TEST_CASE("a completion queue that fails for good ends its sessions with the cause") {
  SKIP_UNLESS(one_stream(), "the fault is put into tcp");
  const std::string said = run_with_fault("completions_fail", "faulted").output;
  CAPTURE(said);
  CHECK(contains(said, "idle\nsession: the provider failed"));
  CHECK(contains(said, "fi_cq_read keeps failing with -5"));
}

TEST_CASE("word that a bond has failed over does not end a session") {
  SKIP_UNLESS(one_stream(), "the fault is put into tcp");
  const scoped_variable logged("COFAB_LOG", "info");
  const std::string said = run_with_fault("address_changes", "faulted").output;
  CAPTURE(said);
  CHECK(contains(said, "has changed"));
  CHECK(contains(said, "session: Success"));
}

TEST_CASE("the registration cache is off for cofab, and stays on for other code in the process") {
  SKIP_UNLESS(provider() == "verbs", "only verbs has a registration cache");
  CHECK(run_program(process::in_role("beside-other-code")).status == 0);
  const scoped_variable for_the_site("FI_MR_CACHE_MAX_COUNT", "100");
  CHECK(run_program(process::in_role("beside-other-code", {"first"})).status == 0);
  // A wrapper keeps cofab on the process's libfabric.
  CHECK(contains(run_with_fault("none", "exposing").output, "FI_MR_CACHE_MAX_COUNT=0"));
}

TEST_CASE("a device or an address that comes later is used, and a runtime that cannot use it says so") {
  SKIP_UNLESS(provider() == "verbs" && std::filesystem::exists("/sys/module/rdma_rxe"), "it adds a Soft-RoCE device");
  const scoped_variable by_address("COFAB_PROVIDER", "");
  const outcome ran = run_program(process::in_role("late-device"));
  change_network("rdma link delete rxe_late; ip link delete late0");
  CAPTURE(ran.output);
  CHECK(contains(ran.output,
                 "on verbs\non verbs\ncofab warning: 10.77.0.1 is on the RDMA device rxe_late, yet goes over tcp"));
}

TEST_CASE("traffic has the class that was asked for") {
  SKIP_UNLESS(one_stream(), "the packets of a software RDMA device never leave it");
  if (!in_own_network()) return;
  change_network(
      "nft add table ip marks; nft 'add chain ip marks out { type filter hook output priority 0; }';"
      "nft add rule ip marks out ip dscp 26 counter");
  const auto marked = [] {
    return !contains(run_program({"nft", "list", "table", "ip", "marks"}).output, "packets 0 ");
  };
  stage().run_connected(round_trip);
  CHECK(!marked());
  stage({.traffic_class = 4 * 26}).run_connected(round_trip);
  CHECK(marked());
  CHECK(refusal_of([] { const stage s({.traffic_class = 256}); }).code == errc::invalid_option);
}

TEST_CASE("the table follows verbs and efa through their versions") {
  const auto verbs = [](std::uint32_t version) {
    return fabric::quirks_of("verbs", version, fabric::link_form::connected);
  };
  CHECK(fabric::domains_for_threads(verbs(FI_VERSION(1, 18)), 8, 1) == 1);
  CHECK(fabric::domains_for_threads(verbs(FI_VERSION(1, 19)), 8, 1) == 8);
  CHECK(fabric::domains_for_threads(verbs(FI_VERSION(2, 6)), 256, 8) == 8);
  CHECK(!fabric::quirks_of("efa", FI_VERSION(1, 19), fabric::link_form::connectionless).threads_share_domain);
  CHECK((verbs(FI_VERSION(1, 20)).endpoint_resolves && !verbs(FI_VERSION(1, 21)).endpoint_resolves));
  CHECK((!verbs(FI_VERSION(2, 1)).native_atomics && verbs(FI_VERSION(2, 2)).native_atomics));
}
