#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

#include <cofab/rpc/loan.hpp>

namespace cofab::rpc {

/// Text that travels with a call, such as a trace context: at most 8 KiB, counting 4 bytes more for each entry.
using metadata = std::map<std::string, std::string, std::less<>>;

/// What a call takes besides its argument. Any one of its parts converts to it.
struct call_options {
  call_options() = default;
  call_options(loan memory) noexcept : lent(std::move(memory)) {}
  call_options(rpc::metadata entries) noexcept : metadata(std::move(entries)) {}
  call_options(std::initializer_list<rpc::metadata::value_type> entries) : metadata(entries) {}
  call_options(std::chrono::steady_clock::time_point until) noexcept : deadline(until) {}
  call_options(loan memory, std::chrono::steady_clock::time_point until) noexcept
      : lent(std::move(memory)), deadline(until) {}

  loan lent;
  rpc::metadata metadata;
  /// Works as `within` does. It is how a whole stream gets a deadline.
  std::optional<std::chrono::steady_clock::time_point> deadline;
  /// A channel sends the calls that have one key to one server, while that is up. The key itself is not sent.
  std::optional<std::string> key;
};

}  // namespace cofab::rpc
