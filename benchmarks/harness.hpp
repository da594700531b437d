// What the benchmark programs share: they time rounds with the same meter as `cofab perf` and print the same JSON.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "measure/meter.hpp"

namespace cofab::bench {

/// The options of every program. Each uses those that its modes need.
struct arguments {
  std::string mode;
  std::string provider = "tcp";
  std::vector<std::size_t> sizes{64};
  std::size_t depth = 0;  ///< 0 leaves it to the program.
  std::size_t batch = 1;
  std::size_t sessions = 100;
  measure::seconds duration{1};
};

using figures = std::map<std::string, double>;

/// Of a round that has just ended.
figures figures_of(const measure::meter& pace, std::size_t size, std::uint64_t delivered);

/// Runs `round` for a fifth of `duration` to warm up, and then in earnest. It returns how many operations it delivered.
figures measure_round(measure::seconds duration, std::size_t size,
                      const std::function<std::uint64_t(measure::meter&)>& round);

/// A program's whole `main`: prints what `run` returns as `{"results": [...]}`.
int run_program(int argc, char** argv, const std::string& summary, const std::vector<std::string>& modes,
                std::vector<figures> (*run)(const arguments&)) noexcept;

}  // namespace cofab::bench
