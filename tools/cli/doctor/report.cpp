#include "cli/doctor/report.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/format.h>

#include "cli/doctor/remedies.hpp"

namespace cofab::cli::doctor {
namespace {

struct style {
  severity level;
  std::string_view name;
  tone colour;
};

// The worst come last, where a terminal leaves them in view.
constexpr std::array styles{style{severity::note, "note", tone::heading},
                            style{severity::warning, "warning", tone::warning},
                            style{severity::problem, "problem", tone::bad}};

}  // namespace

json& report::section(std::string_view key, std::string_view title) {
  if (!as_json_ && !quiet_) print_line((std::exchange(shown_any_, true) ? "\n" : "") + painted(title, tone::heading));
  section_ = key;
  return facts_[section_];
}

void report::show(std::string_view label, std::string_view text) const {
  if (!as_json_ && !quiet_) print_line(fmt::format("  {:<18} {}", label, text));
}

void report::add(severity level, std::string cause, std::string remedy) {
  const auto same = [&cause](const finding& known) { return known.cause == cause; };
  if (std::ranges::none_of(findings_, same))
    findings_.push_back({level, section_, std::move(cause), std::move(remedy)});
}

void report::add_failure(const std::exception& failure) {
  const auto* const coded = dynamic_cast<const std::system_error*>(&failure);
  add(severity::problem, failure.what(), remedy_for(coded ? coded->code() : std::error_code()));
}

std::size_t report::count(severity level) const {
  return static_cast<std::size_t>(std::ranges::count(findings_, level, &finding::level));
}

void report::finish() {
  const std::size_t problems = count(severity::problem);
  facts_["ok"] = problems == 0;
  for (const style& kind : styles) {
    json& listed = facts_[fmt::format("{}s", kind.name)] = json::array();
    for (const finding& next : findings_) {
      if (next.level != kind.level) continue;
      listed.push_back({{"section", next.section}, {"cause", next.cause}, {"remedy", next.remedy}});
      if (as_json_) continue;
      print_line(fmt::format("\n{}: {}\n  remedy: {}", painted(kind.name, kind.colour), next.cause, next.remedy));
    }
  }
  if (as_json_) return print_line(json_text(facts_));
  print_line("\n" + (problems == 0
                         ? painted("No problems found.", tone::good)
                         : painted(fmt::format("{} problem{} found.", problems, problems == 1 ? "" : "s"), tone::bad)));
}

std::string json_text(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

std::string bytes_text(std::uint64_t bytes) {
  if (bytes >= (1U << 30U)) return fmt::format("{:.4g} GiB", static_cast<double>(bytes) / (1U << 30U));
  if (bytes >= (1U << 20U)) return fmt::format("{:.4g} MiB", static_cast<double>(bytes) / (1U << 20U));
  return fmt::format("{:.4g} KiB", static_cast<double>(bytes) / (1U << 10U));
}

}  // namespace cofab::cli::doctor
