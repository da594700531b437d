// Built once with this tree and once with the first release, so it uses nothing newer. One end serves and the other
// dials; then each does everything to the other, and checks every byte.
//
//   peer serve HOST            prints its address
//   peer dial HOST ADDRESS
#include <cofab/cofab.hpp>

#include <asio/experimental/awaitable_operators.hpp>

#include <iostream>

namespace {

using namespace std::chrono_literals;
using namespace asio::experimental::awaitable_operators;
using cofab::access;
using cofab::region;
using cofab::remote_region;
using cofab::session;

constexpr std::size_t memory_size = 1'200'000;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

std::vector<std::byte> pattern(std::size_t size) {
  std::vector<std::byte> bytes(size);
  for (std::size_t index = 0; index < size; ++index)
    bytes[index] = static_cast<std::byte>((index * 31) + (index >> 9U) + size);
  return bytes;
}

bool holds(std::span<const std::byte> bytes) { return std::ranges::equal(bytes, pattern(bytes.size())); }

// Injected, in one frame, in several, and offered; and then enough full frames for receives to become wide.
std::vector<std::size_t> message_sizes() {
  std::vector<std::size_t> sizes{0, 64, 3000, 16'000, 16'400, 131'072, 131'073, memory_size};
  sizes.insert(sizes.end(), 60, 12'000);
  sizes.insert(sizes.end(), 500, 64);
  return sizes;
}

asio::awaitable<void> send_messages(session peer) {
  const std::vector<std::byte> full = pattern(16'000);
  require(peer.try_send(full), "try_send found no room in an idle session");
  for (const std::size_t size : message_sizes()) co_await peer.async_send(pattern(size));
  co_await peer.lane(1).async_send(pattern(9000));
}

asio::awaitable<void> receive_messages(session peer) {
  require(holds((co_await peer.async_receive()).bytes()), "the first message is damaged");
  for (const std::size_t size : message_sizes()) {
    const cofab::message got = co_await peer.async_receive();
    require(got.size() == size && holds(got.bytes()), "a message is damaged");
  }
  require((co_await peer.lane(1).async_receive()).size() == 9000, "a message on lane 1 is damaged");
}

asio::awaitable<std::string> swap(session peer, std::string ours) {
  co_await peer.async_send(ours);
  co_return (co_await peer.async_receive()).text();
}

asio::awaitable<void> use_memory(cofab::runtime runtime, session peer) {
  const region exposed = runtime.allocate(memory_size, access::remote_read_write);
  co_await peer.async_send(exposed.remote().encode());
  const auto theirs = remote_region::decode((co_await peer.async_receive()).bytes());
  require(co_await peer.async_fetch_add(theirs, 5) == 0, "fetch-add saw the wrong value");
  require(co_await peer.async_compare_swap(theirs, 5, 9) == 5, "compare-swap saw the wrong value");

  const region local = runtime.allocate(memory_size);
  for (const std::size_t size : {std::size_t{64}, std::size_t{20'000}, memory_size}) {
    std::ranges::copy(pattern(size), local.bytes().begin());
    co_await peer.async_write(local.slice(0, size), theirs);
    std::ranges::fill(local.bytes(), std::byte{});
    co_await peer.async_read(theirs, local.slice(0, size));
    require(holds(local.bytes().first(size)), "what was written did not read back");
  }

  std::vector<cofab::transfer> batch;
  for (std::size_t at = 0; at < 100'000; at += 1000) batch.emplace_back(local.slice(at, 512), theirs.slice(at, 512));
  co_await peer.async_write_and_notify(batch, "landed");
  require((co_await peer.async_receive()).text() == "landed" && holds(exposed.bytes()), "a batch is damaged");
  co_await exposed.async_revoke();
}

asio::awaitable<std::uint64_t> reverse_loan(cofab::runtime runtime, cofab::rpc::call call) {
  const region copy = runtime.allocate(call.piece_size(0));
  co_await call.async_read(0, 0, copy);
  std::ranges::reverse(copy.bytes());
  co_await call.async_write(copy, 0, 0);
  co_return copy.size();
}

asio::awaitable<void> call_and_serve(cofab::runtime runtime, session peer, std::string host) {
  const cofab::rpc::server server(runtime);
  server.add("reverse", [runtime](std::string_view /*unused*/, cofab::rpc::call call) {
    return reverse_loan(runtime, std::move(call));
  });
  const cofab::listener listener = runtime.listen(host + ":0");
  server.serve(listener);
  const std::string address = co_await swap(peer, listener.address());
  const cofab::rpc::client client(runtime, co_await runtime.async_connect(address));
  for (const std::size_t size : {4096U, 300'000U}) {
    const region page = runtime.allocate(size, access::remote_read_write);
    std::ranges::copy(pattern(size), page.bytes().rbegin());
    const cofab::rpc::loan lent(page);
    const std::string argument(size, 'x');
    require(co_await client.async_call<std::uint64_t>("reverse", argument, lent) == size,
            "a call has the wrong result");
    require(holds(page.bytes()), "lent memory is damaged");
  }
  co_await client.async_close();
  co_await swap(peer, "done");
  co_await server.async_drain();
}

asio::awaitable<void> form_mesh(cofab::runtime runtime, session peer, std::string host, unsigned rank) {
  const cofab::listener listener = runtime.listen(host + ":0");
  std::vector<std::string> addresses(2, listener.address());
  addresses[1 - rank] = co_await swap(peer, listener.address());
  const cofab::mesh mesh(runtime, rank, addresses, listener);
  const auto values = co_await mesh.async_all_gather(pattern(100 + rank));
  require(values.size() == 2 && values[0] == pattern(100) && values[1] == pattern(101), "an all-gather is damaged");
  co_await mesh.async_barrier();
  co_await swap(peer, "done");
  co_await mesh.async_close();
}

asio::awaitable<void> run(cofab::runtime runtime, std::vector<std::string> arguments) {
  const bool serves = arguments.at(0) == "serve";
  const std::string& host = arguments.at(1);
  session peer;
  if (serves) {
    const cofab::listener listener = runtime.listen(host + ":0");
    std::cout << listener.address() << '\n' << std::flush;
    peer = co_await listener.async_accept();
  } else {
    peer = co_await runtime.async_connect(arguments.at(2));
  }
  co_await (send_messages(peer) && receive_messages(peer));
  co_await use_memory(runtime, peer);
  co_await call_and_serve(runtime, peer, host);
  co_await form_mesh(runtime, peer, host, serves ? 0 : 1);
  co_await peer.async_close();
  std::cout << "all is well on " << peer.provider() << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  asio::io_context io{1};
  asio::co_spawn(io, run(cofab::runtime(io), {argv + 1, argv + argc}), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  io.run();
} catch (const std::exception& failure) {
  std::cout << failure.what() << '\n';
  return 1;
}
