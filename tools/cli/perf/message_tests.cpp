// `latency` and `rate`. A message of the wrong size ends the round for the worker that receives it.
#include "cli/perf/pattern.hpp"
#include "cli/perf/test_end.hpp"
#include "cli/perf/tests.hpp"

namespace cofab::cli::perf {
namespace {

std::string_view end_marker(const plan& wanted) noexcept { return wanted.size == 0 ? "." : ""; }

class sending_end : public client_end {
 public:
  explicit sending_end(const setting& given) : client_end(given), memory_(given.wanted.size * given.wanted.buffers()) {
    fill_pattern(memory_, 0);
  }

 protected:
  std::span<std::byte> buffer_of(std::size_t worker) noexcept {
    return std::span(memory_).subspan(worker % wanted().buffers() * wanted().size, wanted().size);
  }

 private:
  std::vector<std::byte> memory_;
};

class latency_client final : public sending_end {
 public:
  using sending_end::sending_end;

  asio::awaitable<tally> run_round(measure::meter& pace) override {
    tally seen;
    const auto worker = [&](auto token, std::size_t /*index*/) { return ping(token, pace, seen); };
    co_await run_workers(worker);
    co_await peer().async_send(end_marker(wanted()));
    co_return seen;
  }

 private:
  template <class Token>
  coroutine<Token> ping(Token token, measure::meter& pace, tally& seen) {
    const std::span<std::byte> buffer = buffer_of(0);
    const bool verify = wanted().verify;
    for (auto began = measure::clock::now(); pace.admit();) {
      if (verify) {
        fill_pattern(buffer, pace.admitted());
        began = measure::clock::now();
      }
      co_await peer().async_send(buffer, token);
      const message echo = co_await peer().async_receive(token);
      began = pace.lap(began);
      if (echo.size() != buffer.size() || (verify && !has_pattern(echo.bytes(), pace.admitted()))) ++seen.corrupt;
    }
  }
};

class latency_server final : public server_end {
 public:
  using server_end::server_end;

  asio::awaitable<tally> run_round() override {
    std::uint64_t echoed = 0;
    const auto worker = [&](auto token, std::size_t /*index*/) { return echo(token, echoed); };
    co_await run_workers(worker);
    co_return tally{.delivered = echoed};
  }

 private:
  template <class Token>
  coroutine<Token> echo(Token token, std::uint64_t& echoed) {
    for (;; ++echoed) {
      const message ping = co_await peer().async_receive(token);
      if (ping.size() != wanted().size) co_return;
      co_await peer().async_send(ping.bytes(), token);
    }
  }
};

class rate_client final : public sending_end {
 public:
  using sending_end::sending_end;

  asio::awaitable<tally> run_round(measure::meter& pace) override {
    const auto worker = [&](auto token, std::size_t index) { return send_all(token, buffer_of(index), pace); };
    co_await run_workers(worker);
    for (std::size_t i = 0; i < wanted().depth; ++i) co_await peer().async_send(end_marker(wanted()));
    co_return tally{};
  }

 private:
  template <class Token>
  coroutine<Token> send_all(Token token, std::span<std::byte> buffer, measure::meter& pace) {
    const bool verify = wanted().verify;
    const bool use_try = wanted().use_try;
    while (pace.admit()) {
      if (verify) fill_pattern(buffer, pace.admitted());
      if (!use_try || !peer().try_send(buffer)) co_await peer().async_send(buffer, token);
    }
  }
};

class rate_server final : public server_end {
 public:
  using server_end::server_end;

  asio::awaitable<tally> run_round() override {
    receives_ = 0;
    corrupt_ = 0;
    const auto worker = [this](auto token, std::size_t /*index*/) { return receive_all(token); };
    co_await run_workers(worker);
    co_return tally{.delivered = receives_ - wanted().depth, .corrupt = corrupt_};
  }

 private:
  // Sends and receives are both served in the order they were started, so the nth receive gets the nth pattern.
  template <class Token>
  coroutine<Token> receive_all(Token token) {
    const bool use_try = wanted().use_try;
    for (;;) {
      const std::uint64_t number = ++receives_;
      if (use_try) {
        if (const std::optional<message> ready = peer().try_receive()) {
          if (take(*ready, number)) continue;
          co_return;
        }
      }
      const message arrived = co_await peer().async_receive(token);
      if (!take(arrived, number)) co_return;
    }
  }

  bool take(const message& arrived, std::uint64_t number) noexcept {
    if (arrived.size() != wanted().size) return false;
    if (wanted().verify && !has_pattern(arrived.bytes(), number)) ++corrupt_;
    return true;
  }

  std::uint64_t receives_ = 0;
  std::uint64_t corrupt_ = 0;
};

}  // namespace

std::unique_ptr<client_end> make_latency_client(const setting& given) {
  return std::make_unique<latency_client>(given);
}
std::unique_ptr<server_end> make_latency_server(const setting& given) {
  return std::make_unique<latency_server>(given);
}
std::unique_ptr<client_end> make_rate_client(const setting& given) { return std::make_unique<rate_client>(given); }
std::unique_ptr<server_end> make_rate_server(const setting& given) { return std::make_unique<rate_server>(given); }

}  // namespace cofab::cli::perf
