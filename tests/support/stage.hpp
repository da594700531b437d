// What the tests of the asynchronous API share.
#pragma once

#include <cofab/cofab.hpp>

#include <functional>
#include <memory>

#include "support/environment.hpp"

namespace test {

template <class T = void>
using task = asio::awaitable<T>;

using cofab::access;
using cofab::errc;

/// Those of the Asio in use.
using asio_code = cofab::detail::asio_code;
using thrown = cofab::detail::asio_exception;

/// Runs `body` and then whatever it left behind. Fails the test if it throws, or if run() would not have returned.
void run(asio::io_context& io, const std::function<task<>()>& body);

struct session_pair {
  cofab::session dialled;
  cofab::session accepted;
};

task<session_pair> connect(cofab::runtime from, cofab::runtime to, std::string address = any_port());

/// Two runtimes on one io_context.
struct stage {
  explicit stage(const cofab::options& both = {}) : stage(both, both) {}
  stage(const cofab::options& of_client, const cofab::options& of_server)
      : client(io, of_client), server(io, of_server) {}

  void run(const std::function<task<>()>& body) { test::run(io, body); }
  /// Gives the body the two ends of a session: the client's, then the server's.
  void run_connected(const std::function<task<>(cofab::session, cofab::session)>& body);

  asio::io_context io{1};
  cofab::runtime client;
  cofab::runtime server;
};

/// The result of an operation that runs while the test goes on: pass `token()` to it, and await `result()`.
class pending {
 public:
  struct state;

  /// Has one type for every operation, which keeps the tests quick to compile.
  struct handler {
    using cancellation_slot_type = asio::cancellation_slot;
    std::shared_ptr<state> shared;

    [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept;
    void operator()(std::error_code code) const;
    void operator()(std::error_code code, cofab::message received) const;
    void operator()(std::error_code code, cofab::session made) const;
    void operator()(std::error_code code, std::uint64_t before) const;
    void operator()(const std::exception_ptr& failure) const;
  };

  pending();

  [[nodiscard]] handler token() const { return {state_}; }
  [[nodiscard]] bool done() const;
  void cancel(asio::cancellation_type type = asio::cancellation_type::terminal) const;
  [[nodiscard]] task<std::error_code> result() const;

  [[nodiscard]] cofab::message& message() const;
  [[nodiscard]] cofab::session& session() const;
  [[nodiscard]] std::uint64_t number() const;

 private:
  std::shared_ptr<state> state_;
};

/// Starts a coroutine beside the caller's.
pending spawn(const cofab::runtime& on, task<> body);

/// Awaits the operation, and gives its error in place of throwing it.
template <class T>
task<std::error_code> error_of(task<T> operation) {
  try {
    co_await std::move(operation);
  } catch (const thrown& failure) {
    co_return failure.code();
  }
  co_return std::error_code();
}

/// What a set-up call throws; success and no text if it does not.
struct refusal {
  std::error_code code;
  std::string text;
};
refusal refusal_of(const std::function<void()>& call);

/// Lets the loop run until the condition holds, for state that no operation waits on.
task<> until(cofab::runtime on, const std::function<bool()>& condition);

task<> until_touched(cofab::runtime on, std::span<const std::byte> memory);

/// Returns once each end has handled all that the other had sent. It uses lane 1.
task<> round_trip(cofab::session a, cofab::session b);

/// Where a rail is slow to open, a transfer goes in frames meanwhile. This returns once a rail has carried bytes, so
/// that what follows tests it. `readable` is the peer's, and has `past_frames` bytes.
task<> warm_rail(cofab::runtime on, cofab::session peer, cofab::remote_region readable);
task<> warm_rail(stage& s, cofab::session of_client);

/// A read or write of this size goes as RMA on a link that has it, and not as records.
constexpr std::size_t past_frames = 60'000;

/// A seed for memory that nothing may touch.
constexpr std::uint64_t canary = 99;

inline const std::error_code success;
inline const std::error_code eof = asio_code(asio::error::eof);
inline const std::error_code aborted = asio_code(asio::error::operation_aborted);

}  // namespace test
