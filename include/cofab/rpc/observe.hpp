// Seeing calls run.
#pragma once

#include <array>
#include <functional>
#include <string_view>

#include <cofab/rpc/call_options.hpp>
#include <cofab/rpc/status.hpp>

namespace cofab::rpc {

/// The calls of one method. A latency runs from a call's start to its end, or at a server from its arrival to its
/// reply.
struct method_stats {
  static constexpr std::size_t buckets = 26;  ///< In `latency`. A later version may have others, with other limits.
  /// Bucket `index` counts latencies below this, and not below the one before. The last has no limit.
  static constexpr std::chrono::microseconds bucket_limit(std::size_t index) noexcept {
    return std::chrono::microseconds(std::int64_t{1} << index);
  }

  std::string name;                              ///< The method's.
  std::uint64_t calls = 0;                       ///< That have ended.
  std::uint64_t errors = 0;                      ///< Of those, all that did not succeed.
  std::chrono::nanoseconds total_latency{};      ///< The sum over the calls.
  std::array<std::uint64_t, buckets> latency{};  ///< How many calls fell in each bucket.
};

/// What a hook is told of a call. It lasts only until the hook returns.
struct call_info {
  /// An end of a call.
  enum class side : std::uint8_t {
    caller,   ///< A client or a channel.
    handler,  ///< A server.
  };

  side at;                  ///< Where the hook is running.
  std::string_view method;  ///< Its name.
  rpc::metadata& metadata;  ///< What the hook leaves here is sent, or is what the handler sees.
  std::optional<std::chrono::steady_clock::time_point> deadline;  ///< When the caller gives up.
};

/// Runs before each call or handler, and may return a function to run after it. If it throws, the call fails with that.
using hook = std::function<std::function<void(const outcome&)>(const call_info&)>;

}  // namespace cofab::rpc
