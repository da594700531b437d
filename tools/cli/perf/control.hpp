// What the client and the server say to each other beside the measured traffic, as JSON on a lane of its own.
//
//   client: a plan           server: a reply, with `region` or `refusal`
//   client: `start_round`    both run one round    server: a reply, with `seen` and `cpu_seconds`
//
// Any number of rounds follow a plan, and then another plan may.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/perf/plan.hpp"

namespace cofab::cli::perf {

constexpr unsigned control_lane = 1;
constexpr std::string_view start_round = R"("start")";

/// What one end saw of a round.
struct tally {
  /// Operations that took effect here. Unset where only the client can count them.
  std::optional<std::uint64_t> delivered{};
  std::uint64_t corrupt = 0;
};

struct reply {
  std::string refusal{};
  std::vector<std::byte> region{};
  tally seen{};
  double cpu_seconds = 0;
};

std::string encode(const plan& wanted);
std::string encode(const reply& answer);

/// Both throw std::invalid_argument. The plan has been through `check`.
plan decode_plan(std::string_view text);
reply decode_reply(std::string_view text);

}  // namespace cofab::cli::perf
