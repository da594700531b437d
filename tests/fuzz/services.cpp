// The parsers of RPC, of the mesh and of a connectionless link's socket take any bytes: they give what lies within
// those, or throw a violation.
#include <cstdlib>

#include "mesh/wire.hpp"
#include "protocol/descriptor.hpp"
#include "protocol/side_channel.hpp"
#include "rpc/outcomes.hpp"

namespace {

namespace protocol = cofab::detail::protocol;
namespace mesh_wire = cofab::detail::mesh_wire;
namespace wire = cofab::rpc::detail::wire;

void refusing_is_right(auto parse) {
  try {
    parse();
  } catch (const protocol::violation&) {  // As the name says.
  }
}

void parse_rpc(std::span<const std::byte> bytes) {
  refusing_is_right([bytes] {
    const wire::header fields = wire::parse_header(bytes);
    if (fields.what == wire::kind::reply && fields.word != 0)
      (void)cofab::rpc::detail::decode_failure(static_cast<wire::status>(fields.word), bytes.subspan(wire::header_size))
          .message();
    if (fields.what != wire::kind::call && fields.what != wire::kind::ask) return;
    const wire::call call = wire::parse_call(fields, bytes);
    if (call.method.size() + call.argument.size() + call.metadata.size() > bytes.size() ||
        call.pieces.size() > wire::max_pieces)
      std::abort();
    (void)wire::parse_metadata(call.metadata);
    for (const cofab::remote_region& piece : call.pieces) (void)cofab::remote_region::decode(piece.encode());
  });
}

struct tree {
  std::optional<std::string> label;
  std::map<int, std::string> notes;
  std::vector<tree> children;
};

void parse_fields(std::span<const std::byte> bytes) {
  try {
    (void)cofab::rpc::codec<tree>::decode(bytes);
  } catch (const cofab::error& refusal) {
    if (refusal.code() != cofab::errc::invalid_encoding) std::abort();
  }
}

void parse_mesh(std::span<const std::byte> bytes) {
  const mesh_wire::any message = mesh_wire::decode(bytes);
  if (const auto* const greeting = std::get_if<mesh_wire::hello>(&message)) (void)mesh_wire::objection({}, *greeting);
  const mesh_wire::bytes again = mesh_wire::encode(message);
  if (mesh_wire::encode(mesh_wire::decode(again)) != again) std::abort();
}

void parse_side_channel(std::span<const std::byte> bytes) {
  const auto visit = []<class Record>(const Record& record, std::uint8_t /*lane*/) {
    if constexpr (std::same_as<Record, protocol::introduce>) {
      if (!std::ranges::equal(protocol::introduction::decode(record.payload).encode(), record.payload)) std::abort();
    }
  };
  protocol::parse_side_records(protocol::reader(bytes.first(protocol::whole_records(bytes, bytes.size()))), visit);
}

// A descriptor has a checksum that chance would never get right, so one is put where a loan has it.
std::vector<std::byte> call_with_a_loan(std::span<const std::byte> changes) {
  protocol::descriptor whole{.size = 4096, .readable = true, .keys = {}};
  const auto pool = cofab::remote_region::decode(protocol::encode_descriptor(whole, 0, whole.size));
  std::vector<std::byte> groups;
  wire::append_group(groups, pool, std::array<std::size_t, 2>{0, 64}, 64);
  const cofab::rpc::output call = wire::begin_call("method", 1, groups);
  const std::span<const std::byte> good = cofab::rpc::detail::bytes_of(call);
  std::vector<std::byte> bytes(good.begin(), good.end());
  for (; changes.size() >= 2; changes = changes.subspan(2))
    bytes[std::to_integer<std::size_t>(changes[0]) % bytes.size()] = changes[1];
  return bytes;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  parse_rpc(bytes);
  parse_fields(bytes);
  parse_rpc(call_with_a_loan(bytes));
  refusing_is_right([bytes] { parse_mesh(bytes); });
  refusing_is_right([bytes] { parse_side_channel(bytes); });
  return 0;
}
