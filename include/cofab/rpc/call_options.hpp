#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

#include <cofab/rpc/loan.hpp>

namespace cofab::rpc {

/// Text that travels with a call, such as a trace context: at most 8 KiB, counting 4 bytes more for each entry.
using metadata = std::map<std::string, std::string, std::less<>>;

/// What a call takes besides its argument. A loan, metadata or a deadline converts to it.
struct call_options {
  call_options() = default;
  /// Only a loan.
  call_options(loan memory) noexcept : lent(std::move(memory)) {}
  /// Only metadata.
  call_options(rpc::metadata entries) noexcept : metadata(std::move(entries)) {}
  /// Only metadata, written as `{{"key", "value"}}`.
  call_options(std::initializer_list<rpc::metadata::value_type> entries) : metadata(entries) {}
  /// Only a deadline.
  call_options(std::chrono::steady_clock::time_point until) noexcept : deadline(until) {}
  /// A loan and a deadline.
  call_options(loan memory, std::chrono::steady_clock::time_point until) noexcept
      : lent(std::move(memory)), deadline(until) {}

  /// The memory that the handler may use until the call ends.
  loan lent;
  /// The handler reads it from its rpc::call.
  rpc::metadata metadata;
  /// Works as `within` does. It is how a whole stream gets a deadline.
  std::optional<std::chrono::steady_clock::time_point> deadline;
  /// A channel sends the calls that have one key to one server, while that is up. The key itself is not sent.
  ///
  /// A server is known by its numeric address, so one that returns with another gets other keys. A call first waits for
  /// a server that is connecting: for a fifth of `connect_timeout` at most, and never more than half of its own time.
  std::optional<std::string> key;
};

}  // namespace cofab::rpc
