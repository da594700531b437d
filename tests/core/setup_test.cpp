// Addresses, options, NICs, limits and admission: what gets a session, and what gets a clear refusal.
#include <iostream>

#include "link/interfaces.hpp"
#include "support/process.hpp"
#include "support/relay.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::session;

namespace {

std::string port_of(const cofab::listener& listener) {
  return listener.address().substr(listener.address().rfind(':'));
}

task<std::string> provider_reaching(stage& s, cofab::listener listener, std::string address) {
  const session dialled = co_await s.client.async_connect(address);
  const session accepted = co_await listener.async_accept();
  co_await round_trip(dialled, accepted);
  CHECK(accepted.provider() == dialled.provider());
  co_return dialled.provider().substr(0, dialled.provider().find(';'));
}

refusal runtime_refusal(const cofab::options& settings) {
  asio::io_context io;
  return refusal_of([&] { const cofab::runtime runtime(io, settings); });
}

/// Collects the log for as long as it lives.
struct captured_log {
  captured_log() {
    cofab::set_log_level(cofab::log_level::debug);
    cofab::set_log_sink([this](cofab::log_level, std::string_view line) { text.append(line).append("\n"); });
  }
  captured_log(const captured_log&) = delete;
  captured_log& operator=(const captured_log&) = delete;
  ~captured_log() {
    cofab::set_log_level(cofab::log_level::warning);
    cofab::set_log_sink({});
  }

  std::string text;
};

}  // namespace

TEST_CASE("IPv4, IPv6, host names and wildcards all connect") {
  const scoped_variable any_provider("COFAB_PROVIDER", provider().starts_with("verbs") ? "" : provider());
  const std::string expected = provider().substr(0, provider().find(';'));
  const bool has_ipv6 = !cofab::detail::interface_of(*cofab::detail::numeric_address({"::1", 0})).empty();
  stage s;
  s.run([&]() -> task<> {
    const std::vector<std::pair<std::string, std::string>> cases{
        {"127.0.0.1", "127.0.0.1"}, {"127.0.0.1", "localhost"}, {"localhost", "localhost"}, {"0.0.0.0", "127.0.0.1"},
        {"0.0.0.0", "0.0.0.0"},     {"[::1]", "[::1]"},         {"[::]", "[::1]"},          {"[::]", "127.0.0.1"}};
    for (const auto& [bound, dialled] : cases) {
      CAPTURE(bound);
      CAPTURE(dialled);
      if (bound.starts_with('[') && !has_ipv6) continue;
      const cofab::listener listener = s.server.listen(bound + ":0");
      CHECK(co_await provider_reaching(s, listener, dialled + port_of(listener)) == expected);
    }
  });
}

TEST_CASE("a wildcard listener serves an RDMA address with verbs, and loopback with tcp") {
  SKIP_UNLESS(provider() == "verbs", "needs an RDMA device");
  const scoped_variable any_provider("COFAB_PROVIDER", "");
  stage s;
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen("0.0.0.0:0");
    CHECK(co_await provider_reaching(s, listener, host() + port_of(listener)) == "verbs");
    CHECK(co_await provider_reaching(s, listener, "127.0.0.1" + port_of(listener)) == "tcp");
    const cofab::listener specific = s.server.listen(any_port());
    CHECK(co_await provider_reaching(s, specific, specific.address()) == "verbs");
    const cofab::options verbs_only{.provider = "verbs"};
    CHECK(co_await error_of(cofab::runtime(s.io, verbs_only).async_connect("127.0.0.1" + port_of(listener))) ==
          errc::address_not_available);
  });
}

