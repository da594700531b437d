// Reading /proc and /sys, where any file may be missing, hidden or gone a moment later.
#pragma once

#include <filesystem>
#include <fstream>
#include <set>
#include <string>

namespace cofab::cli::doctor {

/// What follows `prefix` on the first line that starts with it; empty if there is none.
inline std::string line_of(const std::filesystem::path& file, std::string_view prefix = {}) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return {};
}

/// The number that starts that text, or 0.
inline std::uint64_t number_in(const std::filesystem::path& file, std::string_view prefix = {}, int base = 10) {
  return std::strtoull(line_of(file, prefix).c_str(), nullptr, base);
}

inline std::set<std::string> names_in(const std::filesystem::path& directory) {
  std::set<std::string> names;
  std::error_code missing;
  for (std::filesystem::directory_iterator next(directory, missing), end; next != end; next.increment(missing)) {
    names.insert(next->path().filename());
  }
  return names;
}

}  // namespace cofab::cli::doctor
