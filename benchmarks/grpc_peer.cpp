// Unary calls over gRPC's completion queues, with one thread at each end. They carry raw bytes, as cofab's do, so no
// time goes to protobuf.
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <deque>
#include <optional>

#include "harness.hpp"
#include "measure/process.hpp"

namespace cofab::bench {
namespace {

constexpr const char* echo_method = "/bench.Echo/Echo";

/// What gRPC's generator makes of a service with one raw method.
class echo_service final : public grpc::Service {
 public:
  echo_service() {
    AddMethod(new grpc::internal::RpcServiceMethod(echo_method, grpc::internal::RpcMethod::NORMAL_RPC, nullptr));
    MarkMethodRaw(0);
  }
  using Service::RequestAsyncUnary;
};

struct served {
  grpc::ServerContext context;
  grpc::ByteBuffer request;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder{&context};
  bool answered = false;
};

struct called {
  measure::clock::time_point began = measure::clock::now();
  grpc::ClientContext context;
  grpc::ByteBuffer reply;
  grpc::Status status;
  std::unique_ptr<grpc::ClientAsyncResponseReader<grpc::ByteBuffer>> reader;
};

void serve(std::size_t depth, const measure::announce& listening) {
  echo_service service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port).RegisterService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  std::deque<std::optional<served>> slots(2 * depth);
  const auto await_call = [&](std::optional<served>& slot) {
    served& next = slot.emplace();
    service.RequestAsyncUnary(0, &next.context, &next.request, &next.responder, queue.get(), queue.get(), &slot);
  };
  std::ranges::for_each(slots, await_call);
  listening(std::to_string(port));
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) {
    auto& slot = *static_cast<std::optional<served>*>(tag);
    if (!ok || !slot || std::exchange(slot->answered, true)) {
      await_call(slot);
    } else {
      slot->responder.Finish(slot->request, grpc::Status::OK, tag);
    }
  }
}

std::vector<figures> run(const arguments& given) {
  const std::size_t size = given.sizes.front();
  const std::size_t depth = std::max<std::size_t>(given.depth, 1);
  measure::local_server server([depth](const measure::announce& listening) { serve(depth, listening); });
  grpc::ChannelArguments direct;
  direct.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStub stub(
      grpc::CreateCustomChannel("ipv4:127.0.0.1:" + server.address(), grpc::InsecureChannelCredentials(), direct));
  grpc::CompletionQueue queue;
  const grpc::Slice bytes(std::string(size, 'x'));
  const grpc::ByteBuffer request(&bytes, 1);
  std::deque<std::optional<called>> slots(depth);

  figures found = measure_round(given.duration, size, [&](measure::meter& pace) {
    std::size_t in_flight = 0;
    const auto call = [&](std::optional<called>& slot) {
      if (!pace.admit()) return;
      called& next = slot.emplace();
      next.reader = stub.PrepareUnaryCall(&next.context, echo_method, request, &queue);
      next.reader->StartCall();
      next.reader->Finish(&next.reply, &next.status, &slot);
      ++in_flight;
    };
    std::ranges::for_each(slots, call);
    void* tag = nullptr;
    for (bool ok = false; in_flight != 0 && queue.Next(&tag, &ok); --in_flight) {
      auto& slot = *static_cast<std::optional<called>*>(tag);
      if (!slot || !slot->status.ok() || slot->reply.Length() != size) throw std::runtime_error("a gRPC call failed");
      pace.lap(slot->began);
      call(slot);
    }
    return pace.admitted();
  });
  server.stop();
  return {std::move(found)};
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  return cofab::bench::run_program(argc, argv, "gRPC on loopback", {"rpc"}, cofab::bench::run);
}
