// The tests that run between one client and one server. A new one is a row in tests.cpp and a pair of ends.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "cli/perf/plan.hpp"

namespace cofab::cli::perf {

class client_end;
class server_end;
struct setting;

using client_maker = std::unique_ptr<client_end>(const setting&);
using server_maker = std::unique_ptr<server_end>(const setting&);

struct test {
  std::string_view name;
  std::string_view summary;
  client_maker* make_client;
  server_maker* make_server;
  std::size_t default_size;
  std::size_t (*default_depth)(const plan&) = [](const plan&) -> std::size_t { return 1; };
  std::size_t least_size = 0;
  std::size_t greatest_size = max_size;
  std::size_t greatest_depth = max_depth;
  bool takes_batch = false;
  bool takes_gpu = false;
  bool takes_try = false;
};

std::span<const test> all_tests();

/// Throws std::invalid_argument.
const test& find_test(std::string_view name);

client_maker make_latency_client;
server_maker make_latency_server;
client_maker make_rate_client;
server_maker make_rate_server;
client_maker make_write_client;
server_maker make_write_server;
client_maker make_read_client;
server_maker make_read_server;
client_maker make_atomic_client;
server_maker make_atomic_server;
client_maker make_rpc_client;
server_maker make_rpc_server;

}  // namespace cofab::cli::perf
