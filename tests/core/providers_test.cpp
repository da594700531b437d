// Providers that fail for good, devices that come late, and what cofab leaves alone in libfabric.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/fi_domain.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <thread>

#include "fabric/discovery.hpp"
#include "protocol/descriptor.hpp"
#include "support/internals.hpp"
#include "support/own_network.hpp"
#include "support/process.hpp"
#include "support/tampering.hpp"

using namespace test;
namespace fabric = cofab::detail::fabric;

namespace {

outcome run_with_fault(const std::string& fault, const std::vector<std::string>& command) {
  const scoped_variable preloaded("LD_PRELOAD", FAULTY_FABRIC);
  const scoped_variable in_any_order("ASAN_OPTIONS", "verify_asan_link_order=0");
  const scoped_variable chosen("COFAB_TEST_FAULT", fault);
  return run_program(command);
}

outcome run_with_fault(const std::string& fault, const char* role_name) {
  return run_with_fault(fault, process::in_role(role_name));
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

const role without_copy("without-copy", [](const std::vector<std::string>& /*arguments*/) {
  std::cout << "class: " << refusal_of([] { const stage s({.traffic_class = 4}); }).text << '\n';
  const stage s;
  for (const auto rights : {access::remote_write, access::remote_read_write})
    std::cout << "exposed: " << refusal_of([&] { (void)s.server.allocate(4096, rights); }).text << '\n';
  return 0;
});

const role beside_plug_in("beside-plug-in", [](const std::vector<std::string>& /*arguments*/) {
  const stage s;
  const fabric::info_ptr for_other_code = fabric::query(*fabric::connected_hints({}));
  std::cout << (&fabric::libfabric_for("tcp") == &fabric::libfabric() ? "shared" : "copied");
  return 0;
});

task<std::string> refusal_to(cofab::runtime from, std::string address) {
  try {
    co_await from.async_connect(address);
  } catch (const cofab::error& failure) {
    CHECK(failure.code() == errc::not_admitted);
    co_return failure.what();
  }
  co_return "";
}

/// What stands between a refusal's backquotes.
std::string command_in(const std::string& text) {
  const std::size_t first = text.find('`') + 1;
  return first == 0 ? "" : text.substr(first, text.find('`', first) - first);
}

std::string at_host(const std::string& host, const cofab::listener& listener) {
  return host + listener.address().substr(listener.address().rfind(':'));
}

std::ptrdiff_t connection_identifiers() {
  return std::ranges::count(run_program({"rdma", "resource", "show", "cm_id"}).output, '\n');
}

bool on_soft_roce() { return provider() == "verbs" && std::filesystem::exists("/sys/module/rdma_rxe"); }

std::vector<int> acknowledgement_timeouts;

}  // namespace

// The connection manager's calls come here first.
int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  if ((attr_mask & IBV_QP_TIMEOUT) != 0) acknowledgement_timeouts.push_back(attr->timeout);
  return reinterpret_cast<decltype(&ibv_modify_qp)>(::dlsym(RTLD_NEXT, "ibv_modify_qp"))(qp, attr, attr_mask);
}

TEST_CASE("on an RDMA device a session needs a secret, and each end is told the command that makes one") {
  SKIP_UNLESS(on_device(), "elsewhere keys are random");
  const without_secret none(false);
  const temporary_file home("");
  stage s({}, {.trust_network = true});
  const std::string command = command_in(refusal_of([&] { (void)s.client.listen(any_port()); }).text);
  REQUIRE(contains(command, "COFAB_SECRET_FILE"));
  s.run([&]() -> task<> {
    const cofab::listener trusting = s.server.listen(any_port());
    CHECK(command_in(co_await refusal_to(s.client, trusting.address())) == command);
    CHECK(s.server.stats().sessions_opened == 0);
    const session_pair ends = co_await connect(s.server, s.server);
    co_await round_trip(ends.dialled, ends.accepted);
  });

  // Run on a second host that shares the home directory, it must keep the secret.
  const scoped_variable own_home("HOME", std::filesystem::path(home.path()).parent_path());
  const std::vector<std::string> remedy{"sh", "-c",
                                        command + "; cat $COFAB_SECRET_FILE; stat -c %a $COFAB_SECRET_FILE"};
  const std::string made = run_program(remedy).output;
  CHECK_MESSAGE((made.size() > 40 && made.ends_with("\n600\n") && run_program(remedy).output == made), made);
  const scoped_variable mended("COFAB_SECRET_FILE", variable("HOME") + "/.cofab-secret");
  stage().run_connected(round_trip);
}

TEST_CASE("with no secret, a wildcard listener serves tcp and refuses the clients of an RDMA device") {
  SKIP_UNLESS(on_device() && provider().starts_with("verbs"), "only verbs is used beside tcp");
  const without_secret none(false);
  const scoped_variable kind("COFAB_ENDPOINTS", connectionless() ? "connectionless" : "connected");
  const scoped_variable by_address("COFAB_PROVIDER", "");
  std::string logged;
  stage s({.trust_network = true, .same_host = true}, {.same_host = true});
  cofab::set_log_sink([&logged](cofab::log_level /*level*/, std::string_view line) { logged += line; });
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen("0.0.0.0:0");
    const std::string command = command_in(co_await refusal_to(s.client, at_host(host(), listener)));
    CHECK(contains(command, "COFAB_SECRET_FILE"));
    CHECK_MESSAGE(command_in(logged.substr(std::min(logged.find("refused "), logged.size()))) == command, logged);
    CHECK(s.server.stats().clients_refused == 1);
    CHECK(co_await refusal_to(s.client, at_host("127.0.0.1", listener)) == "");
  });
  cofab::set_log_sink({});
}

