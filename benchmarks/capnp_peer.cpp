// Calls over Cap'n Proto's two-party RPC, with one thread at each end. They carry raw bytes, as cofab's do. Each
// message has a size hint, so that it is one segment, and promise pipelining is off, as in generated code for such a
// method.
#include <capnp/rpc-twoparty.h>
#include <kj/async-io.h>

#include <algorithm>
#include <stdexcept>

#include "harness.hpp"
#include "measure/process.hpp"

namespace cofab::bench {
namespace {

constexpr std::uint64_t echo_interface = 0xc0fa'b000'0000'0001;
constexpr std::uint16_t echo_method = 0;

capnp::MessageSize room_for(std::size_t bytes) { return {(bytes / sizeof(capnp::word)) + 2, 0}; }

class echo_service : public capnp::Capability::Server {
 public:
  virtual ~echo_service() = default;

  DispatchCallResult dispatchCall(std::uint64_t /*interface*/, std::uint16_t /*method*/,
                                  capnp::CallContext<capnp::AnyPointer, capnp::AnyPointer> call) override {
    const capnp::Data::Reader bytes = call.getParams().getAs<capnp::Data>();
    call.getResults(room_for(bytes.size())).setAs<capnp::Data>(bytes);
    return {.promise = kj::READY_NOW, .isStreaming = false, .allowCancellation = true};
  }
};

void serve(const measure::announce& listening) {
  kj::AsyncIoContext io = kj::setupAsyncIo();
  auto door = io.provider->getNetwork().parseAddress("127.0.0.1", 0).wait(io.waitScope)->listen();
  capnp::TwoPartyServer server(kj::heap<echo_service>());
  listening(std::to_string(door->getPort()));
  server.listen(*door).wait(io.waitScope);
}

kj::Promise<void> keep_calling(capnp::Capability::Client& service, capnp::Data::Reader bytes, measure::meter& pace,
                               measure::clock::time_point began) {
  if (!pace.admit()) return kj::READY_NOW;
  auto call =
      service.typelessRequest(echo_interface, echo_method, room_for(bytes.size()), {.noPromisePipelining = true});
  call.setAs<capnp::Data>(bytes);
  return call.send().then([&service, bytes, &pace, began](const capnp::Response<capnp::AnyPointer>& reply) {
    if (reply.getAs<capnp::Data>().size() != bytes.size()) throw std::runtime_error("a reply has the wrong size");
    return keep_calling(service, bytes, pace, pace.lap(began));
  });
}

std::vector<figures> run(const arguments& given) {
  const std::vector<kj::byte> bytes(given.sizes.front(), 'x');
  measure::local_server server(serve);
  kj::AsyncIoContext io = kj::setupAsyncIo();
  auto address = io.provider->getNetwork().parseAddress("127.0.0.1", std::stoi(server.address())).wait(io.waitScope);
  auto connection = address->connect().wait(io.waitScope);
  capnp::TwoPartyClient client(*connection);
  capnp::Capability::Client service = client.bootstrap();
  service.whenResolved().wait(io.waitScope);

  figures found = measure_round(given.duration, bytes.size(), [&](measure::meter& pace) {
    auto callers = kj::heapArrayBuilder<kj::Promise<void>>(std::max<std::size_t>(given.depth, 1));
    while (!callers.isFull())
      callers.add(keep_calling(service, {bytes.data(), bytes.size()}, pace, measure::clock::now()));
    kj::joinPromises(callers.finish()).wait(io.waitScope);
    return pace.admitted();
  });
  server.stop();
  return {std::move(found)};
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  return cofab::bench::run_program(argc, argv, "Cap'n Proto on loopback", {"rpc"}, cofab::bench::run);
}
