#include "support/text.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

namespace cofab::detail {

std::string read_text_file(const std::string& path, std::size_t limit) {
  const auto fail = [&](int code, std::string_view advice = {}) {
    return std::system_error(code, std::generic_category(), fmt::format("cannot read {:?}{}", path, advice));
  };
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"), &std::fclose);
  if (!file) throw fail(errno);
  std::string text(limit + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (std::ferror(file.get()) != 0) throw fail(errno);
  if (text.size() > limit) throw fail(EFBIG, fmt::format(" (the limit is {} bytes)", limit));
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    throw fail(EILSEQ, " (it is UTF-16; save it as UTF-8)");
  return std::string(without_byte_order_mark(text));
}

std::string_view without_byte_order_mark(std::string_view text) noexcept {
  constexpr std::string_view bom = "\xef\xbb\xbf";
  return text.starts_with(bom) ? text.substr(bom.size()) : text;
}

}  // namespace cofab::detail
