#pragma once

#include <fmt/format.h>

#include <optional>

#include <cofab/error.hpp>
#include <cofab/log.hpp>

namespace cofab::detail {

bool log_enabled(log_level level) noexcept;
void write_log(log_level level, std::string_view line) noexcept;

/// Takes COFAB_LOG's level unless the program has set one.
void default_log_level(log_level level) noexcept;

/// Format text from a user or a peer with {:?}, which escapes it.
template <class... Args>
void log(log_level level, fmt::format_string<Args...> format, Args&&... args) noexcept {
  try {
    if (log_enabled(level)) write_log(level, fmt::format(format, std::forward<Args>(args)...));
  } catch (const std::bad_alloc&) {
    write_log(level, "a line was not logged, for lack of memory");
  }
}

/// Of a std::system_error, or of Boost's.
std::optional<std::error_code> code_of(const std::exception& failure) noexcept;

template <class... Args>
[[noreturn]] void raise(errc code, fmt::format_string<Args...> format, Args&&... args) {
  throw error(code, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace cofab::detail
