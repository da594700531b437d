// A session's life, the rendezvous and the ring, step by step and with no I/O.
#include <deque>
#include <memory>
#include <random>

#include "link/ring/copy_choice.hpp"
#include "paths/pairing.hpp"
#include "protocol/lifecycle.hpp"
#include "protocol/rail_life.hpp"
#include "protocol/rendezvous.hpp"
#include "protocol/ring.hpp"
#include "support/environment.hpp"

using namespace test;
using namespace cofab::detail::protocol;
using cofab::errc;

namespace {

using life = lifecycle::state;

lifecycle opened() {
  lifecycle made(cofab::detail::protocol::role::acceptor);
  made.advance(life::open);
  return made;
}

}  // namespace

TEST_CASE("a session takes each record only in its own state") {
  lifecycle session(cofab::detail::protocol::role::dialler);
  for (const life now : {life::greeting, life::moving, life::open}) {
    CHECK(session.opening());
    session.advance(now);
    for (const life wanted : {life::greeting, life::moving, life::open}) {
      if (wanted == now) CHECK_NOTHROW(session.expect(wanted));
      if (wanted != now) CHECK_THROWS_AS(session.expect(wanted), violation);
    }
  }
  CHECK(!session.refusal());
  CHECK(session.close());
  CHECK_NOTHROW(session.expect(life::open));
}

TEST_CASE("a session that its peer is closing refuses new work, and answers only once the peer has finished") {
  const std::error_code eof = cofab::detail::end_of_session();
  lifecycle session = opened();
  CHECK(session.peer_declined());
  CHECK((session.refusal() == eof && !session.next_stage(true)));
  CHECK(!session.heard_stage(1));
  CHECK((session.next_stage(false) == 1 && session.next_stage(false) == 2 && !session.next_stage(true)));
  session.heard_stage(2);
  const lifecycle::ending result = session.end(errc::peer_lost);
  CHECK((result.pending == eof && result.orderly && !result.lost && !session.close_result()));
  CHECK(session.refusal() == eof);
  session.close();
  CHECK((session.is(life::ended) && session.refusal() == errc::closed));
}

TEST_CASE("a session's end says who lost what") {
  lifecycle lost = opened();
  lost.peer_declined();
  CHECK(lost.end(errc::peer_lost).lost);
  CHECK((lost.refusal() == errc::peer_lost && lost.close_result() == errc::peer_lost));
  CHECK(!opened().end(errc::closed).lost);
  CHECK(!lifecycle(cofab::detail::protocol::role::dialler).end(errc::connection_refused).lost);

  lifecycle closing = opened();
  closing.close();
  CHECK((!closing.next_stage(false) && closing.next_stage(true) == 1));
  CHECK(closing.end(errc::timed_out).pending == errc::timed_out);
  CHECK(closing.refusal() == errc::closed);
}

TEST_CASE("an offered message is written if both ends can register it, and comes in pieces otherwise") {
  const std::vector<std::byte> half(50);
  for (const bool receiver_can : {false, true}) {
    for (const bool sender_can : {false, true}) {
      message_sender sender(offer{7, 100});
      message_receiver receiver(offer{7, 100});
      CHECK_THROWS_AS(receiver.heard(landed{7}), violation);
      CHECK_THROWS_AS((void)receiver.heard(piece{7, half}), violation);
      const grant answer = receiver.accept(receiver_can ? std::optional(message_receiver::place{1, 2}) : std::nullopt);
      sender.heard(answer);
      CHECK_THROWS_AS(sender.heard(answer), violation);
      CHECK_THROWS_AS(sender.heard(decline{7}), violation);
      if (sender.now() == message_sender::state::granted) sender.begin(sender_can);
      CHECK((sender.now() == message_sender::state::writing) == (receiver_can && sender_can));

      if (sender.now() == message_sender::state::writing) receiver.heard(landed{7});
      for (; sender.now() == message_sender::state::streaming && sender.left() != 0; sender.streamed(half.size())) {
        CHECK(receiver.heard(piece{7, half}) == 100 - sender.left());
        CHECK_THROWS_AS(receiver.heard(landed{7}), violation);
      }
      CHECK(receiver.now() == message_receiver::state::whole);
    }
  }
  CHECK_THROWS_AS((void)message_receiver(announce{0, 49}).heard(piece{0, half}), violation);
}

