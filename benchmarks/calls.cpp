// RPC as a service meets it.
//
//   stream         a stream of --size items
//   alone, frozen  a client's calls, without and with another that has lent memory to 1,024 calls and stopped
//   peak           calls to a handler that computes for --size microseconds, as fast as they are answered
//   overload       ten times as many, each with a deadline, whether or not they are answered
#include "experiment.hpp"

namespace cofab::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t lent_size = std::size_t{256} << 10U;
constexpr std::size_t frozen_calls = 1024;
constexpr auto patience = 50ms;

class experiment {
 public:
  experiment(const runtime& fabric, const arguments& given, const measure::local_server& server)
      : fabric_(fabric), given_(given), server_(server), size_(given.sizes.front()) {}

  asio::awaitable<figures> run() {
    client_ = rpc::client(fabric_, co_await fabric_.async_connect(server_.address()));
    if (given_.mode == "stream") items_ = client_.open_stream<rpc::payload>("stream", size_);
    if (given_.mode == "frozen") freeze_a_client();
    co_await round(given_.duration / 5);
    const double resident = resident_bytes(server_.pid());
    figures found = co_await round(given_.duration);
    found["resident_growth"] = resident_bytes(server_.pid()) / resident;
    co_return found;
  }

 private:
  asio::awaitable<figures> round(measure::seconds length) {
    measure::meter pace(length);
    const std::uint64_t before = answered_;
    if (items_) {
      for (; pace.admit(); ++answered_) co_await items_.async_next();
    } else if (given_.mode == "peak" || given_.mode == "overload") {
      co_await offer(pace, length);
    } else {
      const std::string argument(size_, 'x');
      for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began), ++answered_)
        co_await client_.async_call("echo", argument);
    }
    co_return figures_of(pace, size_, answered_ - before);
  }

  asio::awaitable<void> offer(const measure::meter& pace, measure::seconds length) {
    const bool overloads = given_.mode == "overload";
    const auto count = [this](const rpc::result<void>& ended) {
      answered_ += ended ? 1 : 0;
      --unanswered_;
    };
    for (std::uint64_t offered = 0; pace.elapsed() < length;) {
      const auto due = static_cast<std::uint64_t>(10 * pace.elapsed() / std::chrono::microseconds(size_));
      for (; overloads ? offered < due : unanswered_ < 32; ++offered, ++unanswered_)
        client_.async_try_call<void>("compute", size_, within(overloads ? patience : 1h, count));
      co_await fabric_.async_sleep(200us);
    }
  }

  // Its loop runs until the server has begun to write, and never again.
  void freeze_a_client() {
    const runtime stopped(frozen_io_, {.provider = given_.provider});
    const region lent = stopped.allocate(lent_size, access::remote_write);
    stopped.async_connect(server_.address(), [=](std::error_code failure, const session& made) {
      if (failure) throw std::system_error(failure);
      const rpc::client greedy(stopped, made);
      for (std::size_t count = 0; count < frozen_calls; ++count)
        greedy.async_call<void>("fill", "", rpc::loan(lent), asio::detached);
    });
    while (lent.bytes().front() == std::byte{0}) frozen_io_.run_one();
  }

  runtime fabric_;
  const arguments& given_;
  const measure::local_server& server_;
  std::size_t size_;
  rpc::client client_;
  rpc::reader<rpc::payload> items_;
  asio::io_context frozen_io_{1};
  std::uint64_t answered_ = 0;
  std::uint64_t unanswered_ = 0;
};

void serve(const arguments& given, const measure::announce& listening) {
  asio::io_context io{1};
  const runtime fabric(io, {.provider = given.provider});
  const region source = fabric.allocate(lent_size);
  std::ranges::fill(source.bytes(), std::byte{1});
  const rpc::server server(fabric);
  server.add("echo", [](std::string_view text) -> asio::awaitable<std::string_view> { co_return text; });
  server.add("fill", [source](const rpc::call& call) { return call.async_write(source, 0, 0); });
  server.add("stream", [](rpc::call call, std::size_t size) -> asio::awaitable<void> {
    const std::string item(size, 'x');
    for (;;) co_await call.async_yield(std::string_view(item));
  });
  server.add("compute", [](std::size_t microseconds) -> asio::awaitable<void> {
    for (const auto until = measure::clock::now() + std::chrono::microseconds(microseconds);
         measure::clock::now() < until;) {
    }
    co_return;
  });
  const listener door = fabric.listen("127.0.0.1:0");
  listening(door.address());
  server.serve(door);
  io.run();
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  using namespace cofab::bench;
  return run_program(argc, argv, "RPC as a service meets it", {"stream", "alone", "frozen", "peak", "overload"},
                     run_against_server<experiment, serve>);
}
