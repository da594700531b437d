// Moves messages and memory through real sessions, and checks every byte.
#pragma once

#include <functional>
#include <string>
#include <system_error>
#include <vector>

#include <cofab/options.hpp>
#include <cofab/stats.hpp>

namespace cofab::cli::doctor {

struct test_result {
  std::string address;
  std::string provider;            // Empty if no session was made.
  std::vector<std::size_t> sizes;  // Those that passed.
  std::string failure;             // Empty if all did.
  std::error_code code;            // Of the failure, if it has one.
  bool damaged = false;            // The failure is bytes that differ.
  std::size_t failed_size = 0;
  std::vector<rail_status> rails;  // Once every size had passed.
};

/// Listens on each of this host's `addresses` in turn, and tests against itself. Throws if no runtime can start.
std::vector<test_result> test_locally(const options& settings, const std::vector<std::string>& addresses);

/// Tests against `cofab doctor --listen`. Throws if no runtime can start.
test_result test_against(const options& settings, const std::string& peer);

struct server_events {
  std::function<void(const std::string& address)> listening;
  /// `failure` is empty if the client left in good order and nothing it sent was damaged.
  std::function<void(const std::string& client, const std::string& failure)> served;
};

/// Serves self-tests until SIGINT or SIGTERM throws `interrupted`.
void serve_tests(const options& settings, const std::string& address, const server_events& events);

}  // namespace cofab::cli::doctor
