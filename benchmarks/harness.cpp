#include "harness.hpp"

#include <cstdlib>

#include <fmt/format.h>
#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "measure/process.hpp"

namespace cofab::bench {

figures measure_round(measure::seconds duration, std::size_t size,
                      const std::function<std::uint64_t(measure::meter&)>& round) {
  measure::meter warm_up(duration / 5);
  round(warm_up);
  measure::meter pace(duration);
  const std::uint64_t delivered = round(pace);
  return figures_of(pace, size, delivered);
}

figures figures_of(const measure::meter& pace, std::size_t size, std::uint64_t delivered) {
  const double per_second = static_cast<double>(delivered) / pace.elapsed().count();
  const auto bytes = static_cast<double>(size);
  figures found{{"size", bytes}, {"per_second", per_second}, {"bytes_per_second", per_second * bytes}};
  if (pace.latencies().empty()) return found;
  found["median_us"] = pace.latencies().quantile_us(0.5);
  if (pace.admitted() >= 100) found["p99_us"] = pace.latencies().quantile_us(0.99);
  return found;
}

int run_program(int argc, char** argv, const std::string& summary, const std::vector<std::string>& modes,
                std::vector<figures> (*run)(const arguments&)) noexcept try {
  measure::restore_default_signals();
  measure::allow_many_files();
  arguments given;
  double duration = given.duration.count();
  CLI::App app{summary};
  app.add_option("mode", given.mode)->required()->check(CLI::IsMember(modes));
  app.add_option("--provider", given.provider)->check(CLI::IsMember({"tcp", "shm"}));
  app.add_option("--size", given.sizes, "Bytes; a list with commas")->delimiter(',')->check(CLI::Range(1, 1 << 30));
  app.add_option("--depth", given.depth, "Operations in flight")->check(CLI::Range(1, 4096));
  app.add_option("--batch", given.batch, "Messages packed in a send, or scattered writes")
      ->check(CLI::Range(1, 100'000));
  app.add_option("--sessions", given.sessions, "Sessions to open")->check(CLI::Range(1, 16'000));
  app.add_option("--duration", duration, "Seconds to measure for")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  given.duration = measure::seconds(duration);
  const std::vector<figures> results = run(given);
  fmt::print("{}\n", nlohmann::json{{"results", results}}.dump());
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "error: %s\n", failure.what()));
  return EXIT_FAILURE;
}

}  // namespace cofab::bench
