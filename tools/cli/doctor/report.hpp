// What the doctor saw, and what it makes of it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <nlohmann/json.hpp>

#include "cli/console.hpp"

namespace cofab::cli::doctor {

using json = nlohmann::ordered_json;

/// Only a problem fails the command.
enum class severity : std::uint8_t { note, warning, problem };

/// As text, facts are printed as they are learnt and findings at the end. As JSON, all is one object.
class report {
 public:
  explicit report(const console& out) : as_json_(out.json) {}

  /// Starts a section, and returns the place for its facts, which is good until the next one starts.
  json& section(std::string_view key, std::string_view title);
  /// While it is quiet, the text form leaves out all but findings.
  void set_quiet(bool quiet) noexcept { quiet_ = quiet; }
  /// A line of the text form.
  void show(std::string_view label, std::string_view text) const;
  /// A finding about the current section.
  void add(severity level, std::string cause, std::string remedy);
  /// A problem that the library or the system reported.
  void add_failure(const std::exception& failure);

  [[nodiscard]] std::size_t count(severity level) const;
  void finish();

 private:
  struct finding {
    severity level;
    std::string section;
    std::string cause;
    std::string remedy;
  };

  bool as_json_;
  bool quiet_ = false;
  bool shown_any_ = false;
  std::string section_;
  json facts_ = json::object();
  std::vector<finding> findings_;
};

/// Bytes that are not UTF-8 are replaced.
std::string json_text(const json& value);

/// As in "8 MiB".
std::string bytes_text(std::uint64_t bytes);

}  // namespace cofab::cli::doctor
