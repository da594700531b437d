// What every subcommand shares for talking to its user. Results go to standard output, the rest to standard error.
#pragma once

#include <cstdint>
#include <cstdio>
#include <exception>
#include <string>
#include <string_view>

namespace cofab::cli {

struct console {
  bool json = false;
};

/// Thrown once a command has cleaned up after SIGINT or SIGTERM.
class interrupted : public std::exception {
 public:
  explicit interrupted(int signal) noexcept : signal_(signal) {}
  [[nodiscard]] const char* what() const noexcept override { return "interrupted"; }
  /// What a shell reports for a program that the signal ended.
  [[nodiscard]] int exit_status() const noexcept { return 128 + signal_; }

 private:
  int signal_;
};

enum class tone : std::uint8_t { heading, good, warning, bad };

/// `text` in colour if `stream` is a terminal and NO_COLOR is unset, and otherwise as it is.
std::string painted(std::string_view text, tone which, std::FILE* stream = stdout);

/// Writes a line to standard output at once. Throws if it cannot.
void print_line(std::string_view text);
void print_warning(std::string_view text);
void print_error(std::string_view text) noexcept;

/// Replaces the status line, which only a terminal shows and the next print erases.
void show_status(std::string_view text) noexcept;

}  // namespace cofab::cli
