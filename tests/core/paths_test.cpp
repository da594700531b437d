// Promise 13 and striping, between two network namespaces and on two RDMA devices.
#include <csignal>

#include "support/own_network.hpp"
#include "support/remote_peer.hpp"
#include "support/tampering.hpp"

using namespace test;
using cofab::region;
using cofab::session;
using rail_state = cofab::rail_status::state_type;

namespace {

struct far_peer : remote_peer {
  explicit far_peer(const std::string& on = "0.0.0.0") : remote_peer(on, {"ip", "netns", "exec", "far"}) {
    address = "10.0.0.2" + address.substr(address.rfind(':'));
  }
};

bool two_devices() { return (makes_posts() || direct_rails()) && !variable("COFAB_TEST_SECOND_HOST").empty(); }

struct peer_on_every_device : remote_peer {
  peer_on_every_device() : remote_peer("0.0.0.0") { address = host() + address.substr(address.rfind(':')); }
};

void shell(const std::string& command) {
  const outcome done = run_program({"sh", "-c", command});
  REQUIRE_MESSAGE(done.status == 0, done.output);
}

std::size_t open_rails(const session& peer) {
  return static_cast<std::size_t>(std::ranges::count(peer.rails(), rail_state::open, &cofab::rail_status::state));
}

/// Numbered messages of every size, and writes that are read back, until told to stop.
struct load {
  task<> send() {
    for (; !stop; ++sent) {
      while (sent - echoed > 8) co_await runtime.async_sleep(200us);
      co_await peer.link.async_send(pattern(size_of(sent), sent));
    }
    co_await peer.link.async_send("");
  }

  task<> receive() {
    for (;; ++echoed) {
      const cofab::message next = co_await peer.link.async_receive();
      if (next.size() == 0) co_return;
      REQUIRE((next.size() == size_of(echoed) && holds(next.bytes(), echoed)));
    }
  }

  task<> move() {
    const region out = runtime.allocate(scaled(2 * MiB, MiB));
    const region back = runtime.allocate(out.size());
    for (; !stop; ++moved) {
      fill(out.bytes(), moved);
      co_await peer.link.async_write(out, peer.memory);
      co_await peer.link.async_read(peer.memory, back);
      REQUIRE(holds(back.bytes(), moved));
    }
  }

  task<> progress() {
    const std::size_t echoed_by = echoed + scaled(20, 6);
    const std::size_t moved_by = moved + 2;
    while ((echoed < echoed_by || moved < moved_by) && peer.link.is_open()) co_await runtime.async_sleep(1ms);
    REQUIRE_MESSAGE(peer.link.is_open(), peer.link.close_reason());
  }

  static std::size_t size_of(std::size_t number) { return std::array<std::size_t, 3>{8, 50'000, 300'000}[number % 3]; }

  cofab::runtime runtime;
  remote_peer& peer;
  std::size_t sent = 0;
  std::size_t echoed = 0;
  std::size_t moved = 0;
  bool stop = false;
};

}  // namespace

TEST_CASE("a transfer uses every pair of NICs, and a slow one less") {
  SKIP_UNLESS(one_stream(), "only tcp takes rails outside a guest");
  if (!on_two_hosts({"400mbit", "400mbit", "40mbit"})) return;
  shell("ip -n far link add lone up type veth && ip -n far address add 10.9.9.2/24 dev lone");
  far_peer peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io);
    co_await peer.dial(runtime);
    const region local = runtime.allocate(exposed_size());
    co_await peer.link.async_read(peer.memory, local);
    CHECK(holds(local.bytes(), peer_seed));
    const std::vector<cofab::rail_status> rails = peer.link.rails();
    REQUIRE(rails.size() == 4);
    CHECK((rails[1].local_address == "10.0.1.1" && rails[1].peer_address == "10.0.1.2"));
    CHECK(std::min(rails[0].bytes, rails[1].bytes) > rails[2].bytes);
    CHECK(rails[2].bytes != 0);
    CHECK((rails[3].state == rail_state::refused && contains(rails[3].reason, "subnet")));

    co_await peer.dial(cofab::runtime(io, {.max_rails = 2}));
    co_await peer.link.async_send(local.bytes());
    CHECK(holds((co_await peer.link.async_receive()).bytes(), peer_seed));
    CHECK(open_rails(peer.link) == 2);
    peer.link = {};
  });
}

