#pragma once

#include <cstdint>

#include <string>
#include <vector>

#include <cofab/options.hpp>
#include <cofab/stats.hpp>

#include "cli/console.hpp"
#include "cli/perf/plan.hpp"
#include "measure/meter.hpp"

namespace cofab::cli::perf {

/// Where the tests ran.
struct venue {
  std::string address;
  std::string provider;
  std::optional<endpoint_kind> endpoints;  ///< If they were chosen.
  std::string event_loop;
  std::size_t idle_sessions = 0;
  std::size_t threads = 1;
};

struct result {
  plan wanted;
  std::uint64_t operations = 0;  ///< Each entry of a batch is one.
  measure::seconds elapsed{};
  measure::histogram latencies{};
  double client_cpu_seconds = 0;
  double server_cpu_seconds = 0;
  // For a test of GPU memory, at the client.
  measure::histogram timer_lateness{};
  runtime_stats fabric{};

  /// Adds another thread's part of the same round.
  void merge(const result& other);
};

/// Shows results as a table, a row as each comes, or as one JSON object at the end.
class report {
 public:
  report(const console& out, std::vector<int> cores) : json_(out.json), cores_(std::move(cores)) {}

  void begin(venue where) { where_ = std::move(where); }
  void add(const result& measured);
  [[nodiscard]] bool empty() const noexcept { return results_.empty(); }
  void finish() const;

 private:
  void print_heading(const plan& wanted) const;

  bool json_;
  std::vector<int> cores_;
  venue where_;
  std::vector<result> results_;
};

void print_listening(const console& out, const std::string& address);

/// Keeps the status line up to date through a round of `length`.
measure::meter::observer progress_display(const plan& wanted, const char* phase, measure::seconds length);

}  // namespace cofab::cli::perf
