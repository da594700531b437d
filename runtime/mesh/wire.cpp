#include "mesh/wire.hpp"

#include <fmt/format.h>
#include <sodium.h>

#include <algorithm>

#include <cofab/error.hpp>

namespace cofab::detail::mesh_wire {
namespace {

using protocol::reader;
using protocol::violation;
using protocol::writer;

constexpr std::uint32_t magic = 0x6873656d;  // "mesh"
constexpr std::size_t longest_header = 45;

enum kind : std::uint8_t {
  hello_kind = 1,
  keep_kind,
  contribution_kind,
  new_epoch_kind,
  goodbye_kind,
  place_kind,
  landed_kind
};

constexpr std::uint8_t octet(unsigned value) noexcept { return static_cast<std::uint8_t>(value); }

constexpr bool is_printable(char letter) noexcept { return letter >= ' ' && letter <= '~'; }

// It ends up in the errors and logs of other members, so it is plain ASCII.
void write_text(writer& out, std::string_view text) {
  text = text.substr(0, max_text_size);
  out.put(static_cast<std::uint16_t>(text.size()));
  for (const char letter : text) out.put(static_cast<std::uint8_t>(is_printable(letter) ? letter : '?'));
}

std::string read_text(reader& in) {
  std::uint16_t size = 0;
  in.get(size);
  std::string text(reinterpret_cast<const char*>(in.take(size).data()), size);
  if (size > max_text_size || !std::ranges::all_of(text, is_printable)) throw violation("its text is not plain");
  return text;
}

/// What `fill(writer&)` writes, which is at most a header and `payload` bytes.
bytes written(std::size_t payload, auto fill) {
  bytes encoded(longest_header + payload);
  writer out(encoded.data());
  fill(out);
  encoded.resize(static_cast<std::size_t>(out.position() - encoded.data()));
  return encoded;
}

std::size_t payload_size(const auto& /*m*/) { return 0; }
std::size_t payload_size(const contribution& m) { return m.value.size(); }
std::size_t payload_size(const new_epoch& m) { return m.cause.size(); }
std::size_t payload_size(const place& m) { return m.memory.encode().size(); }

void write(writer& out, const hello& m) {
  out.put(octet(hello_kind), magic, m.size, m.from, m.to, m.incarnation).put_bytes(m.list);
}
void write(writer& out, const keep& /*m*/) { out.put(octet(keep_kind)); }
void write(writer& out, const contribution& m) {
  out.put(octet(contribution_kind), m.epoch, m.view, static_cast<std::uint8_t>(m.kind)).put_bytes(m.value);
}
void write(writer& out, const new_epoch& m) { write_text(out.put(octet(new_epoch_kind), m.epoch), m.cause); }
void write(writer& out, const goodbye& m) { out.put(octet(goodbye_kind), octet(m.settled)); }
void write(writer& out, const place& m) { out.put(octet(place_kind), m.epoch).put_bytes(m.memory.encode()); }
void write(writer& out, const landed& m) { out.put(octet(landed_kind), m.epoch, m.offset, m.size); }

bool read_flag(reader& in) {
  std::uint8_t flag = 0;
  in.get(flag);
  if (flag > 1) throw violation("a flag is neither 0 nor 1");
  return flag == 1;
}

hello read_hello(reader& in) {
  std::uint32_t first_word = 0;
  in.get(first_word);
  if (first_word != magic) throw violation("it is not a mesh's greeting");
  hello m;
  in.get(m.size, m.from, m.to, m.incarnation);
  std::ranges::copy(in.take(m.list.size()), m.list.begin());
  return m;
}

contribution read_contribution(reader& in) {
  contribution m;
  std::uint8_t purpose = 0;
  in.get(m.epoch, m.view, purpose);
  m.kind = static_cast<round_kind>(purpose);
  if (m.kind > round_kind::broadcast_end) throw violation("it contributed to an unknown kind of round");
  if (m.kind == round_kind::broadcast) {
    (void)decode_terms(in.rest());
  } else if (in.rest().size() > (m.kind == round_kind::all_gather ? max_value_size : 0)) {
    throw violation("its value is too large");
  }
  const auto value = in.take(in.rest().size());
  m.value.assign(value.begin(), value.end());
  return m;
}

place read_place(reader& in) {
  place m;
  in.get(m.epoch);
  try {
    m.memory = remote_region::decode(in.take(in.rest().size()));
  } catch (const error&) {
    throw violation("its place is not a descriptor");
  }
  return m;
}

any read(reader& in) {
  std::uint8_t which = 0;
  in.get(which);
  switch (which) {
    case hello_kind: return read_hello(in);
    case keep_kind: return keep{};
    case contribution_kind: return read_contribution(in);
    case new_epoch_kind: {
      new_epoch m;
      in.get(m.epoch);
      m.cause = read_text(in);
      return m;
    }
    case goodbye_kind: return goodbye{read_flag(in)};
    case place_kind: return read_place(in);
    case landed_kind: {
      landed m;
      in.get(m.epoch, m.offset, m.size);
      return m;
    }
    default: throw violation(fmt::format("there is no message of kind {}", which));
  }
}

}  // namespace

bytes encode(const any& message) {
  return std::visit([](const auto& m) { return written(payload_size(m), [&m](writer& out) { write(out, m); }); },
                    message);
}

any decode(std::span<const std::byte> message) {
  reader in(message);
  any decoded = read(in);
  if (!in.rest().empty()) throw violation("it has bytes left over");
  return decoded;
}

bytes encode_terms(const broadcast_terms& terms) {
  return written(terms.reason.size() + terms.enclosed.size(), [&terms](writer& out) {
    write_text(out.put(terms.root, terms.size, octet(terms.on_gpu), terms.refusal), terms.reason);
    out.put_bytes(terms.enclosed);
  });
}

broadcast_terms decode_terms(std::span<const std::byte> value) {
  reader in(value);
  broadcast_terms terms;
  in.get(terms.root, terms.size);
  terms.on_gpu = read_flag(in);
  in.get(terms.refusal);
  terms.reason = read_text(in);
  if (!in.rest().empty() && (in.rest().size() != terms.size || terms.size > max_enclosed_size))
    throw violation("it enclosed the wrong number of bytes");
  terms.enclosed.assign(in.rest().begin(), in.rest().end());
  return terms;
}

list_digest digest_of(const std::vector<std::string>& addresses) {
  std::string text;
  for (const std::string& address : addresses) text.append(address).push_back('\n');
  list_digest digest{};
  crypto_generichash(reinterpret_cast<unsigned char*>(digest.data()), digest.size(),
                     reinterpret_cast<const unsigned char*>(text.data()), text.size(), nullptr, 0);
  return digest;
}

std::string objection(const hello& ours, const hello& theirs) {
  if (theirs.size != ours.size) {
    return fmt::format("its mesh has {} members, and this one {}: give all the same list", theirs.size, ours.size);
  }
  if (theirs.list != ours.list) return "it has another list of addresses: give all the same list, spelt the same way";
  if (theirs.from >= ours.size) return fmt::format("it claims rank {} of {}", theirs.from, ours.size);
  if (theirs.from == ours.from) return fmt::format("it too claims rank {}: give each member its own", theirs.from);
  if (theirs.to != ours.from) {
    return fmt::format("it takes this member for rank {}, not {}: check the ranks", theirs.to, ours.from);
  }
  return {};
}

}  // namespace cofab::detail::mesh_wire
