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

}  // namespace cofab::detail::protocol
