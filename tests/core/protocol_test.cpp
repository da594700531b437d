// The wire format and the state machines, with no I/O.
#include <sodium.h>

#include <deque>
#include <random>

#include <cofab/remote_region.hpp>

#include "protocol/close_sequence.hpp"
#include "protocol/credits.hpp"
#include "protocol/descriptor.hpp"
#include "protocol/handshake.hpp"
#include "protocol/liveness.hpp"
#include "protocol/pacing.hpp"
#include "protocol/packets.hpp"
#include "protocol/packing.hpp"
#include "protocol/records.hpp"
#include "protocol/ring.hpp"
#include "protocol/side_channel.hpp"
#include "protocol/striping.hpp"
#include "support/environment.hpp"

using namespace test;
using namespace cofab::detail::protocol;
using cofab::errc;

namespace {

std::string hex(std::span<const std::byte> bytes) {
  std::string text((2 * bytes.size()) + 1, '\0');
  return sodium_bin2hex(text.data(), text.size(), reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

std::vector<std::byte> unhex(std::string_view text) {
  std::vector<std::byte> bytes(text.size());
  std::size_t size = 0;
  REQUIRE(sodium_hex2bin(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size(), text.data(), text.size(), " ",
                         &size, nullptr) == 0);
  bytes.resize(size);
  return bytes;
}

template <class Record>
std::string encoded(const Record& record, std::uint8_t lane) {
  std::vector<std::byte> bytes(encoded_size(record));
  encode(record, lane, bytes.data());
  return hex(bytes);
}

enum class layer : std::uint8_t { frame, rail, side };

template <layer Of = layer::frame, class Record>
void check_golden(const Record& record, std::uint8_t lane, std::string_view golden) {
  const std::vector<std::byte> bytes = unhex(golden);
  CHECK(encoded(record, lane) == hex(bytes));
  std::string parsed;
  const auto visit = [&](const auto& found, std::uint8_t on) { parsed += encoded(found, on); };
  if constexpr (Of == layer::frame) parse_records(reader(bytes), visit);
  if constexpr (Of == layer::rail) parse_as<fence, fenced, padding>(reader(bytes), visit);
  if constexpr (Of == layer::side) parse_side_records(reader(bytes), visit);
  CHECK(parsed == hex(bytes));
}

constexpr std::string_view descriptor_v1 =
    "63667272 01 03 02 02 0807060504030201 1817161514131211 0010000000000000 1000000000000000 2000000000000000"
    "00000000 2827262524232221 0000000000000000 01000000 4433221100000000 0200000000700000 e1f4d2faeadb02d0";

const nonce some_nonce{std::byte{1}, std::byte{2}, std::byte{3}};

}  // namespace

TEST_CASE("the records of messages and atomics keep their bytes") {
  const std::vector<std::byte> payload = unhex("616263");
  check_golden(hello{0x0102030405060708, 1 << 30, 1, 16384, 12, 524288, 32768, 10000}, 0,
               "01002800 0807060504030201 0000004000000000 01000000 00400000 0c000000 00000800 00800000 10270000");
  check_golden(whole{payload}, 1, "02010300 616263");
  check_golden(announce{1, 2}, 2, "03021000 0100000000000000 0200000000000000");
  check_golden(offer{1, 2, 3}, 4, "04041800 0100000000000000 0200000000000000 0300000000000000");
  check_golden(early_grant{1, 2, 3, 4}, 0,
               "23002000 0100000000000000 0200000000000000 0300000000000000 0400000000000000");
  check_golden<layer::rail>(padding{payload}, 0, "22000300 616263");
  check_golden(grant{1, 2, 3, 1}, 0, "05001900 0100000000000000 0200000000000000 0300000000000000 01");
  check_golden(piece{1, payload}, 0, "06000b00 0100000000000000 616263");
  check_golden(landed{1}, 0, "07000800 0100000000000000");
  check_golden(withdraw{1}, 0, "08000800 0100000000000000");
  check_golden(decline{1}, 0, "09000800 0100000000000000");
  check_golden(window{1}, 0, "0a000800 0100000000000000");
  check_golden<layer::rail>(fence{1}, 0, "0b000800 0100000000000000");
  check_golden<layer::rail>(fenced{1}, 0, "0c000800 0100000000000000");
  check_golden(closing{1}, 0, "0d000800 0100000000000000");
  check_golden(atomic_request{1, 2, 3, 4, 1}, 0,
               "0e002100 0100000000000000 0200000000000000 0300000000000000 0400000000000000 01");
  check_golden(atomic_result{1, 1}, 0, "0f000900 0100000000000000 01");
}

TEST_CASE("side records keep their bytes") {
  const std::vector<std::byte> payload = unhex("616263");
  check_golden<layer::side>(introduce{payload}, 0, "c0000300 616263");
  check_golden<layer::side>(reject{payload}, 0, "c1000300 616263");
  check_golden<layer::side>(asleep{7}, 0, "c2000800 0700000000000000");
  check_golden<layer::side>(wake{}, 0, "c3000000");

  const std::vector<std::byte> golden = unhex("636f6673 0807060504030201 00400000 03 03 02 73686d 2f1d 616263");
  CHECK(hex(introduction{"shm", 0x0102030405060708, 16384, 3, unhex("2f1d"), payload}.encode()) == hex(golden));
  CHECK(hex(introduction::decode(golden).encode()) == hex(golden));
  CHECK_THROWS_AS(introduction::decode(std::span(golden).first(23)), violation);
}

TEST_CASE("the other records, the hello's tail and the ring keep their bytes") {
  const std::vector<std::byte> payload = unhex("616263");
  check_golden(cofab::detail::protocol::move{1}, 0, "10000800 0100000000000000");
  check_golden(write_bytes{1, 2, payload}, 0, "11001300 0100000000000000 0200000000000000 616263");
  check_golden(written{1}, 0, "12000800 0100000000000000");
  check_golden(read_bytes{1, 2, 3}, 0, "13001800 0100000000000000 0200000000000000 0300000000000000");
  check_golden(read_reply{payload}, 0, "14000300 616263");

  check_golden(write_refused{1}, 0, "15000800 0100000000000000");
  check_golden(read_refused{1}, 0, "16000800 0100000000000000");
  check_golden(borrow{1}, 0, "17000800 0100000000000000");
  check_golden(recall{2, 1}, 0, "18000900 0200000000000000 01");
  check_golden(rail_open{1, 2, 3, 4, 5}, 0, "19001d00 0100000000000000 02000000 03 0400000000000000 0500000000000000");
  check_golden(rail_closed{2, 1}, 0, "1a000900 0200000000000000 01");
  check_golden(rail_fenced{1}, 0, "1b000800 0100000000000000");
  check_golden(rails_wanted{1}, 0, "1c000800 0100000000000000");
  check_golden(rail_port{1}, 0, "1d000800 0100000000000000");
  check_golden(stalled{}, 1, "20010000");
  check_golden(cut_short{}, 1, "21010000");
  check_golden(grant_key{1, 2, 3, 4}, 0, "1e001c00 0100000000000000 0200000000000000 0300000000000000 04000000");

  const hello_tail tail{feature::ring | feature::ring_only | feature::ring_busy,
                        {{1, 2}, {3, 4}},
                        2,
                        {3, {4, 5}},
                        6,
                        {host_bytes{std::byte{7}}}};
  std::vector golden = unhex(
      "0700000000000000 0100000000000000 0200000000000000 0300000000000000 0400000000000000"
      "02 0300000000000000 0400000000000000 0500000000000000 0600 01 07" +
      std::string(30, '0'));
  CHECK(hex(tail.encode()) == hex(golden));
  CHECK_THROWS_AS(hello_tail::decode(std::span(golden).first(golden.size() - 1)), violation);
  golden.push_back(std::byte{9});  // What a later feature adds is passed over.
  CHECK(hex(hello_tail::decode(golden).encode()) == hex(tail.encode()));

  struct alignas(ring_control) : std::array<std::byte, ring_control::least_used> {
  } memory{};
  ring_writer out(memory.data());
  std::ranges::copy(payload, out.room().begin());
  out.publish(3);
  ring_reader in(memory.data());
  in.take();
  in.release();
  CHECK(hex(std::span(memory).first(8)) == "4001000000000000");
  CHECK(hex(std::span(memory).subspan(256, 11)) == "0300000001000000616263");
  out.wrap();
  CHECK(hex(std::span(memory).subspan(320, 8)) == "0000000002000000");
}

TEST_CASE("a frame's header keeps its bytes") {
  std::array<std::byte, frame_header::size> bytes{};
  frame_header{{3, 0b10'00'01}, true}.encode(bytes.data());
  CHECK(hex(bytes) == "83210000");
  reader in(bytes);
  const frame_header found = frame_header::decode(in);
  CHECK((found.returned.count == 3 && found.returned.sizes == 0b10'00'01 && found.continues));
  frame_header{{32, 0}, false, true}.encode(bytes.data());
  CHECK(hex(bytes) == "60000000");
}

TEST_CASE("packets are put back in order, within bounds") {
  resequencer order;
  CHECK(!order.arrived(2, unhex("02")));
  CHECK(!order.arrived(1, unhex("01")));
  CHECK(!order.has_next());
  CHECK_THROWS_AS(order.arrived(2, {}), violation);
  CHECK(order.arrived(0, unhex("00")));
  std::string rest;
  while (order.has_next()) rest += hex(order.take_next());
  CHECK(rest == "0102");
  CHECK_THROWS_AS(order.arrived(1, {}), violation);
  CHECK_THROWS_AS(order.arrived(4 + resequencer::most_packets, {}), violation);
  CHECK_THROWS_AS(order.arrived(4, std::vector<std::byte>(resequencer::most_bytes + 1)), violation);
}

TEST_CASE("a doorbell rings for a packet on either side of the notice, and only once") {
  doorbell sleeper;
  doorbell sender;
  CHECK(!sender.heard(sleeper.before_sleep().value_or(asleep{99})));
  CHECK(!sleeper.before_sleep());
  CHECK(sender.packet_sent());
  CHECK(!sender.packet_sent());
  sleeper.woken();
  sleeper.packet_received();
  CHECK(sender.heard(sleeper.before_sleep().value_or(asleep{2})));
  CHECK(!sender.packet_sent());
}

TEST_CASE("a frame is wide only if the receive that it will meet is") {
  frame_credits sender(4);
  frame_credits receiver(4);
  std::string seen;
  for (const bool wide : {true, false, true, true, false, false, false, false}) {
    seen += sender.next_size() == receive_size::wide ? 'W' : '-';
    receiver.frame_arrived(sender.spend());
    receiver.receive_reposted(wide ? receive_size::wide : receive_size::base);
    sender.frame_arrived(receiver.spend());
    sender.receive_reposted();
  }
  CHECK(seen == "----W-WW");
  CHECK_THROWS_AS(sender.frame_arrived({.count = 0, .sizes = 1}), violation);
}

TEST_CASE("the handshake keeps its bytes") {
  const std::string no_proof(88, '0');
  client_handshake open(std::nullopt, some_nonce);
  CHECK(hex(open.request()) == "636f666201030300" + no_proof);
  CHECK(hex(server_handshake(std::nullopt, 7, 5s).judge(open.request(), 9ns).reply) == "636f666205030300" + no_proof);
  CHECK(client_handshake(std::nullopt, {}).on_rejected(unhex("636f666206030303" + no_proof)) == errc::peer_busy);

  // The proofs were computed apart from this code, with Python's hashlib.blake2b.
  client_handshake client(derive_key("secret"), some_nonce);
  server_handshake server(derive_key("secret"), 7, 5s);
  const std::string challenge =
      "010203000000000000000000"
      "0700000000000000"
      "0900000000000000";
  const auto challenged = server.judge(client.request(), 9ns);
  CHECK(hex(challenged.reply) == "636f666203030300" + challenge + "5d1c18e8126d0fefd4b8b96d2411106c");
  CHECK(!client.on_rejected(challenged.reply));
  CHECK(hex(client.request()) == "636f666204030300" + challenge + "d445c19573beb15138c3e78b99db435f");
  const auto accepted = server.judge(client.request(), 10ns);
  CHECK(accepted.admitted);
  CHECK(hex(accepted.reply) == "636f666205030300" + challenge + "8f305f60a45bf70c17ed3a3d7b8e9a90");
  CHECK(!client.on_accepted(accepted.reply));
}

TEST_CASE("a descriptor that 0.1 stored keeps its bytes") {
  const std::vector<std::byte> bytes = unhex(descriptor_v1);
  const descriptor_slice slice = decode_descriptor(bytes);
  CHECK(slice.whole.incarnation == 0x0102030405060708);
  CHECK(slice.whole.region == 0x1112131415161718);
  CHECK(slice.whole.size == 4096);
  CHECK((slice.whole.readable && slice.whole.writable && !slice.whole.native_atomics));
  CHECK(slice.whole.misalignment == 2);
  CHECK(slice.offset == 16);
  CHECK(slice.whole.key_for(0)->key == 0x2122232425262728);
  CHECK(slice.whole.key_for(1)->base == 0x700000000002);
  CHECK(cofab::remote_region::decode(bytes).size() == 32);
  CHECK(hex(cofab::remote_region::decode(bytes).encode()) == hex(bytes));
}

TEST_CASE("a descriptor that 0.2 stored keeps its bytes, with its claim slot") {
  const std::vector<std::byte> bytes = unhex(
      "636672720106000208070605040302011817161514131211001000000000000000000000000000000010000000000000"
      "00000000341200000000000000100000007f000000000080770000000000000000011000007f0000c9c4a0a054c2dc7b");
  const descriptor whole = decode_descriptor(bytes).whole;
  CHECK((!whole.readable && whole.writable && whole.native_atomics));
  CHECK(whole.key_for(0)->key == 0x1234);
  CHECK(whole.key_for(claim_bit)->base == 0x7f0000100100);
  CHECK(hex(cofab::remote_region::decode(bytes).encode()) == hex(bytes));
}

TEST_CASE("a descriptor of GPU memory keeps its bytes, and needs no key") {
  const std::vector<std::byte> bytes = unhex(
      "63667272010b000008070605040302011817161514131211001000000000000000000000000000000010000000000000"
      "38b4ca4c8dd54d14");
  const descriptor whole = decode_descriptor(bytes).whole;
  CHECK((whole.on_gpu && whole.readable && whole.writable && !whole.native_atomics && whole.keys.empty()));
  CHECK(hex(cofab::remote_region::decode(bytes).encode()) == hex(bytes));
}

TEST_CASE("any damage to a descriptor is refused") {
  const std::vector<std::byte> good = unhex(descriptor_v1);
  for (std::size_t bit = 0; bit < 8 * good.size(); ++bit) {
    std::vector<std::byte> bad = good;
    bad[bit / 8] ^= std::byte{1} << (bit % 8);
    CHECK_THROWS_AS(cofab::remote_region::decode(bad), cofab::error);
    CHECK_THROWS_AS(cofab::remote_region::decode(std::span(good).first(bit / 8)), cofab::error);
  }
  std::vector<std::byte> longer = good;
  longer.emplace_back();
  CHECK_THROWS_AS(cofab::remote_region::decode(longer), cofab::error);
  CHECK_THROWS_AS(cofab::remote_region::decode(encode_descriptor(decode_descriptor(good).whole, 4000, 97)),
                  cofab::error);
}

TEST_CASE("a peer of any other version is refused at either end") {
  const std::string no_proof(88, '0');
  const auto message = [&](const char* step, const char* versions, const char* reason) {
    return unhex(std::string("636f6662") + step + versions + reason + no_proof);
  };
  server_handshake server(std::nullopt, 1, 5s);
  // What 0.1 and 0.2 send for their versions, and what the next would.
  for (const auto& [spoken, newest] : {std::pair{"0101", 1}, {"0102", 2}, {"0404", 4}}) {
    const std::vector request = message("01", spoken, "00");
    CHECK(foreign_version(request) == newest);
    CHECK(hex(server.judge(request, 0s).reply) == hex(message("06", "0303", "01")));
    CHECK(client_handshake(std::nullopt, {}).on_rejected(message("06", spoken, "01")) == errc::incompatible_peer);
    CHECK(client_handshake(std::nullopt, {}).on_accepted(message("05", spoken, "00")) == errc::incompatible_peer);
  }
  CHECK(!server.judge(pattern(52, 1), 0s).admitted);
}

TEST_CASE("a proof is good once, for one listener, for a while") {
  const auto key = derive_key("secret");
  server_handshake server(key, 7, 5s);
  client_handshake client(key, some_nonce);
  const auto challenge = server.judge(client.request(), 1s).reply;
  CHECK(client.on_accepted(challenge) == errc::incompatible_peer);
  CHECK(client_handshake(key, {}).on_rejected(challenge) == errc::not_admitted);
  CHECK(!server.judge(challenge, 1s).admitted);
  REQUIRE(!client.on_rejected(challenge));

  CHECK(!server_handshake(key, 8, 5s).judge(client.request(), 2s).admitted);
  CHECK(!server_handshake(key, 7, 5s).judge(client.request(), 7s).admitted);
  CHECK(server.judge(client.request(), 2s).admitted);
  CHECK(!server.judge(client.request(), 2s).admitted);
  CHECK(!server.judge(client.request(), 20s).admitted);

  const auto unproved = server_handshake(std::nullopt, 7, 5s).judge(client_handshake(std::nullopt, {}).request(), 0s);
  CHECK(client.on_accepted(unproved.reply) == errc::not_admitted);
}

TEST_CASE("frame credits never deadlock, and never answer each other for ever") {
  for (std::uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const std::array<std::uint32_t, 2> receives{4 + (seed % 9), 4 + (seed / 9 % 9)};
    std::array sides{frame_credits(receives[0]), frame_credits(receives[1])};
    sides[0].learn_peer_receives(receives[1]);
    sides[1].learn_peer_receives(receives[0]);
    std::array<std::deque<returned_credits>, 2> wire;
    std::array to_send{100, 100};
    for (int step = 0; step < 20'000; ++step) {
      const std::size_t side = random() % 2;
      frame_credits& self = sides[side];
      const bool heartbeat = step < 2000 && random() % 16 == 0;
      if (random() % 3 == 0 && !wire[1 - side].empty()) {
        self.frame_arrived(wire[1 - side].front());
        self.receive_reposted();
        wire[1 - side].pop_front();
      } else if (to_send[side] > 0 && self.may_send_records()) {
        --to_send[side];
        wire[side].push_back(self.spend());
      } else if ((self.return_due() || heartbeat) && self.may_send_empty()) {
        wire[side].push_back(self.spend());
      }
    }
    CHECK((to_send == std::array{0, 0} && wire[0].empty() && wire[1].empty()));
  }
}

TEST_CASE("the close goes through its stages in order") {
  close_sequence first;
  CHECK(!first.next(false));
  CHECK(first.next(true) == 1);
  CHECK(!first.next(true));
  first.heard(1);
  CHECK(first.next(true) == 2);
  CHECK(!first.delivered());
  CHECK_THROWS_AS(first.heard(3), violation);
  first.heard(2);
  CHECK((first.delivered() && !first.may_disconnect()));
  CHECK(first.next(true) == 3);

  close_sequence second;
  second.heard(1);
  CHECK_THROWS_AS(second.heard(2), violation);
}

TEST_CASE("a watchdog waits a whole timeout and less than one tick more") {
  watchdog silence(10s, heartbeat_interval(10s, 20s));
  for (int tick = 0; tick < 4; ++tick) CHECK(!silence.tick_and_expired());
  CHECK(silence.tick_and_expired());
  silence.feed();
  CHECK(!silence.tick_and_expired());
}

TEST_CASE("a turn's share of copying follows how long turns take") {
  turn_share share;
  const auto fill_turns = [&share](std::chrono::microseconds each) {
    for (int count = 0; count < 10; ++count) {
      share.use(share.size());
      CHECK(share.end_turn([each] { return each; }));
    }
    return share.size();
  };
  CHECK(fill_turns(100us) == pacing::largest_chunk);
  CHECK(fill_turns(200us) == pacing::largest_chunk);
  share.use(100);
  CHECK(!share.end_turn([] { return 1s; }));
  CHECK(share.size() == pacing::largest_chunk);
  CHECK(fill_turns(500us) == turn_share::smallest);
}

TEST_CASE("a burst's first message leaves at once, unless it answers a burst") {
  packing policy;
  std::uint64_t round = 0;
  const auto sent_at = [&](int arrived, int written, bool goes_on) {
    policy.enter(++round);
    while (arrived-- > 0) policy.message_arrived();
    std::string places;
    for (int count = 1; count <= written; ++count)
      places += policy.message_written() ? std::to_string(count) + " " : "";
    policy.end_round(goes_on);
    return places;
  };
  CHECK(sent_at(1, 5, true) == "1 ");
  CHECK(sent_at(0, 5, false).empty());
  CHECK(sent_at(0, 5, false) == "1 ");
  CHECK(sent_at(10, 10, false).empty());
  CHECK(sent_at(64, 64, false) == "32 ");
}

TEST_CASE("unequal links end a transfer together, and leave a short one to the fastest") {
  // Each link has moved 16 MiB at that many bytes a microsecond, and is offered stripes in turn as a rail is.
  const auto bytes_taken = [](const std::vector<std::size_t>& rates, std::size_t left) {
    std::vector<pacing> links(rates.size());
    for (std::size_t count = 0; count < 16 * links.size(); ++count) {
      const std::size_t index = count % links.size();
      links[index].posted(MiB);
      links[index].completed(MiB, 1ms, std::chrono::nanoseconds(1000 * MiB / rates[index]), 25ms);
    }
    std::vector<std::size_t> taken(links.size());
    for (std::size_t offers = 0; offers < 100 && left != 0; ++offers) {
      const std::size_t index = offers % links.size();
      std::vector<pacing> others = links;
      others.erase(others.begin() + static_cast<std::ptrdiff_t>(index));
      const std::size_t stripe = std::min(next_stripe(links[index], others, left), left);
      links[index].posted(stripe);
      taken[index] += stripe;
      left -= stripe;
    }
    CHECK(left == 0);
    return taken;
  };
  for (const std::size_t size : {256 * KiB, MiB, 4 * MiB}) {
    const std::vector<std::size_t> taken = bytes_taken({100, 25, 100}, size);
    CHECK(std::ranges::max({taken[0], 4 * taken[1], taken[2]}) * 9 / 4 <= size + (size / 50));
  }
  CHECK(bytes_taken({1, 100}, 256 * KiB) == std::vector<std::size_t>{0, 256 * KiB});
  CHECK(bytes_taken({25, 100, 50}, 8) == std::vector<std::size_t>{0, 8, 0});
  CHECK(bytes_taken({100, 100, 100}, 8) == std::vector<std::size_t>{8, 0, 0});
  CHECK(bytes_taken({10'000, 10'000}, 256 * KiB) == std::vector<std::size_t>{256 * KiB, 0});
}

TEST_CASE("chunks grow on a fast link and shrink on a slow one") {
  pacing pace;
  const auto move_chunks = [&pace](std::chrono::nanoseconds each) {
    for (int count = 0; count < 10; ++count) {
      const std::size_t size = pace.chunk();
      pace.posted(size);
      pace.completed(size, each, each, 500ms);
    }
  };
  move_chunks(1ms);
  CHECK(pace.chunk() == pacing::largest_chunk);
  move_chunks(600ms);
  CHECK(pace.chunk() == pacing::smallest_chunk);
}