TEST_CASE("a listener that is bound to one address offers others only if nics names them") {
  SKIP_UNLESS(one_stream(), "only tcp takes rails outside a guest");
  if (!on_two_hosts({"0", "0", "0"})) return;
  far_peer alone("10.0.0.2");
  const auto with_nics = [] {
    const scoped_variable nics("COFAB_NICS", "far0,far2");
    return std::make_unique<far_peer>("10.0.0.2");
  }();
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io);
    co_await alone.dial(runtime);
    CHECK(std::exchange(alone.link, {}).rails().size() == 1);
    co_await with_nics->dial(runtime);
    const session peer = std::exchange(with_nics->link, {});
    REQUIRE(peer.rails().size() == 2);
    while (peer.rails()[1].bytes == 0) co_await peer.async_read(with_nics->memory, runtime.allocate(MiB));
    CHECK(peer.rails()[1].peer_address == "10.0.2.2");
    CHECK(co_await error_of(runtime.async_connect("10.0.2.2" + with_nics->address.substr(8))) != success);
  });
}

TEST_CASE("a session outlives each of its paths going down, falling silent and coming back, but not all of them") {
  SKIP_UNLESS(one_stream(), "only tcp takes rails outside a guest");
  if (!on_two_hosts({"1gbit", "1gbit"})) return;
  const scoped_variable secret("COFAB_SECRET", "sesame");
  far_peer peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io, {.peer_timeout = 3s});
    co_await peer.dial(runtime);
    load work{runtime, peer};
    const std::array tasks{spawn(runtime, work.send()), spawn(runtime, work.receive()), spawn(runtime, work.move())};
    const std::function<bool()> both_open = [&] { return open_rails(peer.link) == 2 || !peer.link.is_open(); };
    const std::function<bool()> one_left = [&] { return open_rails(peer.link) < 2; };
    const std::array<std::pair<std::string, std::string>, 3> faults{{
        {"ip link set near0 down", "ip link set near0 up"},
        {"nft 'table ip cut { chain in { type filter hook input priority 0; iifname near1 drop; }; }'",
         "nft delete table ip cut"},
        {"ip -n far link set far0 down", "ip -n far link set far0 up"},
    }};
    for (const auto& [strike, mend] : faults) {
      CAPTURE(strike);
      co_await until(runtime, both_open);
      co_await work.progress();
      shell(strike);
      co_await until(runtime, one_left);
      co_await work.progress();
      CHECK(open_rails(peer.link) == 1);
      shell(mend);
    }
    work.stop = true;
    for (const pending& next : tasks) CHECK(co_await next.result() == success);
    CHECK(work.echoed == work.sent);
    CHECK(peer.link.stats().failovers >= 2);

    shell("ip link set near0 down && ip link set near1 down");
    CHECK(co_await error_of(peer.link.async_receive()) == errc::peer_lost);
    peer.link = {};
  });
}

TEST_CASE("a session gets past paths that connect and then lose full packets, as with a wrong MTU") {
  SKIP_UNLESS(one_stream(), "only tcp takes rails outside a guest");
  if (!on_two_hosts({"0", "0", "0"})) return;
  far_peer peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io);
    co_await peer.dial(runtime);
    const session link = std::exchange(peer.link, {});
    shell(
        "nft 'table ip narrow { chain out { type filter hook output priority 0; "
        "oifname { near0, near1 } meta length > 1200 drop; }; }'");
    co_await link.async_send(pattern(4 * KiB, 1));
    CHECK(holds((co_await link.async_receive()).bytes(), 1));
    CHECK(link.stats().failovers >= 2);

    // Once such a path has failed, its rails no longer open, so no write waits on one again.
    const region local = runtime.allocate(4 * MiB);
    const auto narrow = [&link] { return link.rails()[1]; };
    while (narrow().failures == 0) co_await link.async_write(local, peer.memory);
    const std::uint64_t carried = narrow().bytes;
    bool opened = false;
    while (narrow().failures < 4 && !opened) {
      co_await link.async_write(local.slice(0, MiB), peer.memory);
      opened = narrow().state == rail_state::open;
    }
    CHECK(!opened);
    CHECK(narrow().bytes == carried);
  });
}

