#include "cli/perf/plan.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <stdexcept>
#include <utility>

#include <fmt/format.h>

#include "cli/perf/tests.hpp"

namespace cofab::cli::perf {
namespace {

constexpr std::array<std::pair<std::string_view, std::size_t>, 4> units{
    {{"G", 1U << 30U}, {"M", 1U << 20U}, {"K", 1U << 10U}, {"", 1}}};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw std::invalid_argument(fmt::format(format, std::forward<Args>(args)...));
}

std::size_t parse_size(std::string_view text) {
  std::size_t count = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  std::string suffix(rest, text.data() + text.size());
  for (char& letter : suffix) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  for (const auto& [name, factor] : units) {
    if (error == std::errc::invalid_argument) break;
    if (suffix != name && suffix != fmt::format("{}{}B", name, name.empty() ? "" : "I")) continue;
    if (error != std::errc{} || count > max_size / factor) {
      refuse("size {} is over the limit of {}", text, size_text(max_size));
    }
    return count * factor;
  }
  refuse("{:?} is not a size: give a whole number of bytes, or of K, M or G (powers of 1024)", text);
}

void add_sweep(std::vector<std::size_t>& sizes, std::size_t first, std::size_t last) {
  if (first > last) refuse("the sweep {}:{} must go from small to large", size_text(first), size_text(last));
  for (std::size_t size = first; size < last; size = std::max<std::size_t>(2 * size, 1)) sizes.push_back(size);
  sizes.push_back(last);
}

}  // namespace

void check(const plan& wanted) {
  const test& kind = find_test(wanted.test);
  if (kind.least_size == kind.greatest_size && wanted.size != kind.least_size) {
    refuse("{} takes only the size {}, not {}", kind.name, size_text(kind.least_size), size_text(wanted.size));
  }
  if (wanted.size < kind.least_size || wanted.size > kind.greatest_size) {
    refuse("{} takes sizes from {} to {}, not {}", kind.name, size_text(kind.least_size), size_text(kind.greatest_size),
           size_text(wanted.size));
  }
  if (wanted.depth < 1 || wanted.depth > kind.greatest_depth) {
    refuse("{} takes a depth from 1 to {}, not {}", kind.name, kind.greatest_depth, wanted.depth);
  }
  if (wanted.batch != 0 && !kind.takes_batch) refuse("{} has no batched form", kind.name);
  if (wanted.gpu && !kind.takes_gpu) refuse("{} has no form with GPU memory", kind.name);
  if (wanted.use_try && !kind.takes_try) refuse("{} has no form with try_send", kind.name);
  if (wanted.batch > max_batch / wanted.depth) {
    refuse("{} batches of {} entries are over the limit of {} entries in flight", wanted.depth, wanted.batch,
           max_batch);
  }
  if (wanted.memory() > max_memory) {
    refuse("this takes {} of memory, and the limit is {}: lower the size, depth or batch", size_text(wanted.memory()),
           size_text(max_memory));
  }
}

std::vector<std::size_t> parse_sizes(std::string_view text) {
  std::vector<std::size_t> sizes;
  for (;;) {
    const std::string_view item = text.substr(0, text.find(','));
    if (const std::size_t colon = item.find(':'); colon != std::string_view::npos) {
      add_sweep(sizes, parse_size(item.substr(0, colon)), parse_size(item.substr(colon + 1)));
    } else {
      sizes.push_back(parse_size(item));
    }
    if (item.size() == text.size()) return sizes;
    text.remove_prefix(item.size() + 1);
  }
}

std::string size_text(std::size_t size) {
  for (const auto& [name, factor] : units) {
    if (size >= factor && size % factor == 0) return fmt::format("{}{}", size / factor, name);
  }
  return "0";
}

}  // namespace cofab::cli::perf
