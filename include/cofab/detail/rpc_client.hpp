// What a client's call carries. `start` is compiled in the runtime.
#pragma once

#include <exception>

#include <cofab/detail/handle.hpp>
#include <cofab/detail/initiate.hpp>
#include <cofab/rpc/loan.hpp>

namespace cofab::rpc::detail {

struct call_progress;

struct call_operation : operation {
  call_operation(handle through, output what, loan memory) noexcept
      : client(std::move(through)), request(std::move(what)), lent(std::move(memory)) {}
  void start() noexcept;

  handle client;
  output request;
  loan lent;
  std::uint64_t id = 0;
  std::shared_ptr<call_progress> progress;  // Only for a call that had to wait for room, or was cancelled.
  std::exception_ptr failure;
  std::optional<payload> reply;
};

/// The exception being handled, as errc::invalid_encoding.
std::exception_ptr undecodable_result();

template <class Result>
struct typed_call : call_operation {
  static_assert(!std::ranges::view<Result>, "a result must own its bytes: use rpc::payload, a string or a vector");
  using signature = void(std::exception_ptr, Result);
  using call_operation::call_operation;

  std::tuple<std::exception_ptr, Result> take() {
    if (!reply) return {std::move(failure), Result()};
    if constexpr (std::same_as<Result, payload>) {
      return {nullptr, std::move(*reply)};
    } else {
      try {
        return {nullptr, codec<Result>::decode(reply->bytes())};
      } catch (...) {
        return {undecodable_result(), Result()};
      }
    }
  }
};

template <>
struct typed_call<void> : call_operation {
  using signature = void(std::exception_ptr);
  using call_operation::call_operation;

  std::tuple<std::exception_ptr> take() noexcept { return {std::move(failure)}; }
};

}  // namespace cofab::rpc::detail
