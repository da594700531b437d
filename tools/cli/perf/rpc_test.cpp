// `rpc`. A client and a server each take over their end of the session, so they last from one plan to the next.
#include "cli/perf/pattern.hpp"
#include "cli/perf/test_end.hpp"
#include "cli/perf/tests.hpp"

namespace cofab::cli::perf {
namespace {

constexpr std::string_view method = "echo";

class rpc_client final : public client_end {
 public:
  explicit rpc_client(const setting& given) : client_end(given), memory_(given.wanted.size * given.wanted.buffers()) {
    if (!given.lasting->has_value()) *given.lasting = rpc::client(given.fabric, given.peer);
    client_ = std::any_cast<rpc::client>(*given.lasting);
    fill_pattern(memory_, 0);
  }

  asio::awaitable<tally> run_round(measure::meter& pace) override {
    tally seen;
    const auto worker = [&](auto token, std::size_t index) { return call_all(token, index, pace, seen); };
    co_await run_workers(worker);
    co_await peer().lane(control_lane).async_send("over");
    co_return seen;
  }

 private:
  template <class Token>
  coroutine<Token> call_all(Token token, std::size_t worker, measure::meter& pace, tally& seen) {
    const auto argument = std::span(memory_).subspan(worker % wanted().buffers() * wanted().size, wanted().size);
    const bool verify = wanted().verify;
    const std::uint64_t timed_every = wanted().timed_every();
    auto began = measure::clock::now();
    for (std::uint64_t count = 0; pace.admit(); ++count) {
      const std::uint64_t number = pace.admitted();
      if (verify) fill_pattern(argument, number);
      const bool timed = (count & (timed_every - 1)) == 0;
      if (timed && (verify || timed_every != 1)) began = measure::clock::now();
      const rpc::payload echo = co_await client_.async_call(method, argument, token);
      if (timed) began = pace.lap(began);
      if (echo.size() != argument.size() || (verify && !has_pattern(echo.bytes(), number))) ++seen.corrupt;
    }
  }

  std::vector<std::byte> memory_;
  rpc::client client_;
};

struct echo_service {
  rpc::server server;
  std::shared_ptr<std::uint64_t> calls = std::make_shared<std::uint64_t>();

  explicit echo_service(const setting& given) : server(given.fabric) {
    using bytes = std::span<const std::byte>;
    server.add(method, [count = calls](bytes argument) {
      ++*count;
      return argument;
    });
    server.serve(given.peer);
  }
};

class rpc_server final : public server_end {
 public:
  explicit rpc_server(const setting& given) : server_end(given) {
    if (!given.lasting->has_value()) given.lasting->emplace<echo_service>(given);
    calls_ = std::any_cast<echo_service&>(*given.lasting).calls;
  }

  asio::awaitable<tally> run_round() override {
    co_await peer().lane(control_lane).async_receive();
    co_return tally{.delivered = std::exchange(*calls_, 0)};
  }

 private:
  std::shared_ptr<std::uint64_t> calls_;
};

}  // namespace

std::unique_ptr<client_end> make_rpc_client(const setting& given) { return std::make_unique<rpc_client>(given); }
std::unique_ptr<server_end> make_rpc_server(const setting& given) { return std::make_unique<rpc_server>(given); }

}  // namespace cofab::cli::perf
