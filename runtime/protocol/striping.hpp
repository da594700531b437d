#pragma once

#include <ranges>

#include "protocol/pacing.hpp"

namespace cofab::detail::protocol {

/// In how many nanoseconds the links could together be through with this many more bytes. Each has a known rate.
double time_together(const pacing& own, std::ranges::range auto& others, std::size_t bytes) noexcept {
  // Each round leaves out the links that would still be busy by then, until there are no more such.
  for (double time = own.time_for(bytes);;) {
    double rate = 0;
    auto work = static_cast<double>(bytes);
    const auto count_in = [&](const pacing& link) {
      if (link.time_for(0) > time) return;
      rate += link.rate();
      work += link.rate() * link.time_for(0);
    };
    count_in(own);
    std::ranges::for_each(others, count_in);
    if (!(work / rate < time)) return time;
    time = work / rate;
  }
}

/// The most that one link should take now of a transfer that has `left` bytes to go, so that it and the `others` end
/// together. 0 leaves the rest to them, and is never the answer for the fastest of idle links.
std::size_t next_stripe(const pacing& own, std::ranges::range auto&& others, std::size_t left) noexcept {
  if (own.rate() == 0) return own.chunk();
  auto known = others | std::views::filter([](const pacing& link) { return link.rate() != 0; });
  // A shorter stripe would save less than its own post and report cost.
  constexpr double shortest_ns = 200'000;
  const double least = std::max<double>(pacing::smallest_chunk, own.rate() * shortest_ns);
  const double fair = own.rate() * (time_together(own, known, left) - own.time_for(0));
  const auto wanted =
      static_cast<std::size_t>(std::min<double>(std::max(fair, least), static_cast<double>(own.chunk())));
  const bool takes_rest = left < wanted + (pacing::smallest_chunk / 2);
  const std::size_t size = takes_rest ? std::min(left, own.chunk()) : wanted;
  const auto is_sooner = [&](const pacing& link) { return link.time_for(size) < own.time_for(size); };
  if (2 * fair < static_cast<double>(size) && std::ranges::any_of(known, is_sooner)) return 0;
  return takes_rest ? own.chunk() : size;
}

}  // namespace cofab::detail::protocol
