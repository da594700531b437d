// GPU memory that the threads of a group share.
#include <thread>

#include "gpu/program.hpp"

namespace test::cuda {
namespace {

task<> keep_sessions(cofab::listener listener) {
  std::vector<cofab::session> peers;
  for (;;) peers.push_back(co_await listener.async_accept());
}

TEST_CASE("the threads of two groups share their GPU regions, and take turns at too little staging") {
  constexpr std::size_t threads = 3;
  const std::size_t share = scaled(5 * MiB, MiB) + 1;
  const cofab::options settings{
      .connect_timeout = patient(10s), .peer_timeout = patient(10s), .max_staging_bytes = 4 * MiB};
  use_gpu(0);
  cofab::runtime_group servers(threads, settings);
  const std::vector listeners = servers.listen(any_port());
  const std::string address = listeners.front().address();
  const cofab::region target = servers[1].allocate_on(0, threads * share, access::remote_read_write);
  const cofab::remote_region remote = cofab::remote_region::decode(target.remote().encode());
  const std::jthread serving([&](const std::stop_token& ended) {
    const std::stop_callback stopper(ended, [&servers] { servers.stop(); });
    servers.run([&listeners](std::size_t index) { return keep_sessions(listeners[index]); });
  });

  cofab::runtime_group clients(threads, settings);
  const cofab::region local = clients[0].allocate_on(0, threads * share);
  const std::size_t rounds = scaled(4, 1);
  clients.run([&](std::size_t index) -> task<> {
    use_gpu(0);
    const cofab::session peer = co_await clients[index].async_connect(address);
    const cofab::region ours = local.slice(index * share, share);
    const cofab::remote_region theirs = remote.slice(index * share, share);
    for (std::size_t round = 1; round <= rounds; ++round) {
      put(ours, (round * threads) + index);
      co_await peer.async_write(ours, theirs);
      put(ours, 0);
      co_await peer.async_read(theirs, ours);
      CHECK(holds(ours, (round * threads) + index));
    }
    CHECK(clients[index].stats().staging_bytes <= 4 * MiB);
  });
  for (std::size_t index = 0; index < threads; ++index)
    CHECK(holds(target.slice(index * share, share), (rounds * threads) + index));
}

}  // namespace
}  // namespace test::cuda
