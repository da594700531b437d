#include "rpc/wire.hpp"

#include <algorithm>
#include <array>

#include "support/log.hpp"

namespace cofab::rpc::detail::wire {
namespace {

constexpr std::size_t id_offset = 8;
constexpr std::size_t group_header_size = 16;

struct header {
  std::uint16_t word = 0;  // A call's length of name, or a reply's status.
  std::uint32_t groups = 0;
  std::uint64_t id = 0;
};

output begin(kind what, const header& fields) {
  output message;
  protocol::writer(message.extend(header_size).data())
      .put(version, static_cast<std::uint8_t>(what), fields.word, fields.groups, fields.id);
  return message;
}

header read_header(protocol::reader& in, kind expected) {
  std::uint8_t found_version = 0;
  in.get(found_version);
  if (found_version != version) {
    throw violation(fmt::format("it claims RPC version {}, and this side speaks {}", found_version, version));
  }
  std::uint8_t found_kind = 0;
  header fields;
  in.get(found_kind, fields.word, fields.groups, fields.id);
  if (kind{found_kind} != expected) {
    throw violation(fmt::format("it sent kind {} where kind {} belongs", found_kind, static_cast<unsigned>(expected)));
  }
  if (fields.id == 0) throw violation("it named call 0");
  if (expected != kind::call && fields.groups != 0) throw violation("it lent memory outside a call");
  return fields;
}

void read_group(protocol::reader& in, std::vector<remote_region>& pieces) {
  std::uint32_t descriptor_size = 0;
  std::uint32_t count = 0;
  std::uint64_t piece_size = 0;
  in.get(descriptor_size, count, piece_size);
  if (count == 0 || count > max_pieces - pieces.size()) throw violation("it lent no pieces of a region, or too many");
  try {
    const remote_region pool = remote_region::decode(in.take(descriptor_size));
    for (std::uint64_t offset = 0; count != 0; --count) {
      in.get(offset);
      pieces.push_back(pool.slice(offset, piece_size));
    }
  } catch (const error& cause) {
    throw violation(fmt::format("its loan is not valid: {}", cause.what()));
  }
}

}  // namespace

void check_name(std::string_view method) {
  if (!method.empty() && method.size() <= max_name) return;
  raise(errc::invalid_argument, "a method's name has 1 to {} bytes, and this one has {}", max_name, method.size());
}

void append_group(std::vector<std::byte>& groups, const remote_region& pool, std::span<const std::size_t> offsets,
                  std::size_t piece_size) {
  const std::vector<std::byte> descriptor = pool.encode();
  const std::size_t before = groups.size();
  groups.resize(before + group_header_size + descriptor.size() + (offsets.size() * sizeof(std::uint64_t)));
  protocol::writer out(groups.data() + before);
  out.put(static_cast<std::uint32_t>(descriptor.size()), static_cast<std::uint32_t>(offsets.size()),
          std::uint64_t{piece_size});
  out.put_bytes(descriptor);
  for (const std::uint64_t offset : offsets) out.put(offset);
}

output begin_call(std::string_view method, std::size_t group_count, std::span<const std::byte> groups) {
  check_name(method);
  output message = begin(kind::call, {.word = static_cast<std::uint16_t>(method.size()),
                                      .groups = static_cast<std::uint32_t>(group_count)});
  message.append(std::as_bytes(std::span(method)));
  message.append(groups);
  return message;
}

void set_id(output& message, std::uint64_t id) noexcept { protocol::writer(&bytes_of(message)[id_offset]).put(id); }

output begin_reply(std::uint64_t id) { return begin(kind::reply, {.id = id}); }

output failure(std::uint64_t id, status outcome, std::string_view text) {
  output message = begin(kind::reply, {.word = static_cast<std::uint16_t>(outcome), .id = id});
  message.append(std::as_bytes(std::span(text).first(std::min(text.size(), max_error_text))));
  return message;
}

output notice(kind what, std::uint64_t id) { return begin(what, {.id = id}); }

call parse_call(std::span<const std::byte> bytes) {
  protocol::reader in(bytes);
  const header fields = read_header(in, kind::call);
  if (fields.word == 0 || fields.word > max_name) throw violation("a method's name is empty or too long");
  call parsed;
  parsed.id = fields.id;
  parsed.method = {reinterpret_cast<const char*>(in.take(fields.word).data()), fields.word};
  for (std::uint32_t group = 0; group < fields.groups; ++group) read_group(in, parsed.pieces);
  parsed.argument = in.rest();
  return parsed;
}

reply parse_reply(std::span<const std::byte> bytes) {
  protocol::reader in(bytes);
  const header fields = read_header(in, kind::reply);
  if (fields.word > static_cast<unsigned>(status::rest_refused)) throw violation("a reply's status does not exist");
  const auto outcome = static_cast<status>(fields.word);
  if (outcome != status::ok && in.rest().size() > max_error_text) throw violation("an error's text is too long");
  return {fields.id, outcome};
}

std::uint64_t parse_notice(kind expected, std::span<const std::byte> bytes) {
  protocol::reader in(bytes);
  const header fields = read_header(in, expected);
  if (fields.word != 0 || !in.rest().empty()) throw violation("a notice carries more than a call's number");
  return fields.id;
}

error error_of(status outcome, std::string_view text) {
  constexpr std::array codes{errc::call_failed,     errc::unknown_method,    errc::invalid_encoding,
                             errc::server_draining, errc::message_too_large, errc::server_draining};
  const std::error_code code = codes.at(static_cast<std::size_t>(outcome) - 1);
  return {code, text.empty() ? code.message() : fmt::format("{}: {:?}", code.message(), text)};
}

}  // namespace cofab::rpc::detail::wire
