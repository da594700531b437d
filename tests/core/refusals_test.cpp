// A refusal names its one cause, and the remedy.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <iostream>

#include "fabric/unusable_providers.hpp"
#include "session/listener_core.hpp"
#include "support/internals.hpp"
#include "support/remote_peer.hpp"

using namespace test;

namespace {

/// As systemd's RestrictAddressFamilies does.
bool deny_netlink() {
  std::array<sock_filter, 6> program{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
                                      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 1),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{program.size(), program.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

task<> dial_and_abort(cofab::runtime from, std::string address) { (co_await from.async_connect(address)).abort(); }

// Dials the address that it is given, or else listens.
const role without_netlink("without-netlink", [](const std::vector<std::string>& address) {
  if (!deny_netlink()) return 1;
  const refusal refused = refusal_of([&address] {
    asio::io_context io{1};
    const cofab::runtime fabric(io);
    if (address.empty()) return fabric.listen(any_port()).close();
    asio::co_spawn(io, dial_and_abort(fabric, address.front()), [](const std::exception_ptr& failure) {
      if (failure) std::rethrow_exception(failure);
    });
    io.run();
  });
  std::cout << (refused.code ? refused.text : "it works");
  return 0;
});

std::string refusal_of_provider(const std::string& name) {
  return refusal_of([&name] { const stage trial({.provider = name}); }).text;
}

// libfabric reads its variables once.
const role with_provider("with-provider", [](const std::vector<std::string>& name) {
  std::cout << refusal_of_provider(name.at(0));
  return 0;
});

}  // namespace

TEST_CASE("where netlink is denied, listening and dialling work or name it") {
  const auto check_outcome = [](const std::vector<std::string>& arguments) {
    const outcome ran = run_program(process::in_role("without-netlink", arguments));
    CHECK_MESSAGE((contains(ran.output, "it works") || contains(ran.output, "AF_NETLINK")), ran.output);
  };
  check_outcome({});
  const remote_peer server;
  check_outcome({server.address});
}

TEST_CASE("a provider is called unknown only if libfabric lacks it, and those offered in its place work") {
  const std::string unknown = refusal_of_provider("pigeon");
  REQUIRE_MESSAGE(contains(unknown, "has no provider of that name"), unknown);
  const std::string offered =
      " " + unknown.substr(unknown.find('[') + 1, unknown.find(']') - unknown.find('[') - 1) + ",";
  CHECK(contains(offered, " tcp,"));
  for (const std::string& name : cofab::detail::fabric::provider_names()) {
    const outcome ran = run_program(process::in_role("with-provider", {name}));
    CHECK_MESSAGE(!contains(ran.output, "has no provider of that name"), ran.output);
    if (contains(offered, " " + name + ",")) CHECK_MESSAGE(!contains(ran.output, "cannot be used"), ran.output);
  }
  CHECK(contains(refusal_of_provider("ofi_mrail"), "only a layer"));
  CHECK(contains(refusal_of_provider("tcp;pigeon"), "no such layer over tcp"));
}

TEST_CASE("a variable that hides a provider's NICs is named, and one that does not is not") {
  const auto refusal_under = [](const std::string& name, const std::string& value, const std::string& provider) {
    const scoped_variable set(name, value);
    return run_program(process::in_role("with-provider", {provider})).output;
  };
  CHECK(contains(refusal_under("FI_VERBS_IFACE", "absent0", "verbs"), R"(FI_VERBS_IFACE="absent0")"));
  CHECK(contains(refusal_under("FI_PROVIDER", "^tcp", "tcp"), R"(FI_PROVIDER="^tcp")"));
  const scoped_variable no_device("FI_VERBS_DEVICE_NAME", "absent0");
  const std::string refused = refusal_under("FI_PROVIDER", "tcp,verbs", "verbs");
  CHECK_MESSAGE((contains(refused, "FI_VERBS_DEVICE_NAME") && !contains(refused, "FI_PROVIDER=")), refused);
}

TEST_CASE("revoking a slice says what to revoke instead") {
  stage s;
  s.run([&]() -> task<> {
    const cofab::region whole = s.server.allocate(KiB, access::remote_read);
    const std::error_code refused = co_await error_of(whole.slice(0, 8).async_revoke());
    CHECK(refused == errc::invalid_argument);
    CHECK(refused == std::errc::invalid_argument);
    CHECK(contains(refused.message(), "revoke the whole region"));
  });
}

TEST_CASE("a listener that awaits its secret refuses nobody meanwhile") {
  stage s({.secret = "of rank 0"}, {.secret = "its own"});
  s.run([&]() -> task<> {
    const cofab::listener door = s.server.listen(any_port());
    auto& core = cofab::detail::internals::core(door).as<cofab::detail::listener_core>();
    core.await_secret();
    const pending early;
    s.client.async_connect(door.address(), early.token());
    co_await connect(s.client, s.client);  // A whole handshake, by the end of which the request has arrived.
    CHECK(!early.done());
    core.replace_secret("of rank 0");
    CHECK(co_await early.result() == success);
    CHECK(s.server.stats().clients_refused == 0);
    early.session().abort();
  });
}
