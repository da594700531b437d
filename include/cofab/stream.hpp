#pragma once

#include <cofab/detail/stream_operations.hpp>
#include <cofab/session.hpp>

namespace cofab {

/// One lane of a session as a stream of bytes, for `asio::async_read`, `asio::async_write` and `asio::ssl::stream`.
/// The bytes travel as messages, of which an empty one is the end. It is a shared, nullable handle that stays on its
/// runtime's thread.
class stream {
 public:
  using executor_type = asio::io_context::executor_type;
  /// For `asio::ssl::stream`, which encrypts this stream alone, and not remote reads or writes.
  using lowest_layer_type = stream;

  stream() = default;
  /// Takes over the lane that `over` is on. Throws errc::null_handle.
  explicit stream(const session& over);

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(core_, "stream"); }
  /// The stream itself.
  [[nodiscard]] stream& lowest_layer() noexcept { return *this; }
  /// As above.
  [[nodiscard]] const stream& lowest_layer() const noexcept { return *this; }

  /// Reads at least one byte. One read may be pending at a time; a second gets asio::error::in_progress.
  ///
  /// Completes with `(std::error_code, std::size_t)`: asio::error::eof after the peer's `shutdown_send` or orderly
  /// close. Cancelling ends it at once and loses nothing.
  template <class MutableBufferSequence, class Token = detail::default_token>
    requires asio::is_mutable_buffer_sequence<MutableBufferSequence>::value
  auto async_read_some(const MutableBufferSequence& buffers, Token&& token = {}) const {
    return detail::initiate<detail::stream_operation, Token>(owner(), token, core_, detail::buffer_list(buffers), true);
  }

  /// Writes at least one byte, and waits only while the peer's window is full.
  ///
  /// Completes with `(std::error_code, std::size_t)`: asio::error::broken_pipe after `shutdown_send` or the peer's
  /// close. Cancelling ends it at once, with nothing written.
  template <class ConstBufferSequence, class Token = detail::default_token>
    requires asio::is_const_buffer_sequence<ConstBufferSequence>::value
  auto async_write_some(const ConstBufferSequence& buffers, Token&& token = {}) const {
    return detail::initiate<detail::stream_operation, Token>(owner(), token, core_, detail::buffer_list(buffers),
                                                             false);
  }

  /// The peer reads asio::error::eof after the writes that have been started. It can go on writing.
  void shutdown_send() const;

  /// The session, to close it or to move memory beside the stream.
  [[nodiscard]] session peer() const;

 private:
  [[nodiscard]] detail::loop& owner() const { return core_.checked("stream").owner(); }

  detail::handle core_;
};

}  // namespace cofab
