#include "cli/perf/tests.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include <fmt/format.h>

namespace cofab::cli::perf {
namespace {

constexpr std::size_t kibibyte = 1024;
constexpr std::size_t mebibyte = 1024 * kibibyte;

// Smaller messages are copied and complete at once, so one sender keeps the link full.
// Larger ones wait for a round trip, which takes a few MiB in flight to cover.
std::size_t message_depth(const plan& wanted) {
  return wanted.size > 64 * kibibyte ? std::clamp<std::size_t>(4 * mebibyte / wanted.size, 4, 16) : 1;
}

std::size_t transfer_depth(const plan& wanted) {
  if (wanted.batch != 0) return 1;
  return std::clamp<std::size_t>(16 * mebibyte / std::max<std::size_t>(wanted.size, 1), 2, 64);
}

constexpr std::array tests{
    test{.name = "latency",
         .summary = "Round trips of one message at a time",
         .make_client = make_latency_client,
         .make_server = make_latency_server,
         .default_size = 64,
         .greatest_depth = 1},
    test{.name = "rate",
         .summary = "A stream of messages, counted by the receiver",
         .make_client = make_rate_client,
         .make_server = make_rate_server,
         .default_size = 64,
         .default_depth = message_depth,
         .takes_try = true},
    test{.name = "write",
         .summary = "Remote writes into the server's memory",
         .make_client = make_write_client,
         .make_server = make_write_server,
         .default_size = mebibyte,
         .default_depth = transfer_depth,
         .least_size = 1,
         .takes_batch = true,
         .takes_gpu = true},
    test{.name = "read",
         .summary = "Remote reads from the server's memory",
         .make_client = make_read_client,
         .make_server = make_read_server,
         .default_size = mebibyte,
         .default_depth = transfer_depth,
         .least_size = 1,
         .takes_batch = true,
         .takes_gpu = true},
    test{.name = "atomic",
         .summary = "Fetch-and-add on one 64-bit word of the server's",
         .make_client = make_atomic_client,
         .make_server = make_atomic_server,
         .default_size = 8,
         .least_size = 8,
         .greatest_size = 8},
    test{.name = "rpc",
         .summary = "Calls to a handler that returns its argument",
         .make_client = make_rpc_client,
         .make_server = make_rpc_server,
         .default_size = 64,
         .greatest_size = max_size / 2},
};

}  // namespace

std::span<const test> all_tests() { return tests; }

const test& find_test(std::string_view name) {
  for (const test& kind : tests) {
    if (kind.name == name) return kind;
  }
  throw std::invalid_argument(fmt::format("there is no test called {:?}", name));
}

}  // namespace cofab::cli::perf
