// Boost.Beast and cofab on one io_context: each HTTP request becomes a call to a cofab server. It needs a cofab that
// was built with -Dasio=boost.
//
//   http_gateway 8080
//   curl http://127.0.0.1:8080/world
#include <cofab/cofab.hpp>

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>

#include <iostream>

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using namespace std::chrono_literals;

namespace {

asio::awaitable<void> answer(tcp::socket client, cofab::rpc::channel backend) {
  boost::beast::flat_buffer buffer;
  http::request<http::empty_body> request;
  co_await http::async_read(client, buffer, request, cofab::within(10s));

  http::response<http::string_body> response(http::status::ok, request.version());
  response.set(http::field::content_type, "text/plain");
  const std::string name(request.target().substr(1));
  try {
    response.body() = co_await backend.async_call<std::string>("greet", name, cofab::within(1s));
  } catch (const boost::system::system_error& failure) {
    response.result(failure.code() == cofab::errc::timed_out ? http::status::gateway_timeout
                                                             : http::status::bad_gateway);
    response.body() = failure.what();
  }
  response.prepare_payload();
  co_await http::async_write(client, response, cofab::within(10s));
}

asio::awaitable<void> serve(cofab::runtime runtime, std::uint16_t port) {
  const cofab::listener listener = runtime.listen("127.0.0.1:0");
  const cofab::rpc::server server(runtime);
  server.add("greet", [](std::string name) -> asio::awaitable<std::string> {
    if (name.empty()) throw cofab::rpc::status(std::errc::invalid_argument, "there is nobody to greet");
    co_return "hello, " + name;
  });
  server.serve(listener);

  const cofab::rpc::channel backend(runtime, listener.address());
  tcp::acceptor web(runtime.get_executor(), {asio::ip::address_v4::loopback(), port});
  std::cout << "http://" << web.local_endpoint() << '\n' << std::flush;
  for (;;) {
    tcp::socket client = co_await web.async_accept(asio::use_awaitable);
    asio::co_spawn(runtime.get_executor(), answer(std::move(client), backend), asio::detached);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const auto port = static_cast<std::uint16_t>(argc > 1 ? std::stoi(argv[1]) : 0);
  asio::io_context io{1};
  asio::co_spawn(io, serve(cofab::runtime(io), port), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  io.run();
} catch (const std::exception& failure) {
  std::cerr << "http_gateway: " << failure.what() << '\n';
  return 1;
}
