// What both ends do for whoever watches a call end.
#pragma once

#include <cofab/rpc/observe.hpp>

#include <bit>

#include "rpc/outcomes.hpp"
#include "support/log.hpp"

namespace cofab::rpc::detail {

inline void count_call(method_stats& stats, std::chrono::nanoseconds latency, bool succeeded) noexcept {
  latency = std::max(latency, latency.zero());
  const auto bucket = static_cast<std::size_t>(std::bit_width(static_cast<std::uint64_t>(latency.count()) / 1000));
  ++stats.calls;
  stats.errors += succeeded ? 0 : 1;
  stats.total_latency += latency;
  ++stats.latency[std::min(bucket, method_stats::buckets - 1)];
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
