#pragma once

#include <cofab/rpc/reader.hpp>

namespace cofab::rpc {

/// What a client and a channel have in common, and either converts to: a shared, nullable handle that stays on its
/// runtime's thread.
class caller {
  template <class T>
  using argument_type = std::type_identity_t<detail::or_nothing<T>>;

 public:
  using executor_type = asio::io_context::executor_type;

  caller() = default;

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(owner()); }

  /// Calls a handler, by its name or its declaration. The name and the argument are copied before this returns.
  /// `Result` may be void, which ignores what the handler returned. Once the call has completed, for any reason, the
  /// server no longer touches what it lent.
  ///
  /// Completes with `(std::exception_ptr, Result)`; a failure is a cofab::error, and an rpc::status if the handler
  /// threw. Terminal and partial cancellation end it at once and cancel the handler, which may have run already. With a
  /// loan they wait for the server's word; terminal cancellation for `cancel_grace`, and then takes the memory back by
  /// itself.
  template <class Result = payload, class Argument, detail::completion_token Token = detail::default_token>
  auto async_call(std::string_view name, const Argument& argument, Token&& token = {}) const {
    return start<detail::typed_call<Result>, Token>(token, encode(detail::request(name), argument));
  }
  template <class Result = payload, class Argument, class Token = detail::default_token>
  auto async_call(std::string_view name, const Argument& argument, call_options options, Token&& token = {}) const {
    return start<detail::typed_call<Result>, Token>(token, encode({owner(), name, std::move(options)}, argument));
  }
  template <class Argument, class Result, detail::completion_token Token = detail::default_token>
  auto async_call(const method<Argument, Result>& which, const argument_type<Argument>& argument,
                  Token&& token = {}) const {
    return start<detail::typed_call<Result>, Token>(token, encode(detail::request(which.name), argument, which));
  }
  template <class Argument, class Result, class Token = detail::default_token>
  auto async_call(const method<Argument, Result>& which, const argument_type<Argument>& argument, call_options options,
                  Token&& token = {}) const {
    return start<detail::typed_call<Result>, Token>(token,
                                                    encode({owner(), which.name, std::move(options)}, argument, which));
  }

  /// As `async_call`, but completes with `(rpc::result<Result>)`, and so throws nothing for a failure.
  template <class Result = payload, class Argument, detail::completion_token Token = detail::default_token>
  auto async_try_call(std::string_view name, const Argument& argument, Token&& token = {}) const {
    return start<detail::tried_call<Result>, Token>(token, encode(detail::request(name), argument));
  }
  template <class Result = payload, class Argument, class Token = detail::default_token>
  auto async_try_call(std::string_view name, const Argument& argument, call_options options, Token&& token = {}) const {
    return start<detail::tried_call<Result>, Token>(token, encode({owner(), name, std::move(options)}, argument));
  }
  template <class Argument, class Result, detail::completion_token Token = detail::default_token>
  auto async_try_call(const method<Argument, Result>& which, const argument_type<Argument>& argument,
                      Token&& token = {}) const {
    return start<detail::tried_call<Result>, Token>(token, encode(detail::request(which.name), argument, which));
  }
  template <class Argument, class Result, class Token = detail::default_token>
  auto async_try_call(const method<Argument, Result>& which, const argument_type<Argument>& argument,
                      call_options options, Token&& token = {}) const {
    return start<detail::tried_call<Result>, Token>(token,
                                                    encode({owner(), which.name, std::move(options)}, argument, which));
  }

  /// Starts a call whose handler yields items. Its failures come from the reader.
  template <class Item, class Result = payload, class Argument>
  [[nodiscard]] reader<Item, Result> open_stream(std::string_view name, const Argument& argument,
                                                 call_options options = {}) const {
    return reader<Item, Result>(detail::open_stream(core_, encode({owner(), name, std::move(options)}, argument)));
  }
  template <class Argument, class Result, class Item>
  [[nodiscard]] reader<Item, Result> open_stream(const method<Argument, Result, Item>& which,
                                                 const argument_type<Argument>& argument,
                                                 call_options options = {}) const {
    return reader<Item, Result>(
        detail::open_stream(core_, encode({owner(), which.name, std::move(options)}, argument, which)));
  }

  /// By name. Past 256 names, the rest count together as "(other)".
  [[nodiscard]] std::vector<method_stats> stats() const;

 private:
  friend class channel;
  friend class client;

  explicit caller(detail::handle core) noexcept : core_(std::move(core)) {}
  [[nodiscard]] detail::counted& core() const { return core_.checked("rpc::client or channel"); }
  [[nodiscard]] detail::loop& owner() const { return core().owner(); }

  template <class Argument>
  static detail::request encode(detail::request&& made, const Argument& argument) {
    codec<Argument>::encode(argument, made.message);
    return std::move(made);
  }
  template <class Given, class Argument, class Result, class Item>
  static detail::request encode(detail::request&& made, const Given& argument,
                                const method<Argument, Result, Item>& which) {
    made.declared = &detail::signature_of<Argument, Result, Item>();
    made.repeats = which.repeats;
    return encode(std::move(made), argument);
  }

  template <class State, class Token>
  auto start(Token& token, detail::request&& made) const {
    return detail::initiate<State, Token>(owner(), token, core_, std::move(made));
  }

  detail::handle core_;
};

}  // namespace cofab::rpc
