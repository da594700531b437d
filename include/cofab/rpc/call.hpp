#pragma once

#include <functional>

#include <cofab/detail/rpc_signature.hpp>
#include <cofab/rpc/call_options.hpp>
#include <cofab/session.hpp>

namespace cofab::rpc {

/// One entry of a handler's batch: `local.size()` bytes move to or from lent piece number `piece`, at `offset` in it.
struct transfer {
  transfer() = default;
  /// Pairs local memory with a place in the loan.
  transfer(region here, std::size_t number, std::size_t at = 0) noexcept
      : local(std::move(here)), piece(number), offset(at) {}

  region local;            ///< The handler's own memory.
  std::size_t piece = 0;   ///< Counted from 0.
  std::size_t offset = 0;  ///< In bytes.
};

namespace detail {

template <class Base, class Handler, class Result, class... Parameters>
class typed_handler;

struct loan_operation : operation {
  loan_operation(handle of, direction which, std::vector<transfer> batch) noexcept
      : call(std::move(of)), entries(std::move(batch)), way(which) {}
  void start() noexcept;

  handle call;
  std::vector<transfer> entries;
  std::size_t next_entry = 0;
  asio::cancellation_signal portion;
  direction way;
  bool stopped = false;
};

/// An item's message up to its bytes. Throws an rpc::status if the call takes none of that description.
output begin_item(const handle& call, const description& item);

struct yield_operation : operation {
  yield_operation(handle of, output encoded, std::span<const std::byte> more) noexcept
      : call(std::move(of)), message(std::move(encoded)), view(more) {}
  void start() noexcept;

  handle call;
  output message;
  std::span<const std::byte> view;  // Follows `message`.
};

class server_core;

/// Its timer never expires. It keeps `io_context::run` going, and hears when the io_context goes.
struct draining_operation : operation, timer {
  draining_operation(loop& on, std::shared_ptr<server_core> of) noexcept : timer(on), server(std::move(of)) {}
  ~draining_operation() override { stop(); }
  void start() noexcept;
  void end(std::error_code outcome) noexcept;
  void on_expiry() override { end(cancelled()); }
  void on_abandoned() override { end(cancelled()); }

  std::shared_ptr<server_core> server;  // No handle, so it does not keep the server open. Null if that has gone.
};

}  // namespace detail

/// A handler's view of its call: a shared handle that stays on its runtime's thread. The lent memory is reached
/// through it, so the server knows when that is no longer being touched.
class call {
 public:
  /// The caller's session, for its address, its statistics and its free lane.
  [[nodiscard]] session peer() const;

  /// When the caller gives up, on this runtime's clock. The handler is cancelled then.
  [[nodiscard]] std::optional<std::chrono::steady_clock::time_point> deadline() const;
  /// What the caller gave, after any hook.
  [[nodiscard]] const rpc::metadata& metadata() const;
  /// The deadline and the metadata, for a call to the next hop.
  [[nodiscard]] call_options onward() const;

  /// Whether the server is draining or has closed. A handler that could go on for long should then return.
  [[nodiscard]] bool draining() const;
  /// Waits until that is so, for a handler that has nothing else to wake it.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once.
  template <class Token = detail::default_token>
  auto async_wait_draining(Token&& token = {}) const {
    detail::loop& owner = state_.checked("rpc::call").owner();
    return detail::initiate<detail::draining_operation, Token>(owner, token, std::ref(owner), server());
  }

  /// Sends an item to a caller that used `open_stream`, and waits if that is slow to read. The caller gets it after the
  /// writes that have completed. A `std::string_view` or `std::span<const std::byte>` must stay valid until completion,
  /// and anything else is copied before this returns.
  ///
  /// Completes with `(std::error_code)`: asio::error::operation_aborted once the call has been cancelled. Cancelling
  /// withdraws the item, as it does a message. Throws an rpc::status, with errc::invalid_argument if the call is not a
  /// stream or was declared with another item, and with errc::invalid_encoding if the caller reads another.
  template <class Given, class Token = detail::default_token>
  auto async_yield(Given&& item, Token&& token = {}) const {
    using sent = detail::sent_type<Given>;
    output message = detail::begin_item(state_, detail::description_of<sent>());
    std::span<const std::byte> view;
    if constexpr (std::same_as<std::remove_cvref_t<Given>, std::string_view> ||
                  std::same_as<sent, std::span<const std::byte>>) {
      view = std::as_bytes(std::span(item));
    } else {
      codec<sent>::encode(detail::as_sent(item), message);
    }
    const auto begin = [&] {
      return detail::initiate<detail::yield_operation, Token>(state_.checked("rpc::call").owner(), token, state_,
                                                              std::move(message), view);
    };
    detail::refuse_temporary<Given, decltype(begin())>();
    return begin();
  }

  /// How many pieces the caller lent.
  [[nodiscard]] std::size_t pieces() const;
  /// In bytes. Throws errc::out_of_range.
  [[nodiscard]] std::size_t piece_size(std::size_t piece) const;

  /// Writes every entry into the caller's memory, in no particular order. Success means that they have landed.
  ///
  /// Completes with `(std::error_code)`: asio::error::operation_aborted once the call has been cancelled or its handler
  /// has returned. Any cancellation stops it within `cancel_grace`, and never closes the session.
  template <class Token = detail::default_token>
  auto async_write_batch(std::vector<transfer> batch, Token&& token = {}) const {
    return start<Token>(token, detail::direction::write, std::move(batch));
  }

  /// Reads every entry from the caller's memory; otherwise as `async_write_batch`.
  template <class Token = detail::default_token>
  auto async_read_batch(std::vector<transfer> batch, Token&& token = {}) const {
    return start<Token>(token, detail::direction::read, std::move(batch));
  }

  /// Writes `from.size()` bytes at `offset` in a piece; otherwise as `async_write_batch`.
  template <class Token = detail::default_token>
  auto async_write(region from, std::size_t piece, std::size_t offset, Token&& token = {}) const {
    return start<Token>(token, detail::direction::write, {transfer(std::move(from), piece, offset)});
  }

  /// Reads `to.size()` bytes from `offset` in a piece; otherwise as `async_write_batch`.
  template <class Token = detail::default_token>
  auto async_read(std::size_t piece, std::size_t offset, region to, Token&& token = {}) const {
    return start<Token>(token, detail::direction::read, {transfer(std::move(to), piece, offset)});
  }

 private:
  template <class, class, class, class...>
  friend class detail::typed_handler;
  explicit call(detail::handle state) noexcept : state_(std::move(state)) {}
  [[nodiscard]] std::shared_ptr<detail::server_core> server() const;

  template <class Token>
  auto start(Token& token, detail::direction way, std::vector<transfer> batch) const {
    return detail::initiate<detail::loan_operation, Token>(state_.checked("rpc::call").owner(), token, state_, way,
                                                           std::move(batch));
  }

  detail::handle state_;
};

}  // namespace cofab::rpc