TEST_CASE("two devices have two domains, and one descriptor is good on both") {
  const std::string second = variable("COFAB_TEST_SECOND_HOST");
  SKIP_UNLESS(provider() == "verbs" && !second.empty(), "needs a second RDMA device, named by COFAB_TEST_SECOND_HOST");
  stage s;
  s.run([&]() -> task<> {
    const cofab::region target = s.server.allocate(128, access::remote_write);
    const cofab::region source = s.client.allocate(64);
    const auto remote = cofab::remote_region::decode(target.remote().encode());
    CHECK(s.server.stats().domains == 2);
    CHECK(s.server.stats().registrations == 2);
    const cofab::listener listener = s.server.listen("0.0.0.0:0");
    std::vector<std::string> devices;
    for (std::size_t index = 0; index < 2; ++index) {
      const std::string address = (index == 0 ? host() : second) + port_of(listener);
      const session a = co_await s.client.async_connect(address);
      const session b = co_await listener.async_accept();
      fill(source.bytes(), index);
      co_await a.async_write(source, remote.slice(64 * index, 64));
      CHECK(holds(target.bytes().subspan(64 * index, 64), index));
      CHECK(traits_of(a).name == traits_of(b).name);
      devices.push_back(traits_of(a).name);
    }
    CHECK(devices[0] != devices[1]);

    cofab::options first_only;
    first_only.nics.emplace(1, devices[0]);
    const cofab::runtime limited(s.io, first_only);
    CHECK(limited.stats().domains == 1);
    CHECK(co_await error_of(limited.async_connect(second + port_of(listener))) == errc::address_not_available);
    const cofab::listener choosy = limited.listen("0.0.0.0:0");
    CHECK(co_await error_of(s.client.async_connect(second + port_of(choosy))) == errc::connection_refused);
  });
}

TEST_CASE("a malformed address is refused with its cause") {
  stage s;
  s.run([&]() -> task<> {
    const std::vector<std::pair<std::string, std::string>> cases{{"", "no port"},
                                                                 {"127.0.0.1", "no port"},
                                                                 {"[::1]", "no port"},
                                                                 {":80", "no host"},
                                                                 {"::1:80", "brackets"},
                                                                 {"127.0.0.1:65536", "65535"},
                                                                 {"127.0.0.1:-1", "65535"},
                                                                 {"127.0.0.1:", "65535"},
                                                                 {"127.0.0.1:80x", "65535"},
                                                                 {"[nonsense]:80", "not an IPv6"},
                                                                 {"tcp://host:80", "character"},
                                                                 {"a\nb:80", "a\\nb"},
                                                                 {std::string(5000, 'a') + ":80", "longer"}};
    for (const auto& next : cases) {
      const std::function<void()> listen = [&] { (void)s.server.listen(next.first); };
      const refusal refused = refusal_of(listen);
      CHECK(refused.code == errc::invalid_address);
      CHECK_MESSAGE(contains(refused.text, next.second), refused.text);
      CHECK(co_await error_of(s.client.async_connect(next.first)) == errc::invalid_address);
    }
  });
}

TEST_CASE("connecting to a closed port is refused, and a port in use cannot be listened on") {
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const std::function<void()> again = [&] { (void)s.client.listen(listener.address()); };
    CHECK(refusal_of(again).code == std::errc::address_in_use);
    CHECK(contains(refusal_of(again).text, listener.address()));

    const pending accepting;
    listener.async_accept(accepting.token());
    listener.close();
    CHECK(co_await accepting.result() == aborted);
    CHECK(co_await error_of(listener.async_accept()) == errc::closed);
    const cofab::listener open = s.server.listen(any_port());
    const std::array<pending, 3> together;
    for (std::size_t index = 0; index < 3; ++index)
      s.client.async_connect((index == 1 ? open : listener).address(), together[index].token());
    for (std::size_t index = 0; index < 3; ++index) {
      CHECK(co_await together[index].result() == (index == 1 ? success : make_error_code(errc::connection_refused)));
    }
    co_await round_trip(a, b);
  });
}

