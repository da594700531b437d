#include "support/remote_peer.hpp"

#include <iostream>

namespace test {
namespace {

using cofab::region;
using cofab::remote_region;
using cofab::session;

task<> echo(session peer) {
  for (;;) {
    const cofab::message next = co_await peer.async_receive();
    co_await peer.async_send(next.bytes());
  }
}

// Lane 1 carries the peer's descriptor out, and perhaps one of ours back, which it then writes to until it fails.
task<> attend(cofab::runtime runtime, session peer, region memory) {
  asio::co_spawn(runtime.get_executor(), echo(peer), asio::detached);
  co_await peer.lane(1).async_send(memory.remote().encode());
  const auto target = remote_region::decode((co_await peer.lane(1).async_receive()).bytes());
  const std::vector<cofab::transfer> batch(64, cofab::transfer(memory.slice(0, target.size()), target));
  for (;;) co_await peer.async_write_batch(batch);
}

task<> serve_peers(cofab::runtime runtime, std::string on) {
  const region memory = runtime.allocate(exposed_size(), access::remote_read_write);
  fill(memory.bytes(), peer_seed);
  const cofab::listener listener = runtime.listen(on + ":0");
  std::cout << listener.address() << '\n';
  for (;;)
    asio::co_spawn(runtime.get_executor(), attend(runtime, co_await listener.async_accept(), memory), asio::detached);
}

const role peer_role("peer", [](const std::vector<std::string>& arguments) {
  return run_role([&](const cofab::runtime& runtime) { return serve_peers(runtime, arguments.at(0)); });
});

std::vector<std::string> peer_command(const std::string& on, std::vector<std::string> wrapper) {
  std::ranges::copy(process::in_role("peer", {on}), std::back_inserter(wrapper));
  return wrapper;
}

}  // namespace

int run_role(const std::function<task<>(cofab::runtime)>& body) try {
  asio::io_context io{1};
  asio::co_spawn(io, body(cofab::runtime(io)), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  io.run();
  return 0;
} catch (const thrown& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}

remote_peer::remote_peer(const std::string& on, std::vector<std::string> wrapper)
    : program(peer_command(on, std::move(wrapper))) {}

task<> remote_peer::dial(cofab::runtime from) {
  link = co_await from.async_connect(address);
  memory = remote_region::decode((co_await link.lane(1).async_receive()).bytes());
}

task<> check_echo(session peer) {
  co_await peer.async_send("still there?");
  CHECK((co_await peer.async_receive()).text() == "still there?");
}

}  // namespace test
