// Moves messages and memory through real sessions, and checks every byte.
#pragma once

#include <functional>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include <cofab/runtime.hpp>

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

/// The tests have their own sizes, and these limits bound what clients can make a server hold.
options with_test_limits(options settings);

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

/// The same server on a thread of its own, for as long as this lives.
class local_server {
 public:
  local_server(const options& settings, const std::string& address);
  local_server(const local_server&) = delete;
  local_server& operator=(const local_server&) = delete;
  ~local_server() { io_.stop(); }

  [[nodiscard]] const std::string& address() const noexcept { return address_; }

 private:
  asio::io_context io_{1};
  std::string address_;
  std::jthread thread_;
};

}  // namespace cofab::cli::doctor
