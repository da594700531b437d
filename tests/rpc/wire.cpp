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
  wire::set_id(message, 0x0807060504030201);
  return copy_of(message);
}

bytes with(bytes message, std::size_t at, unsigned value) {
  message.at(at) = static_cast<std::byte>(value);
  return message;
}

TEST_CASE("rpc wire: golden bytes") {
  const std::string header_and_name = "01010300010000000102030405060708676574";
  const std::string group = "38000000020000008000000000000000" + hex(pool().encode());
  CHECK(hex(lending_call()) == header_and_name + group + "00010000000000000003000000000000");
  CHECK(hex(copy_of(wire::begin_reply(9))) == "01020000000000000900000000000000");
  CHECK(hex(copy_of(wire::notice(wire::kind::cancel, 9))) == "01030000000000000900000000000000");
  CHECK(hex(copy_of(wire::notice(wire::kind::released, 9))) == "01040000000000000900000000000000");
  unsigned number = 0;
  using enum wire::status;
  for (const wire::status outcome :
       {failed, unknown_method, invalid_argument, draining, result_too_large, rest_refused}) {
    CHECK(hex(copy_of(wire::failure(9, outcome, "no"))) ==
          fmt::format("01020{}000000000009000000000000006e6f", ++number));
  }
}

TEST_CASE("rpc wire: a call parses, and no shortened one does") {
  const bytes whole = lending_call();
  const wire::call parsed = wire::parse_call(whole);
  CHECK(parsed.id == 0x0807060504030201);
  CHECK(parsed.method == "get");
  REQUIRE(parsed.pieces.size() == 2);
  CHECK(hex(parsed.pieces[1].encode()) == hex(pool().slice(0x300, 0x80).encode()));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    CHECK_THROWS_AS(wire::parse_call(std::span(whole).first(size)), wire::violation);
  }
}

TEST_CASE("rpc wire: fields out of range are violations") {
  const bytes call = lending_call();
  for (const bytes& bad :
       {with(call, 0, 2), with(call, 1, 2), with(call, 2, 0), with(call, 3, 1), with(call, 7, 0xff),
        with(call, 22, 0xff), with(call, 23, 0), with(call, 26, 0xff), with(call, 34, 0xff), with(call, 50, 0xff),
        lending_call({4096}), lending_call({SIZE_MAX}), lending_call(std::vector<std::size_t>(wire::max_pieces + 1))}) {
    CHECK_THROWS_AS(wire::parse_call(bad), wire::violation);
  }
  const bytes reply = copy_of(wire::failure(1, wire::status::failed, std::string(wire::max_error_text, 'x')));
  CHECK(wire::parse_reply(reply).outcome == wire::status::failed);
  bytes wordy = reply;
  wordy.emplace_back();
  for (const bytes& bad : {with(reply, 2, 7), with(reply, 4, 1), with(reply, 8, 0), wordy}) {
    CHECK_THROWS_AS(wire::parse_reply(bad), wire::violation);
  }
  const bytes cancel = copy_of(wire::notice(wire::kind::cancel, 1));
  bytes padded = cancel;
  padded.emplace_back();
  for (const bytes& bad : {with(cancel, 1, 4), with(cancel, 2, 1), padded}) {
    CHECK_THROWS_AS(wire::parse_notice(wire::kind::cancel, bad), wire::violation);
  }
}

}  // namespace
}  // namespace test