TEST_CASE("a peer on another kind of endpoint or provider is refused with a code that says so") {
  SKIP_UNLESS(one_stream(), "it names its providers, so once with the default is enough");
  stage s({.provider = "tcp", .endpoints = cofab::endpoint_kind::connectionless}, {.provider = "tcp"});
  const cofab::runtime local(s.io, {.provider = "shm"});
  const cofab::runtime other(s.io, {.provider = "sockets"});
  const captured_log log;
  s.run([&]() -> task<> {
    const std::array others{s.server, local};
    for (const cofab::runtime& connected : others) {
      CHECK(co_await error_of(connect(s.client, connected)) == errc::incompatible_peer);
      CHECK(co_await error_of(connect(connected, s.client)) == errc::incompatible_peer);
    }
    CHECK(co_await error_of(connect(other, s.client)) == errc::connection_refused);
  });
  CHECK_MESSAGE(contains(log.text, "it is on \"sockets"), log.text);
  const cofab::options impossible{.provider = "sockets", .endpoints = cofab::endpoint_kind::connected};
  CHECK(contains(runtime_refusal(impossible).text, "no connected endpoints"));
}

TEST_CASE("a server that never answers is given up after connect_timeout") {
  stage s({.connect_timeout = 200ms});
  asio::io_context never_run;
  const cofab::listener listener = cofab::runtime(never_run).listen(any_port());
  s.run([&]() -> task<> { CHECK(co_await error_of(s.client.async_connect(listener.address())) == errc::timed_out); });
}

TEST_CASE("a client that sends and closes before it is accepted is still heard") {
  stage s;
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    (co_await s.client.async_connect(listener.address())).abort();
    const session brief = co_await s.client.async_connect(listener.address());
    co_await brief.async_send("hello");
    co_await brief.async_close();
    const session accepted = co_await listener.async_accept();
    CHECK((co_await accepted.async_receive()).text() == "hello");
    CHECK(co_await error_of(accepted.async_receive()) == eof);
  });
}

TEST_CASE("bad options and variables are refused by name") {
  CHECK(contains(runtime_refusal({.provider = "pigeon"}).text, "\"pigeon\""));
  CHECK(contains(runtime_refusal({.provider = "pigeon"}).text, "tcp"));
  CHECK(runtime_refusal({.provider = "net"}).code == errc::provider_unavailable);
  CHECK(contains(runtime_refusal({.nics = std::vector<std::string>{"nic9"}}).text, "\"nic9\""));
  CHECK(contains(runtime_refusal({.peer_timeout = 0ms}).text, "options::peer_timeout"));
  CHECK(runtime_refusal({.spin = -1us}).code == errc::invalid_option);
  CHECK(runtime_refusal({.secret = ""}).code == errc::invalid_option);
  const without_secret by_default;
  const temporary_file blank(" \r\n");
  for (const auto& [name, value] :
       std::vector<std::pair<std::string, std::string>>{{"COFAB_SPIN", "fast"},
                                                        {"COFAB_PEER_TIMEOUT", "-5"},
                                                        {"COFAB_PEER_TIMEOUT", "1.5s"},
                                                        {"COFAB_CONNECT_TIMEOUT", "99999999999999999999"},
                                                        {"COFAB_MAX_MESSAGE_SIZE", "1GB"},
                                                        {"COFAB_MAX_SESSIONS", "0"},
                                                        {"COFAB_NICS", ","},
                                                        {"COFAB_LOG", "loud"},
                                                        {"COFAB_ENDPOINTS", "many"},
                                                        {"COFAB_NATIVE_ATOMICS", "maybe"},
                                                        {"COFAB_SAME_HOST", "nearby"},
                                                        {"COFAB_SECRET_FILE", blank.path()},
                                                        {"COFAB_SECRET_FILE", blank.path() + "-missing"}}) {
    const scoped_variable bad(name, value);
    const refusal refused = runtime_refusal({});
    CHECK(refused.code == errc::invalid_option);
    CHECK_MESSAGE(contains(refused.text, name), refused.text);
  }
}

