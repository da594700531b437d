// What a round trip costs in each way of waiting, which COFAB_SPIN and COFAB_EVENT_LOOP choose. The server computes for
// --size microseconds before each answer.
//
//   apart     each end has a CPU of its own
//   together  both ends are on one CPU
//   crowded   each end shares its CPU with a thread that never sleeps
//   idle      each round trip follows a second without traffic
#include <sched.h>

#include <thread>

#include "experiment.hpp"

namespace cofab::bench {
namespace {

using namespace std::chrono_literals;

std::jthread rival_if_crowded(const arguments& given) {
  if (given.mode != "crowded") return {};
  return std::jthread([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
    }
  });
}

class experiment {
 public:
  experiment(const runtime& fabric, const arguments& given, const measure::local_server& server)
      : fabric_(fabric), given_(given), server_(server), rival_(rival_if_crowded(given)) {}

  asio::awaitable<figures> run() {
    if (given_.mode == "together") join_the_servers_cpu();
    peer_ = co_await fabric_.async_connect(server_.address());
    co_await round(given_.duration / 5);
    co_return co_await round(given_.duration);
  }

 private:
  void join_the_servers_cpu() const {
    cpu_set_t theirs{};
    if (sched_getaffinity(server_.pid(), sizeof theirs, &theirs) != 0 ||
        sched_setaffinity(0, sizeof theirs, &theirs) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot move to the server's CPU");
  }

  asio::awaitable<figures> round(measure::seconds length) {
    const std::array<std::byte, 64> request{};
    measure::meter pace(length);
    while (pace.admit()) {
      if (given_.mode == "idle") co_await fabric_.async_sleep(1s);
      const measure::clock::time_point began = measure::clock::now();
      co_await peer_.async_send(request);
      co_await peer_.async_receive();
      pace.lap(began);
    }
    co_return figures_of(pace, request.size(), pace.admitted());
  }

  runtime fabric_;
  const arguments& given_;
  const measure::local_server& server_;
  std::jthread rival_;
  session peer_;
};

asio::awaitable<void> answer(listener door, std::chrono::microseconds work) {
  const session peer = co_await door.async_accept();
  for (;;) {
    const message request = co_await peer.async_receive();
    for (const auto done = measure::clock::now() + work; measure::clock::now() < done;) {
    }
    co_await peer.async_send(request.bytes());
  }
}

void serve(const arguments& given, const measure::announce& listening) {
  const std::jthread rival = rival_if_crowded(given);
  asio::io_context io{1};
  const runtime fabric(io, {.provider = given.provider});
  const listener door = fabric.listen("127.0.0.1:0");
  listening(door.address());
  asio::co_spawn(io, answer(door, std::chrono::microseconds(given.sizes.front())), asio::detached);
  io.run();
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  using namespace cofab::bench;
  return run_program(argc, argv, "Round trips in each way of waiting", {"apart", "together", "crowded", "idle"},
                     run_against_server<experiment, serve>);
}
