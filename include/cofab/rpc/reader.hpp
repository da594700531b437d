#pragma once

#include <cofab/detail/rpc_client.hpp>

namespace cofab::rpc {

/// The caller's end of a stream: a shared, nullable handle that stays on its runtime's thread. Dropping the last one
/// stops the call, and takes back its loan at once.
template <class Item, class Result = payload>
class reader {
  static_assert(!std::ranges::view<Item> && !std::ranges::view<Result>,
                "an item or result must own its bytes: use rpc::payload, a string or a vector");

 public:
  using executor_type = asio::io_context::executor_type;

  reader() = default;

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(core_, "rpc::reader"); }

  /// The next item, or nothing once the handler has returned. A failure comes after the items that were sent before it.
  ///
  /// Completes with `(std::exception_ptr, std::optional<Item>)`. Cancelling ends the wait at once and loses nothing,
  /// even under `||`; except that terminal cancellation stops a stream that lends memory, as `async_close` does.
  template <class Token = detail::default_token>
  auto async_next(Token&& token = {}) const {
    return detail::initiate<detail::typed_next<Item>, Token>(owner(), token, core_, false);
  }

  /// Cancels the handler if it has not returned, and drops the unread items. The loan is back within `cancel_grace`.
  ///
  /// Completes with `(std::error_code)`, which is success. Cancelling does nothing.
  template <class Token = detail::default_token>
  auto async_close(Token&& token = {}) const {
    return detail::initiate<detail::next_operation, Token>(owner(), token, core_, true);
  }

  /// What the handler returned. Throws the call's failure, or errc::invalid_argument if it has not ended.
  [[nodiscard]] Result result() const {
    const payload& returned = detail::stream_result(core_);
    if constexpr (std::same_as<Result, payload>) {
      return returned;
    } else if constexpr (!std::is_void_v<Result>) {
      return codec<Result>::decode(returned.bytes());
    }
  }

  /// Success, until the call has failed.
  [[nodiscard]] rpc::outcome outcome() const { return detail::stream_outcome(core_); }

 private:
  friend class caller;
  explicit reader(detail::handle stream) noexcept : core_(std::move(stream)) {}
  [[nodiscard]] detail::loop& owner() const { return core_.checked("rpc::reader").owner(); }

  detail::handle core_;
};

}  // namespace cofab::rpc
