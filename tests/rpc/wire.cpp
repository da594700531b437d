// The bytes of RPC's messages.
#include "rpc/wire.hpp"

#include <fmt/format.h>

#include "protocol/descriptor.hpp"
#include "support/environment.hpp"

namespace test {
namespace {

namespace rpc = cofab::rpc;
namespace wire = rpc::detail::wire;
using bytes = std::vector<std::byte>;

std::string hex(std::span<const std::byte> data) { return fmt::format("{:02x}", fmt::join(data, "")); }

cofab::remote_region pool() {
  cofab::detail::protocol::descriptor whole;
  whole.size = 4096;
  whole.writable = true;
  return cofab::remote_region::decode(encode_descriptor(whole, 0, whole.size));
}

bytes copy_of(const rpc::output& message) {
  const std::span<const std::byte> all = rpc::detail::bytes_of(message);
  return {all.begin(), all.end()};
}

bytes lending_call(const std::vector<std::size_t>& offsets = {0x100, 0x300}) {
  bytes groups;
  wire::append_group(groups, pool(), offsets, 0x80);
  rpc::output message = wire::begin_call("get", 1, groups);
  wire::address(message, 0x0807060504030201);
  return copy_of(message);
}

bytes with(bytes message, std::size_t at, unsigned value) {
  message.at(at) = static_cast<std::byte>(value);
  return message;
}

wire::call parse_call(std::span<const std::byte> message) {
  return wire::parse_call(wire::parse_header(message), message);
}

bytes call_with_terms() {
  const rpc::metadata entries{{"k", "vv"}};
  rpc::output message = wire::begin_call("get", 0, {});
  rpc::codec<std::string_view>::encode("arg", message);
  wire::address(message, 9,
                wire::flag::stream |
                    wire::append_terms(message, &entries, {.argument = &rpc::detail::description_of<bool>()}, true));
  wire::set_timing(message, {.sent_at = 1, .waited = 2, .left = 3});
  return copy_of(message);
}

TEST_CASE("rpc wire: golden bytes of terms, streams and windows") {
  const std::string header_and_argument = "010f0300000000000900000000000000676574617267";
  const std::string metadata = "010002006b767607000000";
  CHECK(hex(call_with_terms()) == header_and_argument + metadata + "35b4dbcf0000000000000000" +
                                      "010000000000000002000000000000000300000000000000");
  rpc::output large = wire::begin_call("get", 0, {});
  (void)large.extend(0x30000 - 19);
  rpc::output ask = wire::ask(large);
  wire::address(ask, 9);
  CHECK(hex(copy_of(ask)) == "050003000000000009000000000000006765740000030000000000");
  rpc::output timed = wire::ask(large, true);
  CHECK(rpc::detail::bytes_of(timed).size() == wire::size_of_ask(large, true));
  CHECK(hex(copy_of(wire::notice(wire::kind::item, 9))) == "06000000000000000900000000000000");
  CHECK(hex(copy_of(wire::room(1, 0x100))) == "07000100000100000000000000000000");
  CHECK(hex(copy_of(wire::notice(wire::kind::more, 9, 0x100))) == "08000000000100000900000000000000");
  CHECK(hex(copy_of(wire::failure(9, {true, -2, "c", "no"}))) == "020008000000000009000000000000000101feffffff636e6f");
  unsigned number = 6;
  using enum wire::status;
  for (const wire::status outcome : {expired, coded, stopped, other_types, call_too_large})
    CHECK(static_cast<unsigned>(outcome) == ++number);

  struct shapes {
    std::string name;
    std::vector<int> numbers;
    std::pair<double, bool> pair;
    std::array<char, 3> tag;
    std::variant<std::byte, std::string> choice;
    std::optional<std::uint64_t> owner;
  };
  const rpc::detail::description& described = rpc::detail::description_of<shapes>();
  CHECK(
      described.text ==
      "{name: bytes, numbers: [i32], pair: {f64, bool}, tag: [u8; 3], choice: (one of u8 bytes), owner: u64 or none}");
  CHECK(described.hash == 0x2ad5c601);
}

TEST_CASE("rpc wire: a call's terms parse, and bad ones do not") {
  const bytes whole = call_with_terms();
  const wire::call parsed = parse_call(whole);
  CHECK(hex(parsed.argument) == "617267");
  CHECK(wire::parse_metadata(parsed.metadata) == rpc::metadata{{"k", "vv"}});
  CHECK((parsed.types.argument == 0xcfdbb435 && parsed.timing.sent_at == 1 && parsed.timing.waited == 2 &&
         parsed.timing.left == 3));
  for (const bytes& bad : {with(whole, 1, 0x1f), with(whole, 22, 2), with(whole, 29, 11), with(whole, 32, 1)})
    CHECK_THROWS_AS(parse_call(bad), wire::violation);
}

TEST_CASE("rpc wire: golden bytes of loans, replies and cancellations") {
  const std::string header_and_name = "01000300010000000102030405060708676574";
  const std::string group = "38000000020000008000000000000000" + hex(pool().encode());
  CHECK(hex(lending_call()) == header_and_name + group + "00010000000000000003000000000000");
  CHECK(hex(copy_of(wire::begin_reply(9))) == "02000000000000000900000000000000");
  CHECK(hex(copy_of(wire::notice(wire::kind::cancel, 9))) == "03000000000000000900000000000000");
  CHECK(hex(copy_of(wire::notice(wire::kind::released, 9))) == "04000000000000000900000000000000");
  unsigned number = 0;
  using enum wire::status;
  for (const wire::status outcome :
       {failed, unknown_method, invalid_argument, draining, result_too_large, rest_refused}) {
    CHECK(hex(copy_of(wire::failure(9, outcome, "no"))) ==
          fmt::format("02000{}000000000009000000000000006e6f", ++number));
  }
}

TEST_CASE("rpc wire: a call parses, and no shortened one does") {
  const bytes whole = lending_call();
  const wire::call parsed = parse_call(whole);
  CHECK(parsed.id == 0x0807060504030201);
  CHECK(parsed.method == "get");
  REQUIRE(parsed.pieces.size() == 2);
  CHECK(hex(parsed.pieces[1].encode()) == hex(pool().slice(0x300, 0x80).encode()));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    CHECK_THROWS_AS(parse_call(std::span(whole).first(size)), wire::violation);
  }
}

TEST_CASE("rpc wire: fields out of range are violations") {
  const bytes call = lending_call();
  for (const bytes& bad :
       {with(call, 0, 2), with(call, 1, 16), with(call, 2, 0), with(call, 3, 1), with(call, 7, 0xff),
        with(call, 22, 0xff), with(call, 23, 0), with(call, 26, 0xff), with(call, 34, 0xff), with(call, 50, 0xff),
        lending_call({4096}), lending_call({SIZE_MAX}), lending_call(std::vector<std::size_t>(wire::max_pieces + 1))}) {
    CHECK_THROWS_AS(parse_call(bad), wire::violation);
  }
  const bytes reply = copy_of(wire::failure(1, wire::status::failed, std::string(wire::max_error_text, 'x')));
  CHECK(wire::parse_header(reply).word == 1);
  bytes wordy = reply;
  wordy.emplace_back();
  for (const bytes& bad : {with(reply, 1, 1), with(reply, 2, 12), with(reply, 4, 1), with(reply, 8, 0), wordy}) {
    CHECK_THROWS_AS(wire::parse_header(bad), wire::violation);
  }
  const bytes cancel = copy_of(wire::notice(wire::kind::cancel, 1));
  bytes padded = cancel;
  padded.emplace_back();
  for (const bytes& bad : {with(cancel, 0, 10), with(cancel, 2, 1), padded}) {
    CHECK_THROWS_AS(wire::parse_header(bad), wire::violation);
  }
}

}  // namespace
}  // namespace test
