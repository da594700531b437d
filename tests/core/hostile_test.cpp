// A peer or a stranger that misbehaves costs only its own connection.
#include <sys/resource.h>

#include <filesystem>

#include "link/address.hpp"
#include "protocol/records.hpp"
#include "support/relay.hpp"
#include "support/tampering.hpp"
#include "support/unique_fd.hpp"

using namespace test;
using asio::ip::tcp;
using cofab::session;
namespace protocol = cofab::detail::protocol;

namespace {

template <class... Records>
std::vector<std::byte> records(const Records&... each) {
  std::vector<std::byte> bytes;
  const auto add = [&bytes](const auto& record) {
    bytes.resize(bytes.size() + protocol::encoded_size(record));
    protocol::encode(record, 0, &bytes[bytes.size() - protocol::encoded_size(record)]);
  };
  (add(each), ...);
  return bytes;
}

std::vector<std::byte> raw(std::initializer_list<unsigned char> values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

/// What a client sends first: a header, of 32 bytes from libfabric, and then the connection data that it announces.
task<std::string> recorded_request(stage& s) {
  const cofab::listener listener = s.server.listen(any_port());
  const relay wire(s.io, listener.address());
  co_await s.client.async_connect(wire.address());
  const std::string& heard = wire.transcript();
  co_return heard.substr(0, !connectionless() ? 32 + 52 : protocol::first_record_size(std::as_bytes(std::span(heard))));
}

task<std::vector<tcp::socket>> strangers(stage& s, cofab::listener listener, std::string request) {
  const std::vector<std::byte> junk = pattern(500, 1);
  const std::array<asio::const_buffer, 6> openings{asio::buffer(request, 0),  asio::buffer(request, 3),
                                                   asio::buffer(request, 32), asio::buffer(request, 40),
                                                   asio::buffer(request),     asio::buffer(junk)};
  std::vector<tcp::socket> sockets;
  for (const asio::const_buffer opening : openings) {
    co_await sockets.emplace_back(s.io).async_connect(endpoint_of(listener.address()), asio::use_awaitable);
    co_await asio::async_write(sockets.back(), opening, asio::use_awaitable);
  }
  co_return sockets;
}

std::vector<std::string> own_listening_addresses() {
  std::vector<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    ::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    if (const auto local = cofab::detail::socket_address::local_of(fd); listens != 0 && local.valid())
      found.push_back(local.text());
  }
  return found;
}

task<> until_dropped(tcp::socket& socket) {
  std::array<char, 256> ignored{};
  while (!co_await error_of(socket.async_read_some(asio::buffer(ignored), asio::use_awaitable))) {
  }
}

}  // namespace

TEST_CASE("every broken record ends its own session, with the reason") {
  using namespace protocol;
  const std::vector<std::byte> some(8);
  std::vector<std::byte> many_offers;
  for (std::uint64_t id = 0; id <= max_unfinished; ++id)
    std::ranges::copy(records(offer{id, MiB}), std::back_inserter(many_offers));
  const std::vector<std::pair<std::string, std::vector<std::byte>>> cases{
      {"cut short", raw({2, 0})},
      {"cut short", raw({2, 0, 255, 255, 1})},
      {"unknown type", raw({99, 0, 0, 0})},
      {"lane", raw({2, 5, 0, 0})},
      {"longer than", raw({10, 0, 9, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0})},
      {"hello", records(hello{})},
      {"larger than agreed", records(offer{0, UINT64_MAX})},
      {"without an offer", records(announce{0, MiB})},
      {"overran",
       records(announce{0, 128 * KiB}, announce{1, 128 * KiB}, announce{2, 128 * KiB}, announce{3, 128 * KiB})},
      {"out of turn", records(offer{5, MiB})},
      {"too many", many_offers},
      {"overfilled", records(announce{0, 7}, piece{0, some})},
      {"not on its way", records(offer{0, MiB}, piece{0, some})},
      {"could not", records(announce{0, 100}, landed{0})},
      {"never began", records(withdraw{0})},
      {"never made", records(grant{0, 1, 2, 1})},
      {"never made", records(early_grant{1, 1, 2, MiB})},
      {"never made", records(decline{0})},
      {"more of a window", records(window{1})},
      {"unknown type", records(fenced{1})},
      {"never asked", records(atomic_result{})},
      {"unknown kind", records(atomic_request{0, 0, 0, 0, 2})},
      {"moved out of turn", records(protocol::move{1})},
      {"confirmed a write", records(written{1})},
      {"answered a read", records(read_reply{some})},
      {"read nothing", records(read_bytes{0, 0, 0})},
      {"closed out of turn", records(closing{2})},
      {"unfinished", records(offer{0, MiB}, closing{1})}};
  stage s;
  s.run_connected([&](session bystander, session its_peer) -> task<> {
    for (const auto& [reason, bytes] : cases) {
      CAPTURE(reason);
      const session_pair ends = co_await connect(s.client, s.server);
      send_records(ends.dialled, bytes);
      CHECK(co_await error_of(ends.accepted.lane(1).async_receive()) == errc::protocol_violation);
      CHECK_MESSAGE(contains(ends.accepted.close_reason(), reason), ends.accepted.close_reason());
      co_await round_trip(bystander, its_peer);
    }
  });
}