TEST_CASE("a rejected request leaves no identifier behind") {
  SKIP_UNLESS(provider() == "verbs", "they are those of verbs' connection manager");
  stage s({.secret = "sesame"});
  const cofab::runtime wrong(s.io, {.secret = "another"});
  s.run([&]() -> task<> {
    const std::ptrdiff_t without_listener = connection_identifiers();
    const cofab::listener listener = s.server.listen(any_port());
    const std::ptrdiff_t before = connection_identifiers();
    REQUIRE(before > without_listener);
    CHECK(co_await error_of(wrong.async_connect(listener.address())) == errc::not_admitted);
    CHECK(connection_identifiers() == before);
    cofab::session dialled = co_await s.client.async_connect(listener.address());
    cofab::session accepted = co_await listener.async_accept();
    dialled.abort();
    accepted.abort();
    CHECK(connection_identifiers() == before);
  });
}

TEST_CASE("a NIC whose atomics exclude only its own does them only when asked, so no update is lost") {
  SKIP_UNLESS(on_soft_roce() && fabric::libfabric().version >= FI_VERSION(2, 2), "needs a NIC that does atomics");
  const scoped_variable by_default("COFAB_NATIVE_ATOMICS", std::nullopt);
  const auto by_nic = [](const cofab::region& words) {
    return cofab::detail::internals::descriptor(words.remote())->native_atomics;
  };
  CHECK(by_nic(stage({.native_atomics = true}).server.allocate(8, access::remote_read_write)));
  stage s;
  s.run_connected([&](cofab::session a, cofab::session /*b*/) -> task<> {
    const cofab::region words = s.server.allocate(8, access::remote_read_write);
    CHECK(!by_nic(words));
    const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(words.bytes().data()));
    std::uint64_t by_owner = 0;
    std::jthread owner([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++by_owner) ++word;
    });
    for (int count = 0; count < 100; ++count) co_await a.async_fetch_add(words.remote(), 1);
    owner = {};
    CHECK(word.load() == by_owner + 100);
  });
}

TEST_CASE("a path that is silent for as long as RoCE takes to resend a packet has not failed") {
  SKIP_UNLESS(on_soft_roce(), "needs two RoCE devices");
  bool silent = false;
  tampering controls;
  controls.refuse = [&silent](post what) { return silent && what != post::receive; };
  stage s;
  s.client = tampered_runtime(s.io, controls);
  acknowledgement_timeouts.clear();
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen("0.0.0.0:0");
    const cofab::session a = co_await s.client.async_connect(at_host(host(), listener));
    const cofab::session b = co_await listener.async_accept();
    co_await warm_rail(s, a);
    REQUIRE(a.rails().size() == 2);
    const cofab::region target = s.server.allocate(past_frames, access::remote_write);
    const cofab::session_stats before = a.stats();
    silent = true;
    const pending write;
    a.async_write(s.client.allocate(past_frames), target.remote(), write.token());
    a.async_send("held up", asio::detached);
    co_await s.client.async_sleep(800ms);
    silent = false;
    CHECK(co_await write.result() == success);
    CHECK(a.stats().rails_lost == before.rails_lost);
    CHECK(a.stats().failovers == before.failovers);
  });
  REQUIRE(acknowledgement_timeouts.size() >= 4);
  for (const int exponent : acknowledgement_timeouts) CHECK(4096ns * (1 << exponent) < 800ms);
}

TEST_CASE("a provider that is a plug-in is started once, and cofab shares libfabric if it needs that one") {
  SKIP_UNLESS(one_stream(), "once is enough");
  for (const auto& [name, library] : {std::pair{"libtcp-fi.so", "shared"}, std::pair{"libother-fi.so", "copied"}}) {
    const temporary_file beside("");
    const std::filesystem::path directory = std::filesystem::path(beside.path()).parent_path();
    std::filesystem::copy_file(FAULTY_FABRIC, directory / name);
    const scoped_variable plug_ins("FI_PROVIDER_PATH", directory);
    CHECK(run_program(process::in_role("beside-plug-in")).output == std::string("plug-in started\n") + library);
  }
}

// A wrapper keeps cofab on the process's libfabric.
TEST_CASE("what needs a copy of libfabric is refused, or done another way, where there is none") {
  SKIP_UNLESS(makes_posts(), "it is about connected endpoints");
  const scoped_variable no_cache("FI_MR_CACHE_MAX_COUNT", "0");
  const std::string said = run_with_fault("none", "without-copy").output;
  CAPTURE(said);
  CHECK((contains(said, "class: traffic_class") && contains(said, "wraps")));
  CHECK(contains(said, "remote_read_write") == on_soft_roce());
  CHECK(said.ends_with("exposed: \n"));
  if (!one_stream()) return;
  const outcome inner = run_with_fault(
      "none", {process::in_role("").front(), "--test-case=a program that is started inherits no descriptor"});
  CHECK_MESSAGE(contains(inner.output, "1 passed, 0 failed"), inner.output);
}

TEST_CASE("a traffic class is refused on endpoints that would not have it") {
  SKIP_UNLESS(one_stream(), "once is enough");
  const cofab::options marked{.endpoints = cofab::endpoint_kind::connectionless, .traffic_class = 4};
  CHECK(contains(refusal_of([&] { const stage s(marked); }).text, "traffic_class"));
}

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
  SKIP_UNLESS(on_soft_roce(), "it adds a Soft-RoCE device");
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
