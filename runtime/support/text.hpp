#pragma once

#include <string>
#include <string_view>

namespace cofab::detail {

inline std::string_view trimmed(std::string_view text) noexcept {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

/// A small UTF-8 file, without the byte-order mark that some editors add. Throws std::system_error if it cannot be
/// read, is longer than `limit`, or is UTF-16.
std::string read_text_file(const std::string& path, std::size_t limit);

std::string_view without_byte_order_mark(std::string_view text) noexcept;

}  // namespace cofab::detail
