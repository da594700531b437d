#pragma once

#include <any>
#include <functional>

#include <cofab/cofab.hpp>
#include <cofab/task.hpp>

#include "cli/perf/control.hpp"
#include "cli/perf/plan.hpp"
#include "measure/meter.hpp"

namespace cofab::cli::perf {

template <class Token>
using coroutine = std::conditional_t<std::same_as<Token, use_awaiter_t>, task<>, asio::awaitable<void>>;

struct setting {
  runtime fabric;
  session peer;
  plan wanted;
  remote_region target;  ///< For a client: what the server exposed.
  std::any* lasting;     ///< For what a test keeps as long as the session.
};

/// The client's or the server's half of a test. It keeps its memory from the warm-up round to the measured one.
class test_end {
 public:
  explicit test_end(const setting& given) : peer_(given.peer), plan_(given.wanted) {}
  test_end(const test_end&) = delete;
  test_end& operator=(const test_end&) = delete;
  virtual ~test_end() = default;

 protected:
  [[nodiscard]] const session& peer() const noexcept { return peer_; }
  [[nodiscard]] const plan& wanted() const noexcept { return plan_; }

  /// Runs `depth` workers at once and waits for them all. The first to fail aborts the session, which ends the rest.
  /// `worker(token, index)` gives a `coroutine` that awaits with the token that the plan asks for.
  template <class Worker>
  asio::awaitable<void> run_workers(Worker worker) const {
    const starter start = [&](std::size_t index, const completion& done) {
      if (plan_.use_awaiter) return spawn(peer_.get_executor(), worker(use_awaiter, index), done);
      asio::co_spawn(peer_.get_executor(), worker(asio::use_awaitable, index), done);
    };
    co_await run_started(start);
  }

 private:
  using completion = std::function<void(const std::exception_ptr&)>;
  using starter = std::function<void(std::size_t index, const completion& done)>;
  asio::awaitable<void> run_started(const starter& start) const;

  session peer_;
  plan plan_;
};

class client_end : public test_end {
 public:
  using test_end::test_end;

  /// Runs for as long as `pace` admits operations, then tells the server that the round is over.
  virtual asio::awaitable<tally> run_round(measure::meter& pace) = 0;
};

class server_end : public test_end {
 public:
  using test_end::test_end;

  [[nodiscard]] virtual remote_region exposed() const { return {}; }
  virtual asio::awaitable<tally> run_round() = 0;
};

}  // namespace cofab::cli::perf
