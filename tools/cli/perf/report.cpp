#include "cli/perf/report.hpp"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "support/settings.hpp"

namespace cofab::cli::perf {
namespace {

using json = nlohmann::ordered_json;

constexpr std::string_view row_format = "{:>9} {:>6} {:>11} {:>11} {:>11} {:>12} {:>10} {:>11} {:>11}";

double per_second(const result& measured) {
  return static_cast<double>(measured.operations) / measured.elapsed.count();
}

double bytes_per_second(const result& measured) {
  return per_second(measured) * static_cast<double>(measured.wanted.size);
}

double percent_of_core(double cpu_seconds, const result& measured) {
  return 100 * cpu_seconds / measured.elapsed.count();
}

std::string row_of(const result& measured) {
  const auto latency = [&times = measured.latencies](double fraction) {
    return times.empty() ? "-" : fmt::format("{:.2f}", times.quantile_us(fraction));
  };
  const auto cpu = [&](double used) { return fmt::format("{:.0f}%", percent_of_core(used, measured)); };
  return fmt::format(row_format, size_text(measured.wanted.size), measured.wanted.depth, latency(0.5), latency(0.99),
                     latency(0.999), fmt::format("{:.0f}", per_second(measured)),
                     fmt::format("{:.2f}", bytes_per_second(measured) / 1e6), cpu(measured.client_cpu_seconds),
                     cpu(measured.server_cpu_seconds));
}

json object_of(const result& measured) {
  const auto latency = [&times = measured.latencies](double fraction) {
    return times.empty() ? json() : json(times.quantile_us(fraction));
  };
  json fields{{"test", measured.wanted.test},
              {"size", measured.wanted.size},
              {"depth", measured.wanted.depth},
              {"batch", measured.wanted.batch},
              {"try", measured.wanted.use_try},
              {"awaiter", measured.wanted.use_awaiter},
              {"verified", measured.wanted.verify},
              {"operations", measured.operations},
              {"seconds", measured.elapsed.count()},
              {"per_second", per_second(measured)},
              {"bytes_per_second", bytes_per_second(measured)},
              {"median_us", latency(0.5)},
              {"p99_us", latency(0.99)},
              {"p999_us", latency(0.999)},
              {"client_cpu_percent", percent_of_core(measured.client_cpu_seconds, measured)},
              {"server_cpu_percent", percent_of_core(measured.server_cpu_seconds, measured)}};
  if (!measured.wanted.gpu) return fields;
  fields["gpu"] = {{"number", *measured.wanted.gpu},
                   {"staged_bytes", measured.fabric.gpu_bytes_staged},
                   {"direct_bytes", measured.fabric.gpu_bytes_direct},
                   {"staging_bytes", measured.fabric.staging_bytes},
                   {"timer_lateness_p99_us",
                    measured.timer_lateness.empty() ? json() : json(measured.timer_lateness.quantile_us(0.99))}};
  return fields;
}

}  // namespace

void result::merge(const result& other) {
  operations += other.operations;
  elapsed = std::max(elapsed, other.elapsed);
  latencies.merge(other.latencies);
  timer_lateness.merge(other.timer_lateness);
  // Each thread has read its whole process's.
  client_cpu_seconds = std::max(client_cpu_seconds, other.client_cpu_seconds);
  server_cpu_seconds = std::max(server_cpu_seconds, other.server_cpu_seconds);
}

void report::add(const result& measured) {
  if (!json_) {
    if (results_.empty()) print_heading(measured.wanted);
    print_line(row_of(measured));
  }
  results_.push_back(measured);
}

void report::print_heading(const plan& wanted) const {
  std::string line =
      fmt::format("{} with {} on {}, {}", wanted.test, where_.address, where_.provider, where_.event_loop);
  if (where_.endpoints) line += fmt::format(", {} endpoints", detail::name_of(*where_.endpoints));
  if (where_.threads != 1) line += fmt::format(", {} threads", where_.threads);
  if (!cores_.empty()) line += fmt::format(", cores {}", fmt::join(cores_, " and "));
  if (wanted.batch != 0) line += fmt::format(", batches of {}", wanted.batch);
  if (wanted.gpu) line += fmt::format(", GPU {}", *wanted.gpu);
  if (wanted.use_awaiter) line += ", use_awaiter";
  if (wanted.use_try) line += ", try_send and try_receive";
  if (where_.idle_sessions != 0) line += fmt::format(", {} idle sessions", where_.idle_sessions);
  if (wanted.verify) line += ", contents verified";
  print_line(line);
  print_line(painted(fmt::format(row_format, "bytes", "depth", "median us", "p99 us", "p99.9 us", "per second", "MB/s",
                                 "client CPU", "server CPU"),
                     tone::heading));
}

void report::finish() const {
  if (!json_ && !results_.empty() && results_.back().wanted.gpu) {
    const runtime_stats& last = results_.back().fabric;
    print_line(fmt::format("{} bytes were staged through host memory, and {} went direct", last.gpu_bytes_staged,
                           last.gpu_bytes_direct));
  }
  if (!json_) return;
  json all{{"address", where_.address},
           {"provider", where_.provider},
           {"event_loop", where_.event_loop},
           {"cores", cores_},
           {"idle_sessions", where_.idle_sessions},
           {"threads", where_.threads},
           {"endpoints", where_.endpoints ? json(detail::name_of(*where_.endpoints)) : json()},
           {"results", json::array()}};
  for (const result& measured : results_) all["results"].push_back(object_of(measured));
  print_line(all.dump(2, ' ', true, json::error_handler_t::replace));
}

void print_listening(const console& out, const std::string& address) {
  print_line(out.json ? json{{"listening", address}}.dump() : fmt::format("listening on {} until Ctrl-C", address));
}

measure::meter::observer progress_display(const plan& wanted, const char* phase, measure::seconds length) {
  return [label = fmt::format("{} {}: {}", wanted.test, size_text(wanted.size), phase),
          entries = wanted.layout().entries, length](measure::seconds spent, std::uint64_t admitted) {
    show_status(fmt::format("{} {:.0f}%, {:.0f} a second", label, 100 * spent / length,
                            static_cast<double>(admitted * entries) / spent.count()));
  };
}

}  // namespace cofab::cli::perf
