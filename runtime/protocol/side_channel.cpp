#include "protocol/side_channel.hpp"

namespace cofab::detail::protocol {
namespace {

constexpr std::uint32_t introduction_magic = 0x73666f63;  // "cofs"
constexpr std::size_t fixed_size = 19;

}  // namespace

std::vector<std::byte> introduction::encode() const {
  std::vector<std::byte> bytes(fixed_size + fabric.size() + address.size() + data.size());
  writer(bytes.data())
      .put(introduction_magic, token, packet_size, receive_context, static_cast<std::uint8_t>(fabric.size()),
           static_cast<std::uint8_t>(address.size()))
      .put_bytes(std::as_bytes(std::span(fabric)))
      .put_bytes(address)
      .put_bytes(data);
  return bytes;
}

introduction introduction::decode(std::span<const std::byte> bytes) {
  reader in(bytes);
  introduction found;
  std::uint32_t found_magic = 0;
  std::uint8_t fabric_size = 0;
  std::uint8_t address_size = 0;
  in.get(found_magic, found.token, found.packet_size, found.receive_context, fabric_size, address_size);
  if (found_magic != introduction_magic) throw violation("it is not cofab");
  found.fabric.assign(reinterpret_cast<const char*>(in.take(fabric_size).data()), fabric_size);
  const auto address = in.take(address_size);
  found.address.assign(address.begin(), address.end());
  found.data.assign(in.rest().begin(), in.rest().end());
  return found;
}

}  // namespace cofab::detail::protocol
