#pragma once

#include <deque>
#include <functional>

#include <cofab/error.hpp>
#include <cofab/session.hpp>

#include "mesh/byte_run.hpp"

namespace cofab::detail {

/// The sending side of a relay, towards one member. It writes pieces into the places that the member has offered, each
/// with its notice. Once it has been destroyed, the fabric holds none of them.
class forwarding {
 public:
  /// `on_written` is called from the loop as each piece ends, and may destroy this.
  forwarding(session lane, const byte_run& memory, std::uint64_t epoch, std::size_t piece_size,
             std::function<void()> on_written);
  forwarding(const forwarding&) = delete;
  forwarding& operator=(const forwarding&) = delete;
  ~forwarding() { withdraw(); }

  /// Throws protocol::violation.
  void on_place(const remote_region& offered);
  /// Starts what it can of the first `available` bytes.
  void send(std::size_t available);

  [[nodiscard]] bool finished() const noexcept { return sent_ == memory_.size() && pieces_.empty() && !failure_; }
  /// After one, nothing more is sent.
  [[nodiscard]] std::error_code failure() const noexcept { return failure_; }
  /// Whether that comes from the member's end or its giving up, whose cause the mesh is about to hear.
  [[nodiscard]] bool was_turned_away() const noexcept { return failure_ == errc::access_denied || !lane_.is_open(); }

 private:
  /// Its handler shares it.
  struct piece {
    forwarding* of = nullptr;  // Null once it is withdrawn.
    asio::cancellation_signal stop;
  };
  struct piece_handler;

  void start_piece(std::size_t end);
  void on_piece_ended(const piece& ended, std::error_code result);
  void withdraw() noexcept;

  session lane_;
  const byte_run& memory_;
  std::uint64_t epoch_;
  std::size_t piece_size_;
  std::function<void()> on_written_;
  std::deque<remote_region> places_;  // What is left of them.
  std::deque<std::shared_ptr<piece>> pieces_;
  std::size_t offered_ = 0;
  std::size_t sent_ = 0;
  std::error_code failure_;
};

}  // namespace cofab::detail
