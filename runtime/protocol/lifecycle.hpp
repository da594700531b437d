#pragma once

#include <cassert>

#include <cofab/detail/operation.hpp>
#include <cofab/error.hpp>

#include "protocol/close_sequence.hpp"

namespace cofab::detail::protocol {

enum class role : std::uint8_t { dialler, acceptor };

/// A session's life. States only ever go down this list.
class lifecycle {
 public:
  enum class state : std::uint8_t {
    connecting,  ///< The dialler awaits the connection manager.
    greeting,    ///< Awaits the peer's hello.
    moving,      ///< Awaits the peer's word on a ring, or on numbering frames.
    open,
    peer_closing,  ///< The peer has declined a message, and may still send its own.
    peer_closed,   ///< The peer sends no more messages.
    closing,       ///< This side has been closed, and finishes what it had started.
    ended,
  };

  /// What the end means for whom.
  struct ending {
    std::error_code pending;  // For operations that have not completed.
    bool orderly;             // All that this side sent was delivered.
    bool lost;                // An open session ended by a failure.
  };

  explicit lifecycle(role side) noexcept : now_(side == role::dialler ? state::connecting : state::greeting) {}

  [[nodiscard]] state now() const noexcept { return now_; }
  [[nodiscard]] bool is(state which) const noexcept { return now_ == which; }
  [[nodiscard]] bool opening() const noexcept { return now_ < state::open; }
  /// Whether the stages of the close are being announced.
  [[nodiscard]] bool winding_up() const noexcept { return is(state::peer_closed) || is(state::closing); }
  [[nodiscard]] bool peer_finished() const noexcept { return stages_.peer_finished(); }
  [[nodiscard]] bool delivered() const noexcept { return stages_.delivered(); }
  [[nodiscard]] bool may_disconnect() const noexcept { return stages_.may_disconnect(); }
  /// What a new operation ends with; no error while the session is open.
  [[nodiscard]] std::error_code refusal() const noexcept { return refusal_; }
  /// What a close ends with, once the session has ended.
  [[nodiscard]] std::error_code close_result() const noexcept { return close_result_; }

  /// Throws a violation unless a record for the state `wanted` may come now. Those for `open` may come later too.
  void expect(state wanted) const {
    if (wanted == state::open ? !opening() : is(wanted)) return;
    refuse("its hello is not its first record or not its only one, or it moved out of turn");
  }

  /// Takes one of the steps that lead to `open`.
  void advance(state next) noexcept {
    assert(now_ < next && next <= state::open);
    now_ = next;
  }

  /// These three return whether new operations were accepted until now.
  bool peer_declined() noexcept { return enter(state::peer_closing, end_of_session()); }
  bool heard_stage(std::uint64_t stage) {
    stages_.heard(stage);
    return enter(state::peer_closed, end_of_session());
  }
  bool close() noexcept {
    if (is(state::ended)) refusal_ = errc::closed;
    return enter(state::closing, errc::closed);
  }

  /// The next stage to announce, if one is due. `drained` says that this side has nothing more to send.
  std::optional<std::uint8_t> next_stage(bool drained) noexcept {
    return winding_up() ? stages_.next(drained || peer_finished()) : std::nullopt;
  }

  /// `cause` is errc::closed if this side chose to end it.
  ending end(std::error_code cause) noexcept {
    assert(!is(state::ended));
    const bool by_us = cause == errc::closed;
    const bool violated = cause == errc::protocol_violation;
    const bool orderly = stages_.delivered() && !violated;
    const ending result{peer_finished() && !by_us && !violated ? end_of_session() : cause, orderly,
                        !opening() && !orderly && !by_us};
    assert(result.pending);
    if (!orderly) close_result_ = cause;
    if (!winding_up()) refusal_ = result.pending;
    now_ = state::ended;
    return result;
  }

 private:
  bool enter(state next, std::error_code refusal) noexcept {
    assert(!opening());
    if (now_ >= next) return false;
    refusal_ = refusal;
    return std::exchange(now_, next) == state::open;
  }

  state now_;
  close_sequence stages_;
  std::error_code refusal_;
  std::error_code close_result_;
};

}  // namespace cofab::detail::protocol
