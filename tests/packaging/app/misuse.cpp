// Each value of MISUSE must fail to compile, with the words that follow it here. With none, the file compiles.
#include <cofab/rpc.hpp>

namespace {

struct request {
#if MISUSE == 1  // a view inside a struct
  std::string_view name;
#elif MISUSE == 2  // a view inside a struct
  std::string name;
  std::vector<std::span<const int> > parts;
#endif
  int number;
};

#if MISUSE == 3  // result is not the one that the method declares
constexpr cofab::rpc::method<request, float> declared("get");
#else
constexpr cofab::rpc::method<request, int> declared("get");
#endif

}  // namespace

void serve_declared(const cofab::rpc::server& server) {
  server.add(declared, [](const request& given) -> asio::awaitable<int> { co_return given.number; });
}

asio::awaitable<cofab::message> receive_soon(cofab::session peer) {
#if MISUSE == 4  // write cofab::within(2s)
  co_return co_await peer.async_receive(std::chrono::seconds(2));
#else
  co_return co_await peer.async_receive();
#endif
}
