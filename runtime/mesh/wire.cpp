#include "mesh/wire.hpp"

#include <fmt/format.h>
#include <sodium.h>

#include <algorithm>

namespace cofab::detail::mesh_wire {
namespace {

using protocol::reader;
using protocol::violation;
using protocol::writer;

constexpr std::uint32_t magic = 0x6873656d;  // "mesh"
constexpr std::size_t longest_header = 45;

enum kind : std::uint8_t { hello_kind = 1, keep_kind, contribution_kind, new_epoch_kind, goodbye_kind };

constexpr std::uint8_t octet(unsigned value) noexcept { return static_cast<std::uint8_t>(value); }

void write(writer& out, const hello& m) {
  out.put(octet(hello_kind), magic, m.size, m.from, m.to, m.incarnation).put_bytes(m.list);
}
void write(writer& out, const keep& /*m*/) { out.put(octet(keep_kind)); }
void write(writer& out, const contribution& m) {
  out.put(octet(contribution_kind), m.epoch, m.view, octet(m.gathers)).put_bytes(m.value);
}
void write(writer& out, const new_epoch& m) { out.put(octet(new_epoch_kind), m.epoch); }
void write(writer& out, const goodbye& m) { out.put(octet(goodbye_kind), octet(m.settled)); }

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
  in.get(m.epoch, m.view);
  m.gathers = read_flag(in);
  if (in.rest().size() > (m.gathers ? max_value_size : 0)) throw violation("its value is too large");
  const auto value = in.take(in.rest().size());
  m.value.assign(value.begin(), value.end());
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
      return m;
    }
    case goodbye_kind: return goodbye{read_flag(in)};
    default: throw violation(fmt::format("there is no message of kind {}", which));
  }
}

}  // namespace

bytes encode(const any& message) {
  const auto* const with_value = std::get_if<contribution>(&message);
  bytes encoded(longest_header + (with_value ? with_value->value.size() : 0));
  writer out(encoded.data());
  std::visit([&out](const auto& m) { write(out, m); }, message);
  encoded.resize(static_cast<std::size_t>(out.position() - encoded.data()));
  return encoded;
}

any decode(std::span<const std::byte> message) {
  reader in(message);
  any decoded = read(in);
  if (!in.rest().empty()) throw violation("it has bytes left over");
  return decoded;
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
