#include "cli/doctor/exchange.hpp"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "cli/perf/pattern.hpp"

namespace cofab::cli::doctor {
namespace {

constexpr std::size_t longest_request = 256;

bool is_zero(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte next) { return next == std::byte{0}; });
}

}  // namespace

std::string encode(const request& asked) {
  return nlohmann::json{{"step", asked.what}, {"offset", asked.offset}, {"size", asked.size}, {"seed", asked.seed}}
      .dump();
}

request decode_request(std::string_view text) {
  if (text.size() > longest_request) throw std::invalid_argument("the request is too long");
  const auto fields = nlohmann::json::parse(text, nullptr, false);
  const auto number = [&fields](const char* name, std::uint64_t least, std::uint64_t most) {
    const auto found = fields.find(name);
    if (found == fields.end() || !found->is_number_unsigned() || found->get<std::uint64_t>() < least ||
        found->get<std::uint64_t>() > most) {
      throw std::invalid_argument(fmt::format("a request's {} must be a number from {} to {}", name, least, most));
    }
    return found->get<std::uint64_t>();
  };
  const auto what = static_cast<step>(number("step", 1, static_cast<std::uint64_t>(step::verify)));
  return {.what = what,
          .offset = number("offset", 0, largest_offset),
          .size = number("size", 0, what == step::echo ? largest_message : largest_transfer),
          .seed = number("seed", 0, UINT64_MAX)};
}

void lay_out(std::span<std::byte> memory, const request& asked) {
  std::ranges::fill(memory.first(asked.offset + asked.size + guard_size), std::byte{0});
  perf::fill_pattern(memory.subspan(asked.offset, asked.size), asked.seed);
}

bool is_laid_out(std::span<const std::byte> memory, const request& asked) {
  return is_zero(memory.first(asked.offset)) &&
         perf::has_pattern(memory.subspan(asked.offset, asked.size), asked.seed) &&
         is_zero(memory.subspan(asked.offset + asked.size, guard_size));
}

std::vector<std::size_t> sizes_to_test(std::size_t link_mtu) {
  // InfiniBand's MTUs, Ethernet's, and the size of cofab's frames.
  std::set<std::size_t> edges{256, 512, 1024, 2048, 4096, 1500, 9000, 16'384, largest_transfer - 1, link_mtu};
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  edges.insert({page, 2 * page});
  std::set<std::size_t> sizes{0, 1, largest_message};
  for (const std::size_t edge : edges) {
    if (edge > 0 && edge < largest_transfer) sizes.insert({edge - 1, edge, edge + 1});
  }
  return {sizes.begin(), sizes.end()};
}

}  // namespace cofab::cli::doctor