TEST_CASE("an option wins over its variable, which wins over the default") {
  const scoped_variable timeout("COFAB_PEER_TIMEOUT", " 3s ");
  const scoped_variable spin("COFAB_SPIN", "7");
  const scoped_variable size("COFAB_MAX_MESSAGE_SIZE", "2 MiB");
  asio::io_context io;
  const cofab::options chosen = cofab::runtime(io, {.spin = 9us}).settings();
  CHECK(chosen.peer_timeout == 3s);
  CHECK(chosen.spin == 9us);
  CHECK(chosen.max_message_size == 2 * MiB);
  CHECK(chosen.connect_timeout == 5s);
}

TEST_CASE("regions are zeroed and aligned, and misuse of a handle throws") {
  stage s;
  const cofab::region memory = s.server.allocate(5000, access::remote_read);
  CHECK(all_zero(memory.bytes()));
  CHECK(reinterpret_cast<std::uintptr_t>(memory.bytes().data()) % 4096 == 0);
  CHECK(memory.slice(10, 20).slice(5, 15).bytes().data() == memory.bytes().data() + 15);
  CHECK(contains(refusal_of([&] { (void)memory.slice(4000, 1001); }).text, "5000"));
  CHECK(refusal_of([&] { (void)memory.slice(2, SIZE_MAX); }).code == errc::out_of_range);
  CHECK(refusal_of([&] { (void)memory.remote().slice(5001, 0); }).code == errc::out_of_range);
  CHECK(refusal_of([&] { (void)s.server.allocate(8).remote(); }).code == errc::access_denied);
  CHECK(refusal_of([&] { (void)s.server.allocate(SIZE_MAX); }).code == errc::limit_reached);
  CHECK(s.server.allocate(0, access::remote_read).remote().size() == 0);
  CHECK(refusal_of([] { (void)cofab::region().slice(0, 0); }).code == errc::null_handle);
  CHECK(refusal_of([] { (void)cofab::listener().address(); }).code == errc::null_handle);
  CHECK(refusal_of([] { session().async_receive(pending().token()); }).code == errc::null_handle);
}