TEST_CASE("a peer that is granted memory for a large message and only sends heartbeats loses it") {
  stage s({.peer_timeout = patient(400ms)});
  s.run_connected([&](session a, session b) -> task<> {
    const std::size_t before = s.server.stats().receive_memory;
    const pending sent;
    a.async_send(pattern(8 * MiB, 1), sent.token());
    co_await b.async_wait_readable();
    send_records(b, records(protocol::decline{0}));  // The sender forgets the message, and the receiver does not.
    CHECK(co_await sent.result() == eof);
    CHECK(co_await error_of(b.async_receive()) == errc::timed_out);
    CHECK(contains(b.close_reason(), "granted"));
    CHECK(s.server.stats().receive_memory <= before);
  });
}

TEST_CASE("half a handshake stalls nobody, and is dropped in time") {
  SKIP_UNLESS(listens_on_tcp(), "verbs listens on no socket that a stranger can write to");
  stage s({}, {.connect_timeout = 500ms});
  s.run_connected([&](session a, session b) -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const pending accepting;
    listener.async_accept(accepting.token());
    std::vector<tcp::socket> sockets = co_await strangers(s, listener, co_await recorded_request(s));
    co_await round_trip(a, b);
    const session genuine = co_await s.client.async_connect(listener.address());
    CHECK(co_await accepting.result() == success);
    co_await round_trip(genuine, accepting.session());
    accepting.session() = {};

    const std::uint64_t sleeps = s.server.stats().sleeps;
    for (tcp::socket& socket : sockets) co_await until_dropped(socket);
    CHECK(s.server.stats().sleeps > sleeps);
    CHECK(s.server.stats().sleeps < sleeps + 200);
  });
}

TEST_CASE("half a request to the endpoint under a connectionless session stalls nobody") {
  SKIP_UNLESS(provider() == "tcp" && connectionless(), "only tcp's connectionless endpoint listens on a TCP port");
  stage connected({.endpoints = cofab::endpoint_kind::connected});
  std::string header;
  connected.run([&]() -> task<> {
    const cofab::listener listener = connected.server.listen(any_port());
    const relay wire(connected.io, listener.address());
    co_await connected.client.async_connect(wire.address());
    header = wire.transcript().substr(0, 32);
  });
  stage s;
  s.run_connected([&](session a, session b) -> task<> {
    // The listener has closed, so the sockets of ours that still listen are the two endpoints'.
    std::vector<tcp::socket> sockets;
    for (const std::string& address : own_listening_addresses()) {
      co_await sockets.emplace_back(s.io).async_connect(endpoint_of(address), asio::use_awaitable);
      co_await asio::async_write(sockets.back(), asio::buffer(header), asio::use_awaitable);
    }
    CHECK(sockets.size() == 2);
    // rxm looks for new connections every 10 ms.
    for (const auto end = s.client.now() + 100ms; s.client.now() < end;) co_await round_trip(a, b);
    sockets.clear();
    const auto used = cpu_time();
    co_await s.client.async_sleep(300ms);
    CHECK(cpu_time() - used < 150ms);
    co_await round_trip(a, b);
  });
}

