#pragma once

#include "protocol/lifecycle.hpp"

namespace cofab::detail::protocol {

/// A rail's life at one end, from the time its link exists.
///
/// Nobody posts on a rail until the peer has announced it on the frame link. So whatever the peer said before that,
/// such as recalling a loan, has been heard. The acceptor announces second, once the dialler has also spoken on the
/// rail, as iWARP requires. On a proving rail the dialler, too, waits until its peer has spoken there.
class rail_life {
 public:
  enum class state : std::uint8_t { opening, open, broken };

  explicit rail_life(role side, bool proving = false) noexcept
      : answers_(side == role::acceptor), spoken_to_(!answers_ && !proving) {}

  [[nodiscard]] state now() const noexcept {
    return broken_ ? state::broken : announced_ && heard_ ? state::open : state::opening;
  }
  /// Whether the peer may be posting on it.
  [[nodiscard]] bool announced() const noexcept { return announced_; }

  /// How many steps of its opening it has taken.
  [[nodiscard]] unsigned steps() const noexcept {
    return unsigned{spoken_to_} + unsigned{announced_} + unsigned{heard_};
  }

  void peer_spoke() noexcept { spoken_to_ = true; }
  void heard_announcement() {
    if (std::exchange(heard_, true)) refuse("it announced a rail twice");
  }
  void broke() noexcept { broken_ = true; }

  /// True once: this end is to announce the rail now.
  [[nodiscard]] bool take_announcement() noexcept {
    if (announced_ || broken_ || !spoken_to_ || (answers_ && !heard_)) return false;
    return announced_ = true;
  }

 private:
  bool answers_;
  bool spoken_to_;  // Or it need not be.
  bool announced_ = false;
  bool heard_ = false;
  bool broken_ = false;
};

}  // namespace cofab::detail::protocol