TEST_CASE("a ring delivers every frame in order while it wraps, grows and shrinks, and never sticks") {
  struct alignas(ring_control) memory : std::array<std::byte, ring_control::memory_size> {};
  const auto shared = std::make_unique<memory>();
  ring_writer out(shared->data());
  ring_reader in(shared->data());
  std::mt19937 chance(1);  // NOLINT(cert-*): the same every run
  std::deque<std::pair<std::size_t, std::uint64_t>> sent;
  std::size_t most_used = 0;
  std::size_t size = 0;
  for (std::uint64_t step = 0; step < 30'000; ++step) {
    if (step % 2 == 0) size = 1 + (chance() % 16'380 >> (chance() % 8));
    const bool reader_is_idle = !in.ready();
    const ring_writer::step next = out.find_room(size, step % 4000 > 2000);
    REQUIRE((next != ring_writer::step::wait || !reader_is_idle));
    if (next == ring_writer::step::grow) out.use(most_used = std::min(4 * out.used(), ring_control::memory_size));
    if (next == ring_writer::step::wrap) out.wrap();
    if (next == ring_writer::step::write) {
      fill(out.room().first(size), step);
      out.publish(size);
      if (step % 3 != 0) out.expect(size);
      sent.emplace_back(size, step);
    }
    if (step % 4000 == 0) out.use(ring_control::least_used);
    for (; in.ready() && chance() % 100 < (step % 1000 < 500 ? 20U : 80U); in.release()) {
      const std::span<const std::byte> frame = in.take();
      if (frame.empty()) continue;
      REQUIRE((frame.size() == sent.front().first && holds(frame, sent.front().second)));
      sent.pop_front();
    }
  }
  CHECK(most_used == ring_control::memory_size);
}

TEST_CASE("a copy past the cache writes just its bytes, at any alignment") {
  std::vector<std::byte> from(300);
  fill(from, 1);
  for (const std::size_t size : {1U, 63U, 64U, 65U, 200U}) {
    for (std::size_t offset = 0; offset < 70; ++offset) {
      std::vector<std::byte> made(300);
      std::vector<std::byte> wanted(300);
      std::copy_n(&from[offset % 7], size, &wanted[offset]);
      cofab::detail::copy_past_cache(&made[offset], std::span(from).subspan(offset % 7, size));
      REQUIRE(made == wanted);
    }
  }
}

TEST_CASE("a ring's writer keeps to the faster way of copying, and follows when that changes") {
  using cofab::detail::copy_choice;
  copy_choice choice;
  copy_choice::time_point now;
  const auto share_bypassing = [&](std::chrono::nanoseconds cached, std::chrono::nanoseconds bypassing) {
    constexpr unsigned copies = 200'000;
    unsigned count = 0;
    for (unsigned index = 0; index < copies; ++index) {
      count += choice.bypasses_cache() ? 1 : 0;
      now += choice.bypasses_cache() ? bypassing : cached;
      if (index % 1000 == 0) now += std::chrono::seconds(1);
      choice.note_copy(16'384, now);
    }
    return 100 * count / copies;
  };
  using std::chrono::nanoseconds;
  CHECK(share_bypassing(nanoseconds(1700), nanoseconds(1000)) > 90);
  CHECK(share_bypassing(nanoseconds(700), nanoseconds(1000)) < 10);
  CHECK(share_bypassing(nanoseconds(1700), nanoseconds(1000)) > 90);
  CHECK(share_bypassing(nanoseconds(1050), nanoseconds(1000)) < 10);
}

TEST_CASE("an attachment needs the session's token and the secret, and is good once") {
  const session_token token{1, {2, 3}};
  const auto key = derive_key("sesame");
  const attach_handshake dialler(token, key);
  attach_handshake acceptor(token, key);
  CHECK(attach_handshake::session_named(dialler.request({5})) == 1);
  CHECK(!acceptor.admit(attach_handshake(token, std::nullopt).request({1})));
  CHECK(!acceptor.admit(attach_handshake({1, {2, 4}}, key).request({1})));
  CHECK(!acceptor.admit(acceptor.reply({1})));
  for (const std::uint64_t epoch : {2U, 1U, 70U, 7U}) {
    CHECK(acceptor.admit(dialler.request({epoch})).value_or(attachment()).epoch == epoch);
    CHECK(!acceptor.admit(dialler.request({epoch})));
  }
  CHECK(!acceptor.admit(dialler.request({6})));  // Too old to tell.
  CHECK(dialler.is_reply(acceptor.reply({7}), {7}));
  CHECK(!dialler.is_reply(acceptor.reply({7}), {8}));
  CHECK(!dialler.is_reply(dialler.request({7}), {7}));
}

TEST_CASE("a rail opens at the acceptor only once the dialler has announced it and spoken on it") {
  rail_life dialler(cofab::detail::protocol::role::dialler);
  rail_life acceptor(cofab::detail::protocol::role::acceptor);
  CHECK((dialler.take_announcement() && !dialler.take_announcement()));
  CHECK(dialler.now() == rail_life::state::opening);
  acceptor.heard_announcement();
  CHECK(!acceptor.take_announcement());
  acceptor.peer_spoke();
  CHECK(acceptor.take_announcement());
  dialler.heard_announcement();
  CHECK((dialler.now() == rail_life::state::open && acceptor.now() == rail_life::state::open));
  CHECK_THROWS_AS(dialler.heard_announcement(), violation);
}

TEST_CASE("addresses pair by subnet, or by name, and never with one that this host has too") {
  using namespace cofab::detail;
  const auto at = [](const char* host) { return numeric_address({host, 0}).value_or(socket_address()); };
  const std::vector<nic_address> ours{{{.name = "a", .address = at("10.0.0.1"), .prefix = 24}},
                                      {{.name = "b", .address = at("10.0.4.1"), .prefix = 22}},
                                      {{.name = "bridge", .address = at("172.17.0.1"), .prefix = 16}}};
  const std::vector theirs{at("10.0.0.2"), at("10.0.8.2"), at("172.17.0.1"), at("10.0.7.2")};
  const auto pairs = [&](bool named) {
    std::string all;
    for (const path& next : pair_up({.local = ours[0].address, .remote = theirs[0]}, ours, theirs, named))
      all += next.local.host() + ">" + next.remote.host() + " ";
    return all;
  };
  CHECK(pairs(false) == "10.0.4.1>10.0.7.2 >10.0.8.2 >172.17.0.1 ");
  CHECK(pairs(true) == "10.0.4.1>10.0.7.2 10.0.0.1>10.0.8.2 10.0.4.1>10.0.8.2 172.17.0.1>10.0.8.2 >172.17.0.1 ");
}
