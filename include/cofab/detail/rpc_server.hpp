// Joins a typed handler to the compiled server.
#pragma once

#include <functional>

#include <cofab/rpc/call.hpp>

namespace cofab::rpc::detail {

/// The part of a call that its handler's types bear on.
struct invocation : counted {
  using counted::counted;

  std::span<const std::byte> argument;
  output reply;
  bool decoded = false;  // Until then, an exception is the argument's fault.
};

class procedure {
 public:
  virtual ~procedure() = default;
  virtual asio::awaitable<void> run(invocation& current) = 0;

  signature types;
  std::optional<std::size_t> result_size;  // If its type fixes it.
};

template <class Declared, class Actual>
concept interchangeable = std::same_as<Declared, Actual> || (just_bytes<Declared> && just_bytes<Actual>);

template <class Handler, class Function>
class typed_procedure : public procedure {
  static_assert(sizeof(Handler) == 0, "a handler must be a coroutine that returns asio::awaitable");
};

template <class Handler, class Result, class... Parameters>
class typed_procedure<Handler, std::function<asio::awaitable<Result>(Parameters...)>> final : public procedure {
  static_assert((0 + ... + !std::same_as<std::decay_t<Parameters>, call>) <= 1,
                "a handler takes one argument at most, besides an rpc::call");

 public:
  explicit typed_procedure(Handler handler) : handler_(std::move(handler)) {
    (describe_parameter<std::decay_t<Parameters>>(), ...);
    types.result = typed_description<Result>();
    if constexpr (std::is_void_v<Result>) {
      result_size = 0;
    } else if constexpr (fixed_size<Result>) {
      result_size = encoded_size<Result>;
    }
  }

  template <class Argument, class Returned, class Item>
  void declare() {
    static_assert(((std::same_as<std::decay_t<Parameters>, call> ||
                    interchangeable<or_nothing<Argument>, std::decay_t<Parameters>>) &&
                   ...),
                  "the handler's argument is not the one that the method declares");
    static_assert(interchangeable<or_nothing<Returned>, or_nothing<Result>>,
                  "the handler's result is not the one that the method declares");
    types = declared_signature<Argument, Returned, Item>();
  }

  asio::awaitable<void> run(invocation& current) override {
    std::tuple<std::decay_t<Parameters>...> values(parameter<std::decay_t<Parameters>>(current)...);
    current.decoded = true;
    asio::awaitable<Result> running =
        std::apply([this](auto&... value) { return handler_(std::forward<Parameters>(value)...); }, values);
    if (!running.valid()) throw error(errc::null_handle, "it returned an awaitable that holds no coroutine");
    if constexpr (std::is_void_v<Result>) {
      co_await std::move(running);
    } else {
      const Result result = co_await std::move(running);
      codec<Result>::encode(result, current.reply);
    }
  }

 private:
  template <class T>
  void describe_parameter() {
    if constexpr (!std::same_as<T, call>) types.argument = typed_description<T>();
  }

  template <class T>
  static T parameter(invocation& current) {
    if constexpr (std::same_as<T, call>) {
      return call(handle(&current));
    } else {
      return codec<T>::decode(current.argument);
    }
  }

  Handler handler_;
};

struct drain_operation : operation {
  explicit drain_operation(handle of) noexcept : server(std::move(of)) {}
  void start() noexcept;

  handle server;
  asio::cancellation_slot awaited_in;  // Tells whether one of the server's own handlers awaits it.
  bool for_handler = false;            // One does, or one of its group's.
};

}  // namespace cofab::rpc::detail
