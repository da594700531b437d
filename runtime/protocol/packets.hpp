// What a connectionless link puts in its packets. A message on the endpoint is the receiver's token and a packet.
// Packets are numbered from 0, may arrive in any order, and are handled in that one.
#pragma once

#include <map>
#include <vector>

#include <cofab/detail/block_cache.hpp>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

constexpr std::size_t packet_header_size = 4;  // Its number. A frame follows, or part of one.

/// Puts packets back in the order in which they were numbered.
class resequencer {
 public:
  using packet = std::vector<std::byte, cached_allocator<std::byte>>;

  /// Several times what credits let a peer have on its way.
  static constexpr std::size_t most_packets = 8192;
  static constexpr std::size_t most_bytes = std::size_t{8} << 20U;

  /// Returns whether this is the next packet. Otherwise it is kept for `take_next`. Throws a violation.
  bool arrived(std::uint32_t number, std::span<const std::byte> body) {
    if (number == next_) {
      ++next_;
      return true;
    }
    bytes_ += body.size();
    if (number - next_ > most_packets || bytes_ > most_bytes) throw violation("it sent a packet far out of turn");
    if (!early_.try_emplace(number, body.begin(), body.end()).second) throw violation("it sent a packet twice");
    return false;
  }

  [[nodiscard]] bool has_next() const { return !early_.empty() && early_.contains(next_); }

  packet take_next() {
    packet body = std::move(early_.extract(next_++).mapped());
    bytes_ -= body.size();
    return body;
  }

 private:
  std::uint32_t next_ = 0;
  std::size_t bytes_ = 0;
  std::map<std::uint32_t, packet, std::less<>, cached_allocator<std::pair<const std::uint32_t, packet>>> early_;
};

}  // namespace cofab::detail::protocol
