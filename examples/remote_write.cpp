// One side lends memory, and the other writes into it without the first taking part.
//
//   remote_write [HOST:PORT]
#include <cofab/cofab.hpp>

#include <algorithm>
#include <iostream>

namespace {

constexpr std::size_t size = std::size_t{1} << 20U;
constexpr std::byte pattern{0x5a};

asio::awaitable<void> lend(cofab::runtime runtime, cofab::listener listener) {
  const cofab::session peer = co_await listener.async_accept();
  const cofab::region buffer = runtime.allocate(size, cofab::access::remote_write);
  co_await peer.async_send(buffer.remote().encode());

  co_await peer.async_receive();   // A message sent after a write has completed arrives after its bytes.
  co_await buffer.async_revoke();  // From here on, no peer can change them.
  const auto written = std::ranges::count(buffer.bytes(), pattern);
  std::cout << written << " of " << size << " bytes arrived over " << peer.provider() << '\n';
  if (written != size) throw std::runtime_error("the write did not land");
}

asio::awaitable<void> fill(cofab::runtime runtime, std::string address) {
  const cofab::session peer = co_await runtime.async_connect(address);
  const cofab::message descriptor = co_await peer.async_receive();
  const auto target = cofab::remote_region::decode(descriptor.bytes());

  const cofab::region source = runtime.allocate(target.size());
  std::ranges::fill(source.bytes(), pattern);
  co_await peer.async_write(source, target);
  co_await peer.async_send("written");
  co_await peer.async_close();
}

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int main(int argc, char** argv) try {
  asio::io_context io{1};
  const cofab::runtime runtime{io};
  cofab::listener listener = runtime.listen(argc > 1 ? argv[1] : "127.0.0.1:0");
  asio::co_spawn(io, fill(runtime, listener.address()), rethrow);
  asio::co_spawn(io, lend(runtime, std::move(listener)), rethrow);
  io.run();
} catch (const std::exception& failure) {
  std::cerr << "remote_write: " << failure.what() << '\n';
  return 1;
}
