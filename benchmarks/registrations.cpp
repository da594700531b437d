// Counts the registrations that both ends make for 1,000 messages of 1 MiB, on the NIC at COFAB_TEST_HOST.
#include <cofab/cofab.hpp>

#include <fmt/format.h>

namespace {

constexpr int count = 1000;

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

asio::awaitable<void> send_all(cofab::session peer) {
  const std::vector<std::byte> bytes(std::size_t{1} << 20U);
  for (int sent = 0; sent < count; ++sent) co_await peer.async_send(bytes);
}

asio::awaitable<void> measure(cofab::runtime runtime, std::string host) {
  const cofab::listener listener = runtime.listen(host + ":0");
  const cofab::session ours = co_await runtime.async_connect(listener.address());
  const cofab::session theirs = co_await listener.async_accept();
  const std::uint64_t before = runtime.stats().internal_registrations;
  asio::co_spawn(runtime.get_executor(), send_all(ours), rethrow);
  for (int received = 0; received < count; ++received) co_await theirs.async_receive();
  fmt::print("{} registrations\n", runtime.stats().internal_registrations - before);
}

}  // namespace

int main() {
  const char* const host = std::getenv("COFAB_TEST_HOST");
  asio::io_context io{1};
  asio::co_spawn(io, measure(cofab::runtime(io), host ? host : "127.0.0.1"), rethrow);
  io.run();
}
