// What the two ends of a self-test say to each other.
//
// The client sends the greeting, and the server answers it and sends the descriptor of a region. After that the client
// sends requests, and each gets one answer: `intact`, or the server's complaint.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace cofab::cli::doctor {

inline constexpr std::string_view greeting = "cofab doctor 1";
inline constexpr std::string_view intact = "intact";
inline constexpr std::string_view damaged = "damaged";

inline constexpr std::size_t largest_message = (std::size_t{1} << 20U) + 1;
/// Small enough for both ends and two NICs to fit the usual memlock limit of 8 MiB.
inline constexpr std::size_t largest_transfer = (std::size_t{256} << 10U) + 1;
inline constexpr std::size_t largest_offset = 4096;
/// This many bytes after a transfer, and all before it, must stay zero.
inline constexpr std::size_t guard_size = 4096;
inline constexpr std::size_t region_size = largest_offset + largest_transfer + guard_size;

enum class step : std::uint8_t {
  echo = 1,  // A message follows. After its answer the server sends one as long, with the next seed.
  fill,      // Put the pattern in the region.
  verify,    // Check that the region holds it.
};

struct request {
  step what = step::echo;
  std::size_t offset = 0;
  std::size_t size = 0;
  std::uint64_t seed = 0;
};

std::string encode(const request& asked);
/// Throws std::invalid_argument unless the request is well formed and within the limits above.
request decode_request(std::string_view text);

/// Lays the request's pattern between zeroed guards, in memory of `region_size` bytes.
void lay_out(std::span<std::byte> memory, const request& asked);
[[nodiscard]] bool is_laid_out(std::span<const std::byte> memory, const request& asked);

/// In ascending order: the sizes at and on both sides of every MTU in common use, `link_mtu` and the page size.
std::vector<std::size_t> sizes_to_test(std::size_t link_mtu);

}  // namespace cofab::cli::doctor