TEST_CASE("a failed registration gives the figures and the remedy") {
  tampering controls;
  controls.fail_registration = [](std::size_t size) { return size == 12'345; };
  asio::io_context io;
  const cofab::runtime runtime = tampered_runtime(io, controls);
  const cofab::region held = runtime.allocate(7777);
  const refusal refused = refusal_of([&] { (void)runtime.allocate(12'345); });
  CHECK(refused.code == errc::registration_failed);
  for (const char* part : {"fi_mr_reg", "-12", "12345", "7777", "memlock limit is", "ulimit -l"})
    CHECK_MESSAGE(contains(refused.text, part), refused.text);
  CHECK(runtime.stats().pinned_bytes == 7777);
}

TEST_CASE("each limit refuses quickly, and stops refusing once there is room") {
  const std::array<cofab::options, 3> limits{
      {{.max_sessions = 1}, {.max_pinned_bytes = (on_ring() ? 64 : 32) * KiB}, {.max_received_bytes = MiB}}};
  for (const cofab::options& limit : limits) {
    if (limit.max_pinned_bytes && connectionless()) continue;  // There a session has no frames of its own.
    stage s({}, limit);
    s.run_connected([&](session a, session b) -> task<> {
      CHECK(co_await error_of(connect(s.client, s.server)) == errc::peer_busy);
      CHECK(co_await error_of(connect(s.server, s.client)) == errc::limit_reached);
      co_await round_trip(a, b);
      co_await b.async_close();
      CHECK(co_await error_of(connect(s.client, s.server)) == success);
    });
  }
}

TEST_CASE("a large message that does not fit max_received_bytes is refused, and kept") {
  stage s({}, {.max_received_bytes = 2 * MiB});
  s.run_connected([&](session a, session b) -> task<> {
    const session_pair other = co_await connect(s.client, s.server);
    const std::vector<std::byte> bytes = pattern(MiB, 1);
    const pending sending;
    a.async_send(bytes, sending.token());
    CHECK(co_await error_of(b.async_receive()) == errc::limit_reached);
    CHECK(!b.try_receive());
    CHECK(co_await error_of(b.async_wait_readable()) == errc::limit_reached);
    const std::vector<std::byte> never_fits((2 * MiB) - 1);
    CHECK(co_await error_of(a.async_send(never_fits)) == errc::message_too_large);
    other.accepted.abort();
    CHECK(holds((co_await b.async_receive()).bytes(), 1));
    CHECK(co_await sending.result() == success);
  });
}

TEST_CASE("clients that stall in the handshake are limited in number and in time") {
  tampering controls;
  controls.mute = true;
  stage s({}, {.connect_timeout = patient(400ms), .max_handshakes = 1});
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const pending stalled;
    tampered_runtime(s.io, controls).async_connect(listener.address(), stalled.token());
    const std::function<bool()> begun = [&] { return s.server.stats().sessions == 1; };
    co_await until(s.server, begun);
    CHECK(co_await error_of(s.client.async_connect(listener.address())) == errc::peer_busy);
    CHECK(co_await stalled.result() == errc::peer_lost);
    CHECK(co_await provider_reaching(s, listener, listener.address()) == provider().substr(0, provider().find(';')));
  });
}

TEST_CASE("only a peer with the same secret gets a session") {
  const std::string secret = "correct horse battery staple";
  const without_secret by_default;
  const captured_log log;
  stage s({}, {.secret = secret});
  const cofab::runtime wrong(s.io, {.secret = "another"});
  {
    const scoped_variable direct("COFAB_SECRET", secret);
    const cofab::runtime from_variable(s.io);
    s.run([&]() -> task<> { co_await connect(from_variable, s.server); });
  }
  const temporary_file file("\xef\xbb\xbf" + secret + "\r\n");
  const scoped_variable from_file("COFAB_SECRET_FILE", file.path());
  const cofab::runtime right(s.io);
  s.run([&]() -> task<> {
    CHECK(co_await error_of(connect(s.client, s.server)) == errc::not_admitted);
    CHECK(co_await error_of(connect(wrong, s.server)) == errc::not_admitted);
    CHECK(co_await error_of(connect(right, s.client)) == errc::not_admitted);
    CHECK(s.server.stats().sessions_opened == 1);
    const session_pair ends = co_await connect(right, s.server);
    co_await round_trip(ends.dialled, ends.accepted);
  });
  CHECK(contains(log.text, "does not prove the same secret"));
  CHECK(contains(log.text, "is open"));
  CHECK(!contains(log.text, "horse"));
  CHECK(!right.settings().secret);
}

TEST_CASE("a recorded handshake does not hold the secret, and cannot be replayed") {
  const without_secret by_default;
  std::vector<std::vector<std::byte>> recorded;
  tampering recorder;
  recorder.on_handshake = [&](const std::vector<std::byte>& data) { recorded.push_back(data); };
  tampering replayer;
  replayer.on_handshake = [&](std::vector<std::byte>& data) { data = recorded[1]; };
  const cofab::options settings{.secret = "sesame"};
  stage s;
  s.client = tampered_runtime(s.io, recorder, settings);
  s.server = tampered_runtime(s.io, recorder, settings);
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const session genuine = co_await s.client.async_connect(listener.address());
    REQUIRE(recorded.size() >= 3);  // On verbs a rail's follow.
    for (const auto& data : recorded)
      CHECK(!contains(std::string_view(reinterpret_cast<const char*>(data.data()), data.size()), "sesame"));
    CHECK(co_await error_of(tampered_runtime(s.io, replayer).async_connect(listener.address())) == errc::not_admitted);
    CHECK(s.server.stats().sessions == 1);
  });
}

TEST_CASE("a peer of another version is told so, and both versions are named") {
  tampering older;
  older.on_handshake = [](std::vector<std::byte>& data) { data[5] = data[6] = std::byte{2}; };
  stage s;
  s.client = tampered_runtime(s.io, older);
  captured_log log;
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    CHECK(co_await error_of(s.client.async_connect(listener.address())) == errc::incompatible_peer);
    CHECK(contains(log.text, "version 2 of cofab's protocol, and this side version 3"));
  });
}
