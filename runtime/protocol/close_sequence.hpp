#pragma once

#include <optional>

#include "protocol/bytes.hpp"

namespace cofab::detail::protocol {

/// The orderly close. Each side goes through three stages and announces each:
///
///   1. I send no more messages.
///   2. I have seen your 1, and so everything you sent.
///   3. I have seen your 2.
///
/// A side that hears 3 knows that nothing it sent is still needed, and disconnects. Disconnecting any sooner could
/// destroy frames on their way.
class close_sequence {
 public:
  void heard(std::uint64_t stage) {
    if (stage != heard_ + 1U || stage > 3 || stage > said_ + 1U) throw violation("it closed out of turn");
    ++heard_;
  }

  /// The next stage to announce, if one is due. `drained` says that this side has nothing more to send.
  std::optional<std::uint8_t> next(bool drained) noexcept {
    const bool due = said_ == 0 ? drained : said_ < 3 && heard_ >= said_;
    return due ? std::optional(++said_) : std::nullopt;
  }

  [[nodiscard]] bool peer_finished() const noexcept { return heard_ >= 1; }
  [[nodiscard]] bool delivered() const noexcept { return heard_ >= 2; }
  [[nodiscard]] bool may_disconnect() const noexcept { return heard_ >= 3; }

 private:
  std::uint8_t said_ = 0;
  std::uint8_t heard_ = 0;
};

}  // namespace cofab::detail::protocol
