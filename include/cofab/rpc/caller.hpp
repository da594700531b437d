#pragma once

#include <cofab/rpc/reader.hpp>

namespace cofab::rpc {

/// What a client and a channel have in common, and either converts to: a shared, nullable handle that stays on its
/// runtime's thread.
class caller {
 public:
  using executor_type = asio::io_context::executor_type;

  caller() = default;

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(core_, "rpc::client or channel"); }

  /// Calls a handler, by its name or its declaration. The name and the argument are copied before this returns.
  /// `Result` may be void, which ignores what the handler returned. If the two ends' types differ, the call fails with
  /// errc::invalid_encoding, and does not run. Once the call has completed, for any reason, the server no longer
  /// touches what it lent.
  ///
  /// Completes with `(std::exception_ptr, Result)`; a failure is a cofab::error, and an rpc::status if the handler
  /// threw. Terminal and partial cancellation end it at once and cancel the handler, which may have run already. With a
  /// loan they wait for the server's word; terminal cancellation for `cancel_grace`, and then takes the memory back by
  /// itself.
  template <class Result = payload, class Given, detail::completion_token Token = detail::default_token>
  auto async_call(std::string_view name, Given&& argument, Token&& token = {}) const {
    return start<detail::typed_call<Result>, Given, Token>(token, encode<Result>(detail::request(name), argument));
  }
  /// As above, with a loan, metadata, a deadline or a key.
  template <class Result = payload, class Given, class Token = detail::default_token>
  auto async_call(std::string_view name, Given&& argument, call_options options, Token&& token = {}) const {
    return start<detail::typed_call<Result>, Given, Token>(
        token, encode<Result>({owner(), name, std::move(options)}, argument));
  }
  /// As above, by a declaration.
  template <class Argument, class Result, detail::argument_for<Argument> Given = detail::or_nothing<Argument>,
            detail::completion_token Token = detail::default_token>
  auto async_call(const method<Argument, Result>& which, Given&& argument, Token&& token = {}) const {
    return start<detail::typed_call<Result>, Given, Token>(token, encode(detail::request(which.name), argument, which));
  }
  /// As above, by a declaration and with options.
  template <class Argument, class Result, detail::argument_for<Argument> Given = detail::or_nothing<Argument>,
            class Token = detail::default_token>
  auto async_call(const method<Argument, Result>& which, Given&& argument, call_options options,
                  Token&& token = {}) const {
    return start<detail::typed_call<Result>, Given, Token>(
        token, encode({owner(), which.name, std::move(options)}, argument, which));
  }

  /// As `async_call`, but completes with `(rpc::result<Result>)`, and so throws nothing for a failure.
  template <class Result = payload, class Given, detail::completion_token Token = detail::default_token>
  auto async_try_call(std::string_view name, Given&& argument, Token&& token = {}) const {
    return start<detail::tried_call<Result>, Given, Token>(token, encode<Result>(detail::request(name), argument));
  }
  /// As above, with a loan, metadata, a deadline or a key.
  template <class Result = payload, class Given, class Token = detail::default_token>
  auto async_try_call(std::string_view name, Given&& argument, call_options options, Token&& token = {}) const {
    return start<detail::tried_call<Result>, Given, Token>(
        token, encode<Result>({owner(), name, std::move(options)}, argument));
  }
  /// As above, by a declaration.
  template <class Argument, class Result, detail::argument_for<Argument> Given = detail::or_nothing<Argument>,
            detail::completion_token Token = detail::default_token>
  auto async_try_call(const method<Argument, Result>& which, Given&& argument, Token&& token = {}) const {
    return start<detail::tried_call<Result>, Given, Token>(token, encode(detail::request(which.name), argument, which));
  }
  /// As above, by a declaration and with options.
  template <class Argument, class Result, detail::argument_for<Argument> Given = detail::or_nothing<Argument>,
            class Token = detail::default_token>
  auto async_try_call(const method<Argument, Result>& which, Given&& argument, call_options options,
                      Token&& token = {}) const {
    return start<detail::tried_call<Result>, Given, Token>(
        token, encode({owner(), which.name, std::move(options)}, argument, which));
  }

  /// Starts a call whose handler yields items. Its failures come from the reader.
  template <class Item, class Result = payload, class Given>
  [[nodiscard]] reader<Item, Result> open_stream(std::string_view name, Given&& argument,
                                                 call_options options = {}) const {
    return reader<Item, Result>(
        detail::open_stream(core_, encode<Result, Item>({owner(), name, std::move(options)}, argument)));
  }
  /// As above, by a declaration.
  template <class Argument, class Result, class Item,
            detail::argument_for<Argument> Given = detail::or_nothing<Argument>>
  [[nodiscard]] reader<Item, Result> open_stream(const method<Argument, Result, Item>& which, Given&& argument,
                                                 call_options options = {}) const {
    return reader<Item, Result>(
        detail::open_stream(core_, encode({owner(), which.name, std::move(options)}, argument, which)));
  }

  /// Each method's calls, errors and latencies, by name. Past 256 names, the rest count together as "(other)".
  [[nodiscard]] std::vector<method_stats> stats() const;

 private:
  friend class channel;
  friend class client;

  explicit caller(detail::handle core) noexcept : core_(std::move(core)) {}
  [[nodiscard]] detail::counted& core() const { return core_.checked("rpc::client or channel"); }
  [[nodiscard]] detail::loop& owner() const { return core().owner(); }

  template <class Result, class Item = payload, class Given>
  static detail::request encode(detail::request&& made, Given& argument) {
    made.types = detail::inferred_signature<detail::sent_type<Given>, Result, Item>();
    codec<detail::sent_type<Given>>::encode(detail::as_sent(argument), made.message);
    return std::move(made);
  }
  template <class Given, class Argument, class Result, class Item>
  static detail::request encode(detail::request&& made, Given& argument, const method<Argument, Result, Item>& which) {
    using declared = detail::or_nothing<Argument>;
    made.types = detail::declared_signature<Argument, Result, Item>();
    if constexpr (std::is_void_v<Result>) made.types.result = nullptr;
    made.repeats = which.repeats;
    if constexpr (detail::text_like<declared> && std::is_array_v<Given>) {
      codec<std::string_view>::encode(detail::as_sent(argument), made.message);
    } else {
      codec<declared>::encode(static_cast<const declared&>(argument), made.message);
    }
    return std::move(made);
  }

  template <class State, class Given, class Token>
  auto start(Token& token, detail::request&& made) const {
    const auto begin = [&] { return detail::initiate<State, Token>(owner(), token, core_, std::move(made)); };
    detail::refuse_temporary<Given, decltype(begin())>();
    return begin();
  }

  detail::handle core_;
};

}  // namespace cofab::rpc
