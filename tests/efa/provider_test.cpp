// What only the efa provider does, on the stand-in for its device. `./dev efa` runs these.
#include <dlfcn.h>

#include <csignal>
#include <thread>

#include "controls.hpp"
#include "fabric/library.hpp"
#include "support/remote_peer.hpp"
#include "support/tampering.hpp"

namespace {

using namespace test;
using cofab::region;
using cofab::session;
using efa_stand_in::status;

template <class Function>
Function& control(const char* name) {
  void* const found = ::dlsym(RTLD_DEFAULT, name);
  REQUIRE_MESSAGE(found != nullptr, "the stand-in is not preloaded");
  return *reinterpret_cast<Function*>(found);
}

efa_stand_in::counters device_counts() {
  efa_stand_in::counters now;
  control<decltype(efa_stand_in_count)>("efa_stand_in_count")(&now);
  return now;
}

bool libfabric_is_before(unsigned major, unsigned minor) {
  return cofab::detail::fabric::libfabric().version < FI_VERSION(major, minor);
}

cofab::options on_device(unsigned device, cofab::options others = {}) {
  others.nics = {"efa_" + std::to_string(device) + "-rdm"};
  return others;
}

/// Nothing reaches the device for as long as this lives, as if its host had died.
class dead_device {
 public:
  explicit dead_device(unsigned device) : device_(device) { set_(device, status::unresponsive); }
  dead_device(const dead_device&) = delete;
  dead_device& operator=(const dead_device&) = delete;
  ~dead_device() { set_(device_, status::ok); }

 private:
  using setter = decltype(efa_stand_in_fail_traffic_to);
  setter& set_ = control<setter>("efa_stand_in_fail_traffic_to");
  unsigned device_;
};

class captured_log {
 public:
  captured_log() {
    cofab::set_log_sink([this](cofab::log_level /*level*/, std::string_view line) { text.append(line) += '\n'; });
  }
  captured_log(const captured_log&) = delete;
  captured_log& operator=(const captured_log&) = delete;
  ~captured_log() { cofab::set_log_sink({}); }

