// What both ends do for whoever watches a call end.
#pragma once

#include <cofab/rpc/observe.hpp>

#include <bit>

#include "rpc/outcomes.hpp"
#include "support/log.hpp"
#include "support/published.hpp"

namespace cofab::rpc::detail {

inline void count_call(method_stats& stats, std::chrono::nanoseconds latency, bool succeeded) noexcept {
  latency = std::max(latency, latency.zero());
  const auto bucket = static_cast<std::size_t>(std::bit_width(static_cast<std::uint64_t>(latency.count()) / 1000));
  std::uint64_t& alike = stats.latency[std::min(bucket, method_stats::buckets - 1)];
  publish(stats.calls, stats.calls + 1);
  if (!succeeded) publish(stats.errors, stats.errors + 1);
  publish(stats.total_latency, stats.total_latency + latency);
  publish(alike, alike + 1);
}

/// `part` may be another thread's.
inline void add_calls(method_stats& total, const method_stats& part) noexcept {
  total.calls += published(part.calls);
  total.errors += published(part.errors);
  total.total_latency += published(part.total_latency);
  for (std::size_t index = 0; index < method_stats::buckets; ++index)
    total.latency[index] += published(part.latency[index]);
}

/// Runs what a hook returned, once. The call is over, so there is nothing left for an exception to fail.
inline void run_after(std::function<void(const outcome&)>& after, const outcome& how) noexcept {
  try {
    if (after) std::exchange(after, nullptr)(how);
  } catch (...) {
    log(log_level::warning, "what an RPC hook returned has thrown: {:?}", text_of_exception());
  }
}

}  // namespace cofab::rpc::detail
