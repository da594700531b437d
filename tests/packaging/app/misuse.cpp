// Each value of MISUSE must fail to compile, with the words that follow it here. With none, the file compiles.
#include <cofab/rpc.hpp>

namespace {

struct request {
#if MISUSE == 1  // a view inside a struct
  std::string_view name;
#elif MISUSE == 2   // a view inside a struct
  std::string name;
  std::vector<std::span<const int> > parts;
#elif MISUSE == 21  // a pointer means nothing to a peer
  const std::uint64_t* where;
#elif MISUSE == 22  // a pointer means nothing to a peer
  std::array<std::optional<void (*)()>, 2> callbacks;
#elif MISUSE == 23  // free of pointers, unions, bools and padding
  std::error_code holds_a_pointer;
#elif MISUSE == 24  // a reference or const cannot be decoded into
  const std::uint32_t& elsewhere = 0;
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

struct keyed {
  std::string key;
  int number;
};

asio::awaitable<void> call_declared(cofab::rpc::client client) {
#if MISUSE == 25  // use of deleted function
  const cofab::rpc::method<keyed> put(std::string("put"));
#else
  const cofab::rpc::method<keyed> put("put");
#endif
#if MISUSE == 26  // g++ 12 destroys a temporary struct twice
  co_await client.async_call(put, {"key", 1});
#elif MISUSE == 27  // g++ 12 destroys a temporary struct twice
  co_await client.async_call("put", keyed{"key", 1});
#elif MISUSE == 28  // a mutable char array
  char name[8] = "key";
  co_await client.async_call("get", name);
#else
  const keyed argument{"key", 1};
  co_await client.async_call(put, argument);
  client.async_call(put, {.key = "key", .number = 1}, [](const std::exception_ptr&) {});
#endif
}
