// What it costs to let a peer at --size bytes for one request.
//
//   lend-block, lend-slice       a call that fills a pool's block, or a slice of a region that is kept
//   expose-block, expose-region  describing and dropping a pool's block, or a region that is allocated for it
#include "experiment.hpp"

namespace cofab::bench {
namespace {

constexpr std::size_t block_count = 64;

class experiment {
 public:
  experiment(const runtime& fabric, const arguments& given, const measure::local_server& server)
      : fabric_(fabric),
        given_(given),
        server_(server),
        size_(given.sizes.front()),
        blocks_(fabric, size_, block_count, access::remote_write),
        kept_(fabric.allocate(size_ * block_count, access::remote_write)) {}

  asio::awaitable<figures> run() {
    client_ = rpc::client(fabric_, co_await fabric_.async_connect(server_.address()));
    co_await round(given_.duration / 5);
    co_return co_await round(given_.duration);
  }

 private:
  asio::awaitable<figures> round(measure::seconds length) {
    const bool lends = given_.mode.starts_with("lend");
    const bool takes_block = given_.mode.ends_with("block");
    measure::meter pace(length);
    std::uint64_t done = 0;
    for (; pace.admit(); ++done) {
      region memory;
      if (takes_block) {
        memory = blocks_.try_acquire();
      } else {
        memory = lends ? kept_.slice(0, size_) : fabric_.allocate(size_, access::remote_write);
      }
      if (lends) {
        co_await client_.async_call<void>("fill", "", rpc::loan(memory));
      } else {
        memory.bytes().front() = std::byte{1};
        (void)memory.remote();
        // Revocations finish on the loop.
        if (done % (block_count / 2) == 0) co_await asio::post(fabric_.get_executor(), asio::use_awaitable);
      }
    }
    co_return figures_of(pace, size_, done);
  }

  runtime fabric_;
  const arguments& given_;
  const measure::local_server& server_;
  std::size_t size_;
  pool blocks_;
  region kept_;
  rpc::client client_;
};

void serve(const arguments& given, const measure::announce& listening) {
  asio::io_context io{1};
  const runtime fabric(io, {.provider = given.provider});
  const rpc::server server(fabric);
  server.add("fill", [source = fabric.allocate(given.sizes.front())](const rpc::call& call) {
    return call.async_write(source, 0, 0);
  });
  const listener door = fabric.listen("127.0.0.1:0");
  listening(door.address());
  server.serve(door);
  io.run();
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  using namespace cofab::bench;
  return run_program(argc, argv, "Letting a peer at memory for one request",
                     {"lend-block", "lend-slice", "expose-block", "expose-region"},
                     run_against_server<experiment, serve>);
}
