#include "rpc/wire.hpp"

#include "support/log.hpp"

namespace cofab::rpc::detail::wire {
namespace {

constexpr std::size_t flags_offset = 1;
constexpr std::size_t name_size_offset = 2;
constexpr std::size_t id_offset = 8;
constexpr std::size_t group_header_size = 16;
constexpr std::size_t timing_size = 24;
constexpr std::size_t coded_header_size = 6;

std::span<const std::byte> bytes_in(std::string_view text) noexcept { return std::as_bytes(std::span(text)); }
std::string_view text_in(std::span<const std::byte> bytes) noexcept {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <class... Numbers>
void put(output& message, Numbers... values) {
  protocol::writer(unfilled(message, (sizeof values + ...)).data()).put(values...);
}

[[gnu::always_inline]] inline output begin(const header& fields) {
  output message = usual_output();
  put(message, static_cast<std::uint8_t>(fields.what), fields.flags, fields.word, fields.count, fields.id);
  return message;
}

/// Takes `count` bytes off the end.
std::span<const std::byte> take_last(std::span<const std::byte>& from, std::size_t count) {
  if (count > from.size()) protocol::refuse("it is cut short");
  const std::span<const std::byte> last = from.last(count);
  from = from.first(from.size() - count);
  return last;
}

template <class... Numbers>
void get_last(std::span<const std::byte>& from, Numbers&... values) {
  protocol::reader(take_last(from, (sizeof values + ...))).get(values...);
}

template <class Visit>
void each_entry(std::span<const std::byte> metadata, Visit visit) {
  for (protocol::reader in(metadata); !in.rest().empty();) {
    std::uint16_t key_size = 0;
    std::uint16_t value_size = 0;
    in.get(key_size, value_size);
    const std::string_view key = text_in(in.take(key_size));
    visit(key, text_in(in.take(value_size)));
  }
}

void read_terms(call& parsed) {
  timing& time = parsed.timing;
  if (parsed.flags & flag::timing) get_last(parsed.argument, time.sent_at, time.waited, time.left);
  if (parsed.flags & flag::types)
    get_last(parsed.argument, parsed.types.argument, parsed.types.result, parsed.types.item);
  if (!(parsed.flags & flag::metadata)) return;
  std::uint32_t size = 0;
  get_last(parsed.argument, size);
  if (size > max_metadata) protocol::refuse("a call has too much metadata");
  parsed.metadata = take_last(parsed.argument, size);
  each_entry(parsed.metadata, [](std::string_view /*key*/, std::string_view /*value*/) {});
}

void check_reply(const header& fields, std::size_t body_size) {
  if (fields.word > static_cast<unsigned>(status::call_too_large)) protocol::refuse("a reply's status does not exist");
  const auto outcome = static_cast<status>(fields.word);
  if (outcome != status::ok && outcome != status::coded && body_size > max_error_text)
    protocol::refuse("an error's text is too long");
}

[[gnu::noinline]] void read_group(protocol::reader& in, std::vector<remote_region>& pieces) {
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
  output message = begin({.what = kind::call,
                          .word = static_cast<std::uint16_t>(method.size()),
                          .count = static_cast<std::uint32_t>(group_count)});
  message.append(bytes_in(method));
  message.append(groups);
  return message;
}

std::string_view method_of(const output& call) noexcept {
  const std::span<const std::byte> bytes = bytes_of(call);
  return text_in(bytes.subspan(header_size, std::to_integer<std::size_t>(bytes[name_size_offset])));
}

std::uint8_t append_terms(output& call, const rpc::metadata* entries, const signature& described, bool timed) {
  const bool annotated = entries && !entries->empty();
  if (annotated) {
    std::size_t size = 0;
    for (const auto& [key, value] : *entries) size += 4 + key.size() + value.size();
    if (size > max_metadata)
      raise(errc::invalid_argument, "a call's metadata takes {} bytes at most, and this takes {}", max_metadata, size);
    for (const auto& [key, value] : *entries) {
      put(call, static_cast<std::uint16_t>(key.size()), static_cast<std::uint16_t>(value.size()));
      call.append(bytes_in(key));
      call.append(bytes_in(value));
    }
    put(call, static_cast<std::uint32_t>(size));
  }
  const bool typed = described.argument || described.result || described.item;
  const auto hash_of = [](const description* part) { return part ? part->hash : 0; };
  if (typed) put(call, hash_of(described.argument), hash_of(described.result), hash_of(described.item));
  if (timed) put(call, std::uint64_t{0}, std::uint64_t{0}, std::uint64_t{0});
  return (annotated ? flag::metadata : 0) | (typed ? flag::types : 0) | (timed ? flag::timing : 0);
}

void address(output& message, std::uint64_t id, std::uint8_t flags) noexcept {
  const std::span<std::byte> bytes = bytes_of(message);
  bytes[flags_offset] = std::byte{flags};
  protocol::writer(&bytes[id_offset]).put(id);
}

void set_timing(output& call, const timing& now) noexcept {
  protocol::writer(bytes_of(call).last(timing_size).data()).put(now.sent_at, now.waited, now.left);
}

std::size_t size_of_ask(const output& call, bool timed) noexcept {
  return header_size + method_of(call).size() + sizeof(std::uint64_t) + (timed ? timing_size : 0);
}

output ask(const output& call, bool timed) {
  const std::string_view method = method_of(call);
  output message = begin({.what = kind::ask, .word = static_cast<std::uint16_t>(method.size())});
  message.append(bytes_in(method));
  put(message, std::uint64_t{bytes_of(call).size()});
  if (timed) message.append(bytes_of(call).last(timing_size));
  return message;
}

output begin_reply(std::uint64_t id) { return begin({.what = kind::reply, .id = id}); }
output begin_item() { return notice(kind::item, 0); }

output failure(std::uint64_t id, status outcome, std::string_view text) {
  output message = begin({kind::reply, 0, static_cast<std::uint16_t>(outcome), 0, id});
  message.append(bytes_in(text.substr(0, max_error_text)));
  return message;
}

output failure(std::uint64_t id, const coded_error& what) {
  const std::string_view category = what.category.substr(0, max_name);
  output message = failure(id, status::coded, {});
  put(message, static_cast<std::uint8_t>(what.is_status), static_cast<std::uint8_t>(category.size()),
      static_cast<std::uint32_t>(what.value));
  message.append(bytes_in(category));
  message.append(bytes_in(what.text.substr(0, max_error_text)));
  return message;
}

output notice(kind what, std::uint64_t id, std::uint32_t count) { return begin({what, 0, 0, count, id}); }

output room(std::size_t window, std::size_t bytes) {
  return begin({kind::room, 0, static_cast<std::uint16_t>(window), static_cast<std::uint32_t>(bytes), 0});
}

void check_header(const header& fields, std::size_t body_size) {
  if (fields.what == kind{} || fields.what > kind::more)
    throw violation(fmt::format("it sent kind {}, which does not exist", static_cast<unsigned>(fields.what)));
  if ((fields.id == 0) != (fields.what == kind::room))
    protocol::refuse("it named call 0, or a call where none belongs");
  if (fields.count != 0 && fields.what != kind::call && fields.what != kind::room && fields.what != kind::more)
    protocol::refuse("it lent memory outside a call");
  if (fields.flags >= (fields.what == kind::call || fields.what == kind::ask ? 2 * flag::timing : 1))
    protocol::refuse("a message has unknown flags");
  if (fields.what == kind::reply) {
    check_reply(fields, body_size);
  } else if (fields.what != kind::call && fields.what != kind::ask) {
    if (fields.word > (fields.what == kind::room ? 1 : 0) || (fields.what != kind::item && body_size != 0))
      protocol::refuse("a notice carries more than a call's number");
  }
}

call parse_call(const header& fields, std::span<const std::byte> bytes) {
  protocol::reader in(bytes.subspan(header_size));
  call parsed;
  parsed.id = fields.id;
  parsed.flags = fields.flags;
  if (fields.word == 0 || fields.word > max_name) protocol::refuse("a method's name is empty or too long");
  parsed.method = text_in(in.take(fields.word));
  if (fields.what == kind::ask) {
    in.get(parsed.asked_size);
    if (parsed.flags & flag::timing) in.get(parsed.timing.sent_at, parsed.timing.waited, parsed.timing.left);
    if (parsed.asked_size <= largest_small || !in.rest().empty()) protocol::refuse("it asked to send a small call");
    return parsed;
  }
  for (std::uint32_t group = 0; group < fields.count; ++group) read_group(in, parsed.pieces);
  parsed.argument = in.rest();
  if (parsed.flags != 0) read_terms(parsed);
  return parsed;
}

coded_error parse_coded(std::span<const std::byte> bytes) {
  protocol::reader in(bytes);
  std::uint8_t is_status = 0;
  std::uint8_t name_size = 0;
  std::uint32_t value = 0;
  in.get(is_status, name_size, value);
  if (is_status > 1 || bytes.size() > coded_header_size + name_size + max_error_text)
    protocol::refuse("an error is of no known kind, or its text is too long");
  const std::string_view category = text_in(in.take(name_size));
  return {is_status != 0, static_cast<std::int32_t>(value), category, text_in(in.rest())};
}

rpc::metadata parse_metadata(std::span<const std::byte> bytes) {
  rpc::metadata entries;
  each_entry(bytes, [&entries](std::string_view key, std::string_view value) { entries.emplace(key, value); });
  return entries;
}

}  // namespace cofab::rpc::detail::wire
