// What a caller's operations carry. Their `start`s are compiled in the runtime.
#pragma once

#include <cofab/detail/handle.hpp>
#include <cofab/detail/initiate.hpp>
#include <cofab/detail/rpc_signature.hpp>
#include <cofab/rpc/method.hpp>
#include <cofab/rpc/observe.hpp>

namespace cofab::rpc::detail {

/// All that a plain call does without.
struct call_extras;
struct parcel;
struct delete_extras {
  void operator()(call_extras* extras) const noexcept;
};

struct request {
  /// The argument is then added to `message`. These throw errc::invalid_argument for a bad name.
  explicit request(std::string_view method);
  request(loop& owner, std::string_view method, call_options options);

  output message;
  std::unique_ptr<call_extras, delete_extras> extras;
  detail::signature types;
  repeat repeats = repeat::never;
};

struct call_operation : operation, request, fits_in_frame {
  call_operation(handle through, request&& what) noexcept : request(std::move(what)), caller(std::move(through)) {}
  void start() noexcept;
  /// Counts the call, and runs what its hook returned.
  outcome conclude() noexcept;
  /// The same, for one that had succeeded, and whose result could not be decoded. With that exception being handled.
  outcome conclude_undecoded();

  template <class Result>
  outcome conclude_into(Result& value) {
    if (result) return conclude();
    try {
      if constexpr (std::same_as<Result, payload>) {
        value = std::move(reply);
      } else {
        value = codec<Result>::decode(reply.bytes());
      }
    } catch (...) {
      return conclude_undecoded();
    }
    return conclude();
  }

  handle caller;
  handle client;  // That it has been given to, which for a channel is another.
  time_point due = time_point::max();
  time_point began;
  duration waited{};  // For its channel to have a server, and
  time_point parked;  // when that would have begun if it had been one wait.
  method_stats* stats = nullptr;
  parcel* sending = nullptr;  // While the session has yet to take `message`.
  std::uint64_t id = 0;       // 0 until it is sent.
  unsigned attempts = 0;
  std::uint8_t flags = 0;
  bool unsent = false;  // It is large, and not known to have left whole.
  bool given_up = false;
  payload reply;
  std::shared_ptr<const failure> trouble;
};

template <class Result>
struct typed_call : call_operation {
  static_assert(!std::ranges::view<Result>, "a result must own its bytes: use rpc::payload, a string or a vector");
  using signature = void(std::exception_ptr, Result);
  using untyped = call_operation;
  using call_operation::call_operation;

  static std::tuple<std::exception_ptr, Result> results_of(call_operation& call) {
    std::tuple<std::exception_ptr, Result> taken;
    std::get<0>(taken) = call.conclude_into(std::get<1>(taken)).exception();
    return taken;
  }
  auto take() { return results_of(*this); }
};

template <>
struct typed_call<void> : call_operation {
  using signature = void(std::exception_ptr);
  using untyped = call_operation;
  using call_operation::call_operation;

  static std::tuple<std::exception_ptr> results_of(call_operation& call) { return {call.conclude().exception()}; }
  auto take() { return results_of(*this); }
};

template <class Result>
struct tried_call : call_operation {
  static_assert(!std::ranges::view<Result>, "a result must own its bytes: use rpc::payload, a string or a vector");
  using signature = void(rpc::result<Result>);
  using untyped = call_operation;
  using call_operation::call_operation;

  static std::tuple<rpc::result<Result>> results_of(call_operation& call) {
    if constexpr (std::is_void_v<Result>) {
      return {rpc::result<void>(call.conclude())};
    } else {
      Result value{};
      outcome how = call.conclude_into(value);
      return {rpc::result<Result>(std::move(how), std::move(value))};
    }
  }
  auto take() { return results_of(*this); }
};

template <class T>
concept completion_token =
    !std::same_as<std::remove_cvref_t<T>, call_options> && !std::same_as<std::remove_cvref_t<T>, loan> &&
    !std::same_as<std::remove_cvref_t<T>, metadata> && !std::same_as<std::remove_cvref_t<T>, time_point>;

template <class Given, class Argument>
concept argument_for = std::convertible_to<Given&, const or_nothing<Argument>&>;

// A stream.

handle open_stream(const handle& caller, request what);
/// Throws its failure, or errc::invalid_argument if it has not ended.
const payload& stream_result(const handle& stream);
outcome stream_outcome(const handle& stream);

struct next_operation : operation {
  next_operation(handle of, bool closing) noexcept : stream(std::move(of)), closes(closing) {}
  void start() noexcept;
  /// Null if the operation succeeded.
  [[nodiscard]] std::exception_ptr exception() const;
  /// Ends the stream with the exception being handled, and returns that as the stream's failure.
  [[nodiscard]] std::exception_ptr reject_item() const;

  handle stream;
  std::optional<payload> item;
  bool closes;
};

template <class Item>
struct typed_next : next_operation {
  using signature = void(std::exception_ptr, std::optional<Item>);
  using untyped = next_operation;
  using next_operation::next_operation;

  static std::tuple<std::exception_ptr, std::optional<Item>> results_of(next_operation& next) {
    if (!next.item) return {next.exception(), std::nullopt};
    if constexpr (std::same_as<Item, payload>) {
      return {nullptr, std::move(next.item)};
    } else {
      try {
        return {nullptr, std::optional<Item>(std::in_place, codec<Item>::decode(next.item->bytes()))};
      } catch (...) {
        return {next.reject_item(), std::nullopt};
      }
    }
  }
  auto take() { return results_of(*this); }
};

}  // namespace cofab::rpc::detail