  std::string text;
};

/// Sends numbered messages that each fill a frame, and checks them.
task<> stream(session from, session to, std::uint64_t count) {
  for (std::uint64_t next = 0; next < count; ++next) from.async_send(pattern(15'000, next), asio::detached);
  for (std::uint64_t next = 0; next < count; ++next) REQUIRE(holds((co_await to.async_receive()).bytes(), next));
}

/// Enough sessions that what they may send together is more than an endpoint has receives for.
task<std::vector<session>> dial_many(cofab::runtime from, std::string address) {
  std::vector<session> all;
  while (all.size() < 40) all.push_back(co_await from.async_connect(address));
  co_return all;
}

task<> flood_until_refused(cofab::runtime from, std::vector<session> all) {
  const std::size_t before = device_counts().receivers_not_ready;
  for (const session& next : all) {
    for (std::uint64_t count = 0; count < 16; ++count) next.async_send(pattern(15'000, count), asio::detached);
  }
  const std::function<bool()> refused = [&] { return device_counts().receivers_not_ready > before; };
  co_await until(from, refused);
}

}  // namespace

TEST_CASE("packets that overtake each other, between two devices, are put back in order") {
  stage s(on_device(1), on_device(0));
  const std::size_t before = device_counts().packets_overtaken;
  s.run_connected([](session a, session b) { return stream(a, b, 300); });
  CHECK(device_counts().packets_overtaken > before);
}

TEST_CASE("a client whose host dies before the provider's handshake does not abort its server") {
  const captured_log log;
  stage s(on_device(1, {.connect_timeout = 500ms}), on_device(0));
  s.run([&]() -> task<> {
    const cofab::listener listener = s.server.listen(any_port());
    {
      const dead_device dead(1);
      const std::size_t before = device_counts().injected_failures;
      CHECK(co_await error_of(s.client.async_connect(listener.address())) != success);
      CHECK(device_counts().injected_failures > before);
      if (libfabric_is_before(2, 3)) CHECK_MESSAGE(contains(log.text, "Unresponsive"), log.text);
    }
    const cofab::runtime other(s.io, on_device(0));
    const session a = co_await other.async_connect(listener.address());
    co_await round_trip(a, co_await listener.async_accept());
  });
}

TEST_CASE("a failed send says what the device found, hurts no other peer, and lets the two connect again") {
  stage s(on_device(1), on_device(0));
  s.run([&]() -> task<> {
    const cofab::runtime healthy(s.io, on_device(1));
    for (int round = 0; round < 3; ++round) {
      const session_pair beside = co_await connect(s.client, healthy);
      const session_pair ends = co_await connect(s.client, s.server);
      co_await stream(ends.dialled, ends.accepted, 100);
      const dead_device dead(0);
      for (int count = 0; count < 8; ++count) ends.dialled.async_send(pattern(15'000, 1), asio::detached);
      CHECK(co_await error_of(ends.dialled.async_receive()) == errc::peer_lost);
      const std::string reason(ends.dialled.close_reason());
      CHECK_MESSAGE(contains(reason, "Unresponsive"), reason);
      if (!libfabric_is_before(2, 0)) CHECK_MESSAGE(contains(reason, "Peer EFA addr"), reason);
      co_await stream(beside.dialled, beside.accepted, 100);
    }
  });
}

TEST_CASE("on efa, a runtime that sleeps is woken by each packet, and an idle one does not spin") {
  remote_peer peer;
  stage s({.spin = 0us});
  s.run([&]() -> task<> {
    co_await peer.dial(s.client);
    const session link = std::move(peer.link);
    co_await warm_rail(s.client, link, peer.memory);
    for (int round = 0; round < 20; ++round) {
      co_await s.client.async_sleep(2ms);
      co_await link.async_send("ping");
      co_await link.async_receive(cofab::within(1s));  // Sooner than a heartbeat would wake either.
    }
    const auto used = cpu_time();
    co_await s.client.async_sleep(500ms);
    CHECK(cpu_time() - used < 50ms);
    link.abort();
  });
}

TEST_CASE("all that an endpoint pins is small, and counts against max_pinned_bytes") {
  for (const std::size_t limit : {4096 * MiB, 4 * MiB}) {
    CAPTURE(limit);
    const std::size_t before = device_counts().registered_bytes;
    stage s(on_device(0, {.max_pinned_bytes = limit}));
    s.run_connected([&](session a, session b) -> task<> {
      co_await warm_rail(s, a);
      co_await stream(a, b, 100);
      co_await stream(b, a, 100);
      const std::size_t pinned = device_counts().registered_bytes - before;
      CHECK(pinned <= s.client.stats().pinned_bytes + s.server.stats().pinned_bytes);
      CHECK(pinned <= 2 * std::min(limit, 8 * MiB));
    });
  }
  const stage cramped({.max_pinned_bytes = 64 * KiB});
  const refusal told = refusal_of([&] { (void)cramped.server.listen(any_port()); });
  CHECK(told.code == errc::limit_reached);
  CHECK_MESSAGE(contains(told.text, "max_pinned_bytes"), told.text);
}

TEST_CASE("at max_pinned_bytes, sessions share the packets that there are") {
  constexpr std::size_t limit = 256 * MiB;
  stage s(on_device(0, {.max_pinned_bytes = limit}), {});
  s.run([&]() -> task<> {
    const cofab::runtime second(s.io);
    const session_pair one = co_await connect(s.client, s.server);
    const session_pair two = co_await connect(s.client, second);
    const region rest = s.client.allocate(limit - s.client.stats().pinned_bytes);
    const pending beside = spawn(s.client, stream(one.dialled, one.accepted, 200));
    const pending again = spawn(s.client, stream(two.dialled, two.accepted, 200));
    CHECK(co_await beside.result() == success);
    CHECK(co_await again.result() == success);
    CHECK(s.client.stats().pinned_bytes == limit);
  });
}

TEST_CASE("packets that find no receive are sent again") {
  remote_peer peer;
  stage s(on_device(0));
  s.run([&]() -> task<> {
    const std::vector<session> all = co_await dial_many(s.client, peer.address);
    peer.program.stop();
    co_await flood_until_refused(s.client, all);
    peer.program.resume();
    for (const session& next : all) {
      for (std::uint64_t count = 0; count < 16; ++count) REQUIRE(holds((co_await next.async_receive()).bytes(), count));
    }
  });
}

TEST_CASE("a runtime closes though a frozen peer has no receive for its packets") {
  remote_peer peer;
  const std::size_t before = device_counts().queue_pairs;
  {
    stage s(on_device(0));
    s.run([&]() -> task<> {
      const std::vector<session> all = co_await dial_many(s.client, peer.address);
      peer.program.stop();
      co_await flood_until_refused(s.client, all);
      for (const session& next : all) next.abort();
    });
  }
  CHECK(device_counts().queue_pairs == before + (libfabric_is_before(2, 5) ? 1 : 0));
  peer.program.signal(SIGKILL);
  peer.program.wait();
  // The provider pauses between attempts, and each endpoint that closes looks at those that could not.
  while (device_counts().queue_pairs != before) (void)stage().server.listen(any_port());
}

TEST_CASE("the device reads and writes while its owner's loop does not run") {
  SKIP_UNLESS(direct_rails(), "needs rails");
  asio::io_context owners_io{1};
  const cofab::runtime owner(owners_io, on_device(0));
  const cofab::listener listener = owner.listen(any_port());
  const region theirs = owner.allocate(4 * MiB, access::remote_read_write);
  const cofab::remote_region remote = theirs.remote();
  const std::string address = listener.address();
  const pending accepting;
  listener.async_accept(accepting.token());
  const auto busy = asio::make_work_guard(owners_io);
  std::jthread owners_loop([&](const std::stop_token& stop) {
    const std::stop_callback stopper(stop, [&] { owners_io.stop(); });
    owners_io.run();
  });
  stage s(on_device(1));
  s.run([&]() -> task<> {
    const session link = co_await s.client.async_connect(address);
    co_await warm_rail(s.client, link, remote);
    owners_loop = {};
    const std::size_t before = device_counts().transfers_served;
    const region ours = s.client.allocate(theirs.size());
    fill(ours.bytes(), 1);
    co_await link.async_write(ours, remote);
    CHECK(holds(theirs.bytes(), 1));
    fill(theirs.bytes(), 2);
    co_await link.async_read(remote, ours);
    CHECK(holds(ours.bytes(), 2));
    CHECK(device_counts().transfers_served >= before + 8);
    link.abort();
  });
}

TEST_CASE("a rail gathers many scattered entries, and the provider refuses none half way") {
  SKIP_UNLESS(direct_rails(), "needs rails");
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    constexpr std::size_t entry = 64;
    constexpr std::size_t scattered = 400 * entry;
    const region theirs = s.server.allocate(16 * MiB, access::remote_read_write);
    const region ours = s.client.allocate(theirs.size());
    fill(ours.bytes(), 1);
    co_await warm_rail(s, a);
    const std::uint64_t before = a.rails().at(0).bytes;
    const std::uint64_t refused = a.stats().refused_posts;
    std::vector<cofab::transfer> batch;
    for (std::size_t at = 0; at < scattered; at += entry)
      batch.emplace_back(ours.slice(scattered - entry - at, entry), theirs.remote().slice(at, entry));
    // One large entry keeps the batch out of frames.
    const std::size_t rest = ours.size() - scattered;
    batch.emplace_back(ours.slice(scattered, rest), theirs.remote().slice(scattered, rest));
    co_await a.async_write_batch(batch);
    fill(ours.bytes(), 2);
    co_await a.async_read_batch(batch);
    CHECK(holds(ours.bytes(), 1));
    CHECK(a.rails().at(0).bytes == before + (2 * ours.size()));
    CHECK(a.stats().refused_posts == refused);
  });
}

TEST_CASE("a read-only region is not written, by the device or by a copy") {
  stage s;
  s.run_connected([&](session a, session /*b*/) -> task<> {
    CHECK(has_rma(a) == direct_rails());
    const region theirs = s.server.allocate(past_frames, access::remote_read);
    const region ours = s.client.allocate(past_frames);
    co_await warm_rail(s, a);
    fill(ours.bytes(), 1);
    const std::size_t before = device_counts().transfers_refused;
    CHECK(co_await error_of(a.async_write(ours, forged(theirs.remote(), past_frames))) == errc::access_denied);
    CHECK(all_zero(theirs.bytes()));
    CHECK((device_counts().transfers_refused > before) == direct_rails());
  });
}