TEST_CASE("a striped read whose peer stops for a while goes on over its rails") {
  SKIP_UNLESS(one_stream(), "only tcp takes rails outside a guest");
  if (!on_two_hosts({"400mbit", "400mbit"})) return;
  far_peer peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io, {.connect_timeout = 60s});
    co_await peer.dial(runtime);
    const session link = std::exchange(peer.link, {});
    const region local = runtime.allocate(exposed_size());
    const pending reading;
    link.async_read(peer.memory, local, reading.token());
    while (link.rails()[0].bytes == 0 || link.rails()[1].bytes == 0) co_await runtime.async_sleep(200us);
    peer.program.stop();
    while (open_rails(link) != 0) co_await runtime.async_sleep(1ms);
    peer.program.resume();
    CHECK(co_await reading.result() == success);
    CHECK(holds(local.bytes(), peer_seed));
    CHECK(link.rails()[0].bytes + link.rails()[1].bytes >= local.size());
  });
}

TEST_CASE("with several paths, a killed peer is still noticed long before the timeout") {
  SKIP_UNLESS(one_stream(), "only tcp takes rails outside a guest");
  if (!on_two_hosts({"0", "0"})) return;
  far_peer peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    co_await peer.dial(cofab::runtime(io, {.peer_timeout = 1h}));
    peer.program.signal(SIGKILL);
    CHECK(co_await error_of(std::exchange(peer.link, {}).async_receive()) == errc::peer_lost);
  });
}

TEST_CASE("on two devices, transfers and messages use both, and a refused write costs neither") {
  SKIP_UNLESS(two_devices(), "needs a second RDMA device");
  peer_on_every_device peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io);
    co_await peer.dial(runtime);
    const region local = runtime.allocate(exposed_size());
    for (const bool messages : {false, true}) {
      while (open_rails(peer.link) != 2) co_await peer.link.async_read(peer.memory, local);
      const std::vector<cofab::rail_status> before = peer.link.rails();
      while (peer.link.rails()[0].bytes == before[0].bytes || peer.link.rails()[1].bytes == before[1].bytes) {
        task<> next = messages ? peer.link.async_send(local.bytes()) : peer.link.async_read(peer.memory, local);
        co_await std::move(next);
        if (messages) CHECK(holds((co_await peer.link.async_receive()).bytes(), peer_seed));
        CHECK(holds(local.bytes(), peer_seed));
      }
      const cofab::remote_region stale = forged(peer.memory, 2 * local.size()).slice(local.size(), local.size());
      CHECK(co_await error_of(peer.link.async_write(local, stale)) == errc::access_denied);
    }
    co_await std::exchange(peer.link, {}).async_close();
  });
}

// Soft-RoCE makes no more connections once its interface has been set down under load, so this takes the carrier away.
TEST_CASE("on two devices, a session outlives each losing its carrier and getting it back") {
  SKIP_UNLESS(two_devices() && emulated(), "needs the guest's two RDMA devices");
  peer_on_every_device peer;
  asio::io_context io{1};
  run(io, [&]() -> task<> {
    const cofab::runtime runtime(io);
    co_await peer.dial(runtime);
    load work{runtime, peer};
    const std::array tasks{spawn(runtime, work.send()), spawn(runtime, work.receive()), spawn(runtime, work.move())};
    const std::function<bool()> both_open = [&] { return open_rails(peer.link) == 2 || !peer.link.is_open(); };
    for (const std::size_t device : {0U, 1U}) {
      CAPTURE(device);
      co_await until(runtime, both_open);
      const std::string set = "ip link set rdma" + std::to_string(device) + " carrier";
      const std::shared_ptr<void> mend(nullptr, [&set](void*) { run_program({"sh", "-c", set + " on"}); });
      shell(set + " off");
      // The kernel may take a second to report it, and meanwhile a software device still loops the traffic back.
      const std::function<bool()> left = [&] {
        return !peer.link.is_open() ||
               (peer.link.rails().at(device).state != rail_state::open && peer.link.stats().failovers > device);
      };
      co_await until(runtime, left);
      co_await work.progress();
      CHECK(peer.link.rails().at(device).state != rail_state::open);
    }
    work.stop = true;
    for (const pending& next : tasks) CHECK(co_await next.result() == success);
    CHECK(work.echoed == work.sent);
    CHECK(peer.link.stats().failovers >= 2);
    co_await std::exchange(peer.link, {}).async_close();
  });
}
