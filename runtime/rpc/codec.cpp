#include <cofab/rpc/codec.hpp>

#include <sodium.h>

#include <algorithm>

#include <cofab/detail/rpc_signature.hpp>

#include "protocol/bytes.hpp"
#include "rpc/wire.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace {

// A type can contain itself, and then a peer chooses how deep decoding goes.
constexpr unsigned deepest_nesting = 200;
constinit thread_local unsigned nesting = 0;

}  // namespace

void output::grow(std::size_t count) {
  if (count > std::size_t{PTRDIFF_MAX} - size_) throw std::bad_alloc();
  // Room for a call's terms, so that adding them does not copy a large argument again.
  const std::size_t spare = std::min<std::size_t>(count / 16, 2 * detail::wire::max_metadata);
  output larger;
  larger.capacity_ = std::max({size_ + count + spare, 2 * capacity_, least_capacity});
  larger.data_ = static_cast<std::byte*>(detail::allocate_block(larger.capacity_));
  larger.size_ = size_;
  detail::protocol::writer(larger.data_).put_bytes({data_, size_});
  swap(larger);
}

namespace detail {

void throw_wrong_size(std::size_t found, const char* relation, std::size_t wanted) {
  raise(errc::invalid_encoding, "there are {} bytes, and the type takes {} {}", found, relation, wanted);
}

void throw_invalid_value(const char* type, std::int64_t found) {
  raise(errc::invalid_encoding, "{} cannot be {}", type, found);
}

std::size_t begin_field(output& out) {
  (void)out.extend(sizeof(std::uint32_t));
  return bytes_of(out).size();
}

void end_field(output& out, std::size_t begun) {
  const std::span<std::byte> all = bytes_of(out);
  const std::size_t size = all.size() - begun;
  if (size > UINT32_MAX) throw_wrong_size(size, "at most", UINT32_MAX);
  protocol::writer(&all[begun - sizeof(std::uint32_t)]).put(static_cast<std::uint32_t>(size));
}

field_reader::field_reader(std::span<const std::byte> bytes) : rest_(bytes) {
  if (nesting == deepest_nesting) raise(errc::invalid_encoding, "its fields nest more than {} deep", deepest_nesting);
  ++nesting;
}

field_reader::~field_reader() { --nesting; }

void field_reader::require_end() const {
  if (!at_end()) raise(errc::invalid_encoding, "{} bytes are left over after the last field", rest_.size());
}

std::span<const std::byte> field_reader::take(std::size_t count) {
  if (count > rest_.size())
    raise(errc::invalid_encoding, "a field takes {} bytes, and {} are left", count, rest_.size());
  return std::exchange(rest_, rest_.subspan(count)).first(count);
}

std::size_t field_reader::take_length() { return codec<std::uint32_t>::decode(take(sizeof(std::uint32_t))); }

// g++ ends with "...::name)}]", and clang with "....name}]".
void add_field_name(std::string& text, std::string_view spelling) {
  spelling = spelling.substr(0, spelling.find_last_not_of(")}]") + 1);
  text.append(spelling.substr(spelling.find_last_of(":.") + 1)).append(": ");
}

description::description(std::string words, bool is_raw) : text(std::move(words)), raw(is_raw) {
  std::array<std::uint32_t, 4> digest{};
  crypto_generichash(reinterpret_cast<unsigned char*>(digest.data()), sizeof digest,
                     reinterpret_cast<const unsigned char*>(text.data()), text.size(), nullptr, 0);
  hash = digest[0] | 1U;
}

const description& no_items() {
  static const description none("nothing", false);
  return none;
}

}  // namespace detail
}  // namespace cofab::rpc
