#include "protocol/records.hpp"

#include <fmt/format.h>

#include "protocol/credits.hpp"

namespace cofab::detail::protocol {

void check(const hello& greeting) {
  const auto require = [](const char* name, std::uint64_t value, std::uint64_t least, std::uint64_t most) {
    if (value < least || value > most) {
      throw violation(fmt::format("its hello gives {} as {}, outside {} to {}", name, value, least, most));
    }
  };
  require("the frame size", greeting.frame_size, 256, 65'536);
  require("the number of receives", greeting.receives, frame_credits::fewest_receives, 65'536);
  require("the window", greeting.window, 1024, UINT32_MAX);
  require("the side window", greeting.side_window, 1024, UINT32_MAX);
  require("the timeout", greeting.timeout_ms, 4, UINT32_MAX);
}

std::vector<std::byte> hello_tail::encode() const {
  constexpr std::size_t fixed_size = 68;
  std::vector<std::byte> tail(fixed_size + (hosts.size() * sizeof(host_bytes)));
  writer out(tail.data());
  out.put(features, invitation.name[0], invitation.name[1], invitation.secret[0], invitation.secret[1]);
  out.put(max_rails, token.id, token.secret[0], token.secret[1], port, static_cast<std::uint8_t>(hosts.size()));
  for (const host_bytes& host : hosts) out.put_bytes(host);
  return tail;
}

hello_tail hello_tail::decode(std::span<const std::byte> tail) {
  hello_tail found;
  auto& [name, secret] = found.invitation;
  reader in(tail);
  in.get(found.features, name[0], name[1], secret[0], secret[1]);
  std::uint8_t count = 0;
  in.get(found.max_rails, found.token.id, found.token.secret[0], found.token.secret[1], found.port, count);
  if (count > most_rails) refuse("its hello lists too many hosts");
  found.hosts.resize(count);
  for (host_bytes& host : found.hosts) std::ranges::copy(in.take(host.size()), host.begin());
  return found;
}

}  // namespace cofab::detail::protocol
