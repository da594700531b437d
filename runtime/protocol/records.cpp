#include "protocol/records.hpp"

#include <fmt/core.h>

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

hello_tail::bytes hello_tail::encode() const noexcept {
  bytes tail{};
  writer(tail.data()).put(features, invitation.name[0], invitation.name[1], invitation.secret[0], invitation.secret[1]);
  return tail;
}

hello_tail hello_tail::decode(std::span<const std::byte> tail) {
  bytes padded{};
  std::ranges::copy(tail.first(std::min(tail.size(), padded.size())), padded.begin());
  hello_tail found;
  auto& [name, secret] = found.invitation;
  reader(padded).get(found.features, name[0], name[1], secret[0], secret[1]);
  return found;
}

}  // namespace cofab::detail::protocol
