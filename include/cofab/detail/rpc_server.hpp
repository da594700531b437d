// Joins a typed handler to the compiled server.
#pragma once

#include <functional>

#include <cofab/rpc/call.hpp>

namespace cofab::detail {
class hosted_chain;
class promise_base;
}  // namespace cofab::detail

namespace cofab::rpc::detail {

/// The part of a call that its handler's types bear on.
struct call_bytes {
  std::span<const std::byte> argument;
  output reply;
  bool decoded = false;  // Until then, an exception is the argument's fault.
};

/// The same, in a call that an `rpc::call` can refer to.
struct invocation : counted, call_bytes {
  using counted::counted;
};

class procedure {
 public:
  enum class form : std::uint8_t { function, task, awaitable };

  explicit procedure(form which) noexcept : shape(which) {}
  virtual ~procedure() = default;

  const form shape;  // Tells which of the next three it is.
  bool takes_call = false;
  signature types;
  std::optional<std::size_t> result_size;  // If its type fixes it.
};

struct function_procedure : procedure {
  function_procedure() noexcept : procedure(form::function) {}
  /// `current` is an invocation if it `takes_call`.
  virtual void run(call_bytes& current) = 0;
};

struct task_procedure : procedure {
  task_procedure() noexcept : procedure(form::task) {}
  virtual void run(invocation& current, hosted_chain& chain) = 0;
};

struct awaitable_procedure : procedure {
  awaitable_procedure() noexcept : procedure(form::awaitable) {}
  virtual asio::awaitable<void> run(invocation& current) = 0;
};

template <class Declared, class Actual>
concept interchangeable = std::same_as<Declared, Actual> || (just_bytes<Declared> && just_bytes<Actual>);

/// What the three forms do alike with a handler's types.
template <class Base, class Handler, class Result, class... Parameters>
class typed_handler : public Base {
  static_assert((0 + ... + !std::same_as<std::decay_t<Parameters>, call>) <= 1,
                "a handler takes one argument at most, besides an rpc::call");

 public:
  explicit typed_handler(Handler handler) : handler_(std::move(handler)) {
    (describe_parameter<std::decay_t<Parameters>>(), ...);
    this->types.result = typed_description<Result>();
    if constexpr (std::is_void_v<Result>) {
      this->result_size = 0;
    } else if constexpr (fixed_size<Result>) {
      this->result_size = encoded_size<Result>;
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
    this->types = declared_signature<Argument, Returned, Item>();
  }

 protected:
  /// They must outlive the result, which may be a view of one.
  using values = std::tuple<std::decay_t<Parameters>...>;

  static values decode([[maybe_unused]] call_bytes& current) {
    return values(parameter<std::decay_t<Parameters>>(current)...);
  }

  decltype(auto) invoke(call_bytes& current, values& given) {
    current.decoded = true;
    const auto forward = [this](auto&... value) -> decltype(auto) {
      return handler_(std::forward<Parameters>(value)...);
    };
    return std::apply(forward, given);
  }

 private:
  template <class T>
  void describe_parameter() {
    if constexpr (std::same_as<T, call>) {
      this->takes_call = true;
    } else {
      this->types.argument = typed_description<T>();
    }
  }

  template <class T>
  static T parameter(call_bytes& current) {
    if constexpr (std::same_as<T, call>) {
      return call(handle(&static_cast<invocation&>(current)));
    } else {
      return codec<T>::decode(current.argument);
    }
  }

  Handler handler_;
};

template <class Handler, class Function>
class typed_procedure;

template <class Handler, class Result, class... Parameters>
class typed_procedure<Handler, std::function<Result(Parameters...)>> final
    : public typed_handler<function_procedure, Handler, std::remove_cvref_t<Result>, Parameters...> {
  static_assert(
      !requires { typename Result::promise_type; } && !requires { typename Result::executor_type; },
      "a handler returns its result, an asio::awaitable or a cofab::task");
  static_assert(
      !requires { &Result::await_resume; },
      "the handler returns an operation that nothing awaits: make it a cofab::task, and write `co_return co_await`");

 public:
  using typed_procedure::typed_handler::typed_handler;

  void run(call_bytes& current) override {
    auto values = this->decode(current);
    if constexpr (std::is_void_v<Result>) {
      this->invoke(current, values);
    } else {
      codec<std::remove_cvref_t<Result>>::encode(this->invoke(current, values), current.reply);
    }
  }
};

template <class Handler, class Result, class... Parameters>
class typed_procedure<Handler, std::function<asio::awaitable<Result>(Parameters...)>> final
    : public typed_handler<awaitable_procedure, Handler, Result, Parameters...> {
 public:
  using typed_procedure::typed_handler::typed_handler;

  asio::awaitable<void> run(invocation& current) override {
    auto values = this->decode(current);
    asio::awaitable<Result> running = this->invoke(current, values);
    if (!running.valid()) throw error(errc::null_handle, "it returned an awaitable that holds no coroutine");
    if constexpr (std::is_void_v<Result>) {
      co_await std::move(running);
    } else {
      const Result result = co_await std::move(running);
      codec<Result>::encode(result, current.reply);
    }
  }
};

// `Task` is cofab::task, whose name a program may use for its own unless it includes <cofab/task.hpp>.
template <class Handler, template <class> class Task, class Result, class... Parameters>
  requires std::derived_from<typename Task<Result>::promise_type, promise_base>
class typed_procedure<Handler, std::function<Task<Result>(Parameters...)>> final
    : public typed_handler<task_procedure, Handler, Result, Parameters...> {
 public:
  using typed_procedure::typed_handler::typed_handler;

  void run(invocation& current, hosted_chain& chain) override { start_in(chain, answer(current)); }

 private:
  Task<void> answer(invocation& current) {
    auto values = this->decode(current);
    Task<Result> running = this->invoke(current, values);
    if constexpr (std::is_void_v<Result>) {
      co_await std::move(running);
    } else {
      const Result result = co_await std::move(running);
      codec<Result>::encode(result, current.reply);
    }
  }
};

struct drain_operation : operation {
  explicit drain_operation(handle of) noexcept : server(std::move(of)) {}
  void start() noexcept;

  handle server;
  asio::cancellation_slot awaited_in;  // Tells whether one of the server's own handlers awaits it.
  bool for_handler = false;            // One does, or one of its group's.
};

}  // namespace cofab::rpc::detail
