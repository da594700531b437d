#include "cli/console.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <system_error>

#include <fmt/color.h>

namespace cofab::cli {
namespace {

bool is_terminal(std::FILE* stream) noexcept {
  const char* const kind = std::getenv("TERM");
  return isatty(fileno(stream)) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

bool takes_colour(std::FILE* stream) noexcept {
  const char* const refusal = std::getenv("NO_COLOR");
  return is_terminal(stream) && (refusal == nullptr || *refusal == '\0');
}

fmt::text_style style_of(tone which) {
  switch (which) {
    case tone::good: return fg(fmt::terminal_color::green);
    case tone::warning: return fg(fmt::terminal_color::yellow);
    case tone::bad: return fg(fmt::terminal_color::red) | fmt::emphasis::bold;
    case tone::heading: break;
  }
  return fmt::emphasis::bold;
}

// There is nowhere left to report a failure to write here.
void write_to_stderr(std::string_view text) noexcept {
  if (!text.empty()) static_cast<void>(std::fwrite(text.data(), 1, text.size(), stderr));
}

void print_labelled(std::string_view label, tone which, std::string_view text) {
  show_status({});
  write_to_stderr(fmt::format("cofab: {} {}\n", painted(label, which, stderr), text));
}

}  // namespace

std::string painted(std::string_view text, tone which, std::FILE* stream) {
  return takes_colour(stream) ? fmt::format(style_of(which), "{}", text) : std::string(text);
}

void print_line(std::string_view text) {
  show_status({});
  fmt::print("{}\n", text);
  if (std::fflush(stdout) != 0) {
    throw std::runtime_error("cannot write the output: " + std::generic_category().message(errno));
  }
}

void print_warning(std::string_view text) { print_labelled("warning:", tone::warning, text); }

void print_error(std::string_view text) noexcept {
  try {
    print_labelled("error:", tone::bad, text);
  } catch (const std::exception&) {
    write_to_stderr(text);
  }
}

void show_status(std::string_view text) noexcept {
  if (!is_terminal(stderr)) return;
  write_to_stderr("\r\033[K");
  write_to_stderr(text);
}

}  // namespace cofab::cli
