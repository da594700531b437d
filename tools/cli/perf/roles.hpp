// The client and the server of `cofab perf`, each a group of runtimes. Every thread of the client has a session.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include <cofab/options.hpp>

#include "cli/perf/plan.hpp"
#include "cli/perf/report.hpp"
#include "measure/process.hpp"

namespace cofab::cli::perf {

/// How one end runs.
struct layout {
  options settings;
  std::size_t threads = 1;
  bool pinned = false;
};

struct agenda {
  std::vector<plan> plans;
  measure::seconds warm_up{};
  measure::seconds duration{};
  std::size_t idle_sessions = 0;
};

/// Throws `interrupted` on SIGINT or SIGTERM.
void run_client(const layout& how, const std::string& address, const agenda& work, report& results);

/// Serves every test, to any number of clients, and returns on one of `signals`.
void run_server(const layout& how, const std::string& address, const measure::announce& listening,
                std::initializer_list<int> signals);

}  // namespace cofab::cli::perf