TEST_CASE("silent clients beyond max_handshakes push out the oldest") {
  SKIP_UNLESS(listens_on_tcp(), "verbs listens on no socket that a stranger can write to");
  stage s({}, {.connect_timeout = 1h, .max_handshakes = 4});
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    std::vector<tcp::socket> sockets;
    for (int count = 0; count < 20; ++count)
      co_await sockets.emplace_back(s.io).async_connect(endpoint_of(listener.address()), asio::use_awaitable);
    for (std::size_t index = 0; index < 16; ++index) co_await until_dropped(sockets[index]);
    CHECK(co_await error_of(s.client.async_connect(listener.address())) == success);
  });
}

TEST_CASE("closing a listener with clients half connected leaks nothing") {
  stage s;
  std::size_t descriptors = 0;
  for (std::size_t round = 0; round < openings(100, 12); ++round) {
    if (round == 1) descriptors = open_descriptors();
    s.run([&]() -> task<> {
      const cofab::listener listener = s.server.listen(any_port());
      std::vector<tcp::socket> sockets;
      if (listens_on_tcp()) sockets = co_await strangers(s, listener, co_await recorded_request(s));
      const std::array<pending, 4> clients;
      for (const pending& client : clients) s.client.async_connect(listener.address(), client.token());
      for (std::size_t turn = 0; turn < round % 12; ++turn) co_await s.client.async_sleep(0s);
      listener.close();
      for (const pending& client : clients) {
        if (!co_await client.result()) CHECK(co_await error_of(client.session().async_receive()) == errc::peer_lost);
      }
      for (tcp::socket& socket : sockets) co_await until_dropped(socket);
    });
  }
  CHECK(open_descriptors() == descriptors);
}

TEST_CASE("running out of descriptors neither spins nor sticks") {
  SKIP_UNLESS(!sanitized(), "the sanitizer needs descriptors of its own");
  stage s({.spin = 0us});
  s.run_connected([&](session a, session b) -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    tcp::socket queued(s.io, tcp::v4());
    rlimit before{};
    ::getrlimit(RLIMIT_NOFILE, &before);
    const rlimit low{open_descriptors() + 64, before.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &low);
    std::vector<cofab::detail::unique_fd> hoard;
    while (hoard.emplace_back(::dup(0))) {
    }

    CHECK(co_await error_of(s.client.async_connect(listener.address())) == errc::out_of_resources);
    if (listens_on_tcp()) co_await queued.async_connect(endpoint_of(listener.address()), asio::use_awaitable);
    const auto used = cpu_time();
    const std::uint64_t sleeps = s.server.stats().sleeps;
    co_await s.client.async_sleep(300ms);
    CHECK(cpu_time() - used < 150ms);
    CHECK(s.server.stats().sleeps < sleeps + 200);
    co_await round_trip(a, b);

    // Room comes back one descriptor at a time, so that every step of a connection meets the limit.
    do hoard.pop_back();
    while (co_await error_of(s.client.async_connect(listener.address(), cofab::within(patient(200ms)))) &&
           !hoard.empty());
    hoard.clear();
    ::setrlimit(RLIMIT_NOFILE, &before);
    CHECK(co_await error_of(s.client.async_connect(listener.address())) == success);
  });
}

TEST_CASE("ten thousand sessions opened and lost leave descriptors and memory level") {
  stage s;
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    const session_pair anchor = co_await connect(s.client, s.server);
    const std::size_t total = openings(10'000, 60);
    std::size_t descriptors = 0;
    std::size_t resident = 0;
    for (std::size_t count = 0; count < total; ++count) {
      // A shared endpoint's buffers become resident as they are first used, which takes some hundred sessions.
      if (count == (connectionless() ? total * 3 / 4 : total / 10)) {
        descriptors = open_descriptors();
        resident = resident_bytes();
      }
      session one = co_await s.client.async_connect(listener.address());
      session other = co_await listener.async_accept();
      if (count % 2 == 0) std::swap(one, other);
      one.abort();
      REQUIRE(co_await error_of(other.async_receive()) == errc::peer_lost);
    }
    CHECK(open_descriptors() <= descriptors);
    CHECK(s.server.stats().sessions == 1);
    CHECK(s.client.stats().sessions_lost + s.server.stats().sessions_lost == total);
    if (!sanitized()) CHECK(resident_bytes() < resident + (2 * MiB));  // A sanitizer holds freed memory back.
  });
}
