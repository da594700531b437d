// Round trips over a plain TCP socket with Asio coroutines, on Asio's default backend.
#include <utility>

#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/read.hpp>
#include <asio/use_awaitable.hpp>
#include <asio/write.hpp>

#include "harness.hpp"
#include "measure/process.hpp"

namespace cofab::bench {
namespace {

using asio::ip::tcp;

constexpr std::size_t echo_buffer_size = std::size_t{1} << 20U;

void run_to_end(asio::io_context& io, asio::awaitable<void> work) {
  asio::co_spawn(io, std::move(work), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  io.restart();
  io.run();
}

asio::awaitable<void> echo(tcp::socket& peer) {
  std::vector<std::byte> bytes(echo_buffer_size);
  for (;;) {
    const std::size_t size = co_await peer.async_read_some(asio::buffer(bytes), asio::use_awaitable);
    co_await asio::async_write(peer, asio::buffer(bytes, size), asio::use_awaitable);
  }
}

asio::awaitable<void> round_trips(tcp::socket& peer, std::size_t size, measure::meter& pace) {
  std::vector<std::byte> bytes(size);
  for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began)) {
    co_await asio::async_write(peer, asio::buffer(bytes), asio::use_awaitable);
    co_await asio::async_read(peer, asio::buffer(bytes), asio::use_awaitable);
  }
}

void serve(const measure::announce& listening) {
  asio::io_context io{1};
  tcp::acceptor door(io, {asio::ip::address_v4::loopback(), 0});
  listening(std::to_string(door.local_endpoint().port()));
  tcp::socket peer = door.accept();
  peer.set_option(tcp::no_delay(true));
  run_to_end(io, echo(peer));
}

std::vector<figures> run(const arguments& given) {
  const std::size_t size = given.sizes.front();
  // The client reads nothing until it has written everything.
  if (size > echo_buffer_size) throw std::invalid_argument("the size must be at most 1 MiB");
  measure::local_server server(serve);
  asio::io_context io{1};
  tcp::socket peer(io);
  peer.connect({asio::ip::address_v4::loopback(), static_cast<std::uint16_t>(std::stoi(server.address()))});
  peer.set_option(tcp::no_delay(true));
  figures found = measure_round(given.duration, size, [&](measure::meter& pace) {
    run_to_end(io, round_trips(peer, size, pace));
    return pace.admitted();
  });
  server.stop();
  return {std::move(found)};
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  return cofab::bench::run_program(argc, argv, "Plain Asio TCP on loopback", {"latency"}, cofab::bench::run);
}
