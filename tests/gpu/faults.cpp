// What is refused, and how cofab lives beside the program's own use of CUDA.
#include <dlfcn.h>
#include <sys/wait.h>

#include "cuda/releases.hpp"
#include "gpu/program.hpp"
#include "support/process.hpp"

namespace test::cuda {
namespace {

using cofab::region;
using cofab::session;

/// Runs another test in a process of its own, where CUDA has not been used.
void run_alone(const std::string& name) {
  const outcome ended = run_program({"/proc/self/exe", "--no-skip", "--test-case=" + name});
  INFO(ended.output);
  CHECK((ended.status == 0 && contains(ended.output, "1 passed, 0 failed")));
}

task<> exchange(stage& s, session a, session b, int gpu) {
  const region here = s.client.allocate_on(gpu, 2 * MiB);
  const region there = s.server.allocate_on(gpu, 2 * MiB, access::remote_write);
  put(here, 1);
  co_await a.async_write(here, there.remote());
  CHECK(holds(there, 1));
  const pending sent;
  b.async_send(there, sent.token());
  co_await a.async_receive_into(here);
  CHECK(co_await sent.result() == success);
}

TEST_CASE("what cannot be done with GPU memory is refused with the cause") {
  use_gpu(0);
  service s;
  CHECK(contains(refusal_of([&] { (void)s.client.allocate_on(gpu_count(), 1); }).text, "there is no GPU"));
  CHECK(refusal_of([&] { (void)s.client.allocate_on(0, MiB * MiB); }).code == errc::out_of_resources);
  CHECK(contains(refusal_of([&] { (void)s.client.allocate(1).after(nullptr); }).text, "host memory"));
  const auto memory = allocate(2 * MiB, allocator::expandable);
  CHECK(contains(refusal_of([&] { (void)s.client.register_memory({memory.get(), 1024 * MiB}); }).text,
                 "are mapped on GPU 0"));
  CHECK(refusal_of([&] { (void)cofab::runtime(s.io, {.max_staging_bytes = MiB}); }).code == errc::invalid_option);
  s.run_client([&s](rpc::client client) -> task<> {
    const session a = client.peer().lane(1);
    const region there = s.server.allocate_on(0, 64, access::remote_read_write);
    const std::error_code atomic = co_await error_of(a.async_fetch_add(there.remote(), 1));
    CHECK((atomic == errc::not_supported && contains(atomic.message(), "GPU")));

    const region here = s.client.allocate_on(0, 64);
    const std::array parts{asio::const_buffer("a", 1), asio::const_buffer(here.bytes().data(), 8)};
    CHECK(!a.try_send(here.bytes()));
    CHECK(co_await error_of(a.async_send(here.bytes())) == errc::bytes_on_gpu);
    CHECK(co_await error_of(a.async_send_gather(parts)) == errc::bytes_on_gpu);
    CHECK(co_await error_of(a.async_write_and_notify({}, here.bytes())) == errc::bytes_on_gpu);
    const cofab::stream bytes(a);
    CHECK(co_await error_of(bytes.async_read_some(asio::buffer(here.bytes().data(), 8))) == errc::bytes_on_gpu);
    CHECK(refusal_of([&] { client.async_call("echo", here.bytes(), asio::detached); }).code == errc::bytes_on_gpu);
    co_await check_echo(client);
  });
}

TEST_CASE("memory of a context that the program made is refused") {
  SKIP_UNLESS(stand_in(), "a real context is slow to make, and changes later tests");
  gpu_stage s;
  void* context = nullptr;
  REQUIRE(call("cuCtxCreate_v2", &context, 0U, 0) == 0);
  const auto memory = allocate(64);
  CHECK(contains(refusal_of([&] { (void)s.client.register_memory({memory.get(), 64}); }).text, "primary context"));
  driver().pop_context(&context);
}

TEST_CASE("connecting and moving GPU memory break no graph capture") {
  gpu_stage s;
  s.run([&s]() -> task<> {
    for (const bool blocking : {false, true}) {
      const stream captured = make_stream(blocking);
      const stream other = make_stream();
      const auto memory = allocate(2 * MiB);
      const region before = s.client.register_memory({memory.get(), 2 * MiB});
      put(before, 1);
      REQUIRE(call("cuStreamBeginCapture_v2", captured.get(), 0) == 0);
      const auto [a, b] = co_await connect(s.client, s.server);
      const region here = s.client.register_memory({memory.get(), 2 * MiB});
      const region there = s.server.allocate_on(0, 2 * MiB, access::remote_write);
      co_await a.async_write(here.after(other.get()), there.remote());
      CHECK(co_await error_of(a.async_send(here.after(captured.get()))) == errc::stream_capturing);
      // The default stream is ordered with every blocking one, so it is part of that capture.
      const std::error_code by_default = co_await error_of(a.async_write(here, there.remote()));
      CHECK(by_default == (blocking ? make_error_code(errc::stream_capturing) : success));
      void* graph = nullptr;
      CHECK(call("cuStreamEndCapture", captured.get(), &graph) == 0);
      CHECK(holds(there, 1));
    }
  });
}

TEST_CASE("allocating, sending and freeing again and again leaks nothing") {
  SKIP_UNLESS(stand_in(), "only the stand-in counts what is held");
  use_gpu(0);
  const auto held = [] {
    cofab::detail::cuda::await_releases();
    return std::array{stand_in()->device_bytes.load(), stand_in()->locked_bytes.load(), stand_in()->events.load()};
  };
  const auto before = held();
  {
    stage s;
    s.run_connected([&](session a, session b) -> task<> {
      co_await exchange(s, a, b, 0);
      const std::size_t descriptors = open_descriptors();
      for (std::size_t round = 0; round < scaled(30, 3); ++round) co_await exchange(s, a, b, 0);
      CHECK(open_descriptors() <= descriptors + 4);  // A rail may open meanwhile.
    });
  }
  // The thread that copies may still be letting go of its last task.
  const auto limit = std::chrono::steady_clock::now() + patient(5s);
  while (held() != before && std::chrono::steady_clock::now() < limit) std::this_thread::yield();
  CHECK(held() == before);
}

TEST_CASE("alone: host memory" * doctest::skip()) {
  stage s;
  std::vector<std::byte> memory(64);
  CHECK(!s.client.register_memory(memory).gpu());
  CHECK(::dlopen(cofab::detail::cuda::driver_file, RTLD_LAZY | RTLD_NOLOAD) == nullptr);
  int count = 0;
  REQUIRE(driver().device_count(&count) != 0);
  CHECK(!s.client.register_memory(memory).gpu());
  CHECK(driver().device_count(&count) != 0);
}
TEST_CASE("a program that uses no GPU neither loads nor initialises the driver") {
  SKIP_UNLESS(variable("LD_PRELOAD").empty(), "the driver is preloaded");
  run_alone("alone: host memory");
}

TEST_CASE("alone: GPU 1" * doctest::skip()) {
  use_gpu(1);
  stage s;
  s.run_connected([&s](session a, session b) { return exchange(s, a, b, 1); });
  unsigned flags = 0;
  int active = 1;
  CHECK((call("cuDevicePrimaryCtxGetState", 0, &flags, &active) == 0 && active == 0));
}
TEST_CASE("a program that uses only GPU 1 gets no context on GPU 0") {
  SKIP_UNLESS(gpu_count() > 1, "there is one GPU");
  run_alone("alone: GPU 1");
}

TEST_CASE("alone: a fault" * doctest::skip()) {
  const captured_log log;
  gpu_stage s(cofab::options{.gpu_direct = false});
  s.run_connected([&](session a, session b) -> task<> {
    const region here = s.client.allocate_on(0, MiB);
    const region there = s.server.allocate_on(0, MiB, access::remote_read_write);
    const region host = s.client.allocate(MiB);
    const stream busy = make_stream();
    const long_kernel kernel(busy.get());
    const held_copies held;
    const std::array<pending, 4> started;
    a.async_write(here.after(busy.get()), there.remote(), started[0].token());
    a.async_write(host, there.remote(), started[1].token());
    a.async_send(here.after(busy.get()), started[2].token());
    a.async_receive_into(here.after(busy.get()), started[3].token());
    co_await b.async_send("kept");
    co_await eventually(s.client, [] { return stand_in()->held_copies != 0; });
    stand_in()->has_faulted = true;
    for (const pending& next : started) CHECK(co_await next.result() == errc::gpu_failure);
    CHECK(co_await error_of(a.async_read(there.remote(), host)) == errc::gpu_failure);
    CHECK(co_await error_of(a.async_send(here)) == errc::gpu_failure);
    CHECK((co_await a.async_receive()).text() == "kept");
    co_await there.async_revoke();
    co_await round_trip(a, b);
  });
  CHECK(std::ranges::any_of(log.lines,
                            [](const std::string& line) { return contains(line, "CUDA_ERROR_ILLEGAL_ADDRESS"); }));
}
TEST_CASE("after a kernel's fault, GPU operations fail with the cause and the session goes on") {
  SKIP_UNLESS(stand_in(), "only the stand-in faults on demand");
  run_alone("alone: a fault");
}

TEST_CASE("a forked child is told that CUDA is not for it, and its parent goes on") {
  SKIP_UNLESS(!on_device(), "a child cannot use its parent's RDMA devices either");
  gpu_stage s;
  const region memory = s.client.allocate_on(0, 64);
  s.run_connected([&s](session a, session b) { return exchange(s, a, b, 0); });
  const pid_t child = ::fork();
  if (child == 0) {
    asio::io_context io{1};
    const cofab::runtime fresh(io);
    std::vector<std::byte> host(64);
    const bool is_right =
        contains(refusal_of([&] { (void)fresh.allocate_on(0, 1); }).text, "spawn") &&
        refusal_of([&] { (void)fresh.register_memory(memory.bytes()); }).code == errc::process_changed &&
        !fresh.register_memory(host).gpu();
    ::_exit(is_right ? 0 : 1);
  }
  int status = 1;
  CHECK((::waitpid(child, &status, 0) == child && status == 0));
  s.run_connected([&s](session a, session b) { return exchange(s, a, b, 0); });
}

TEST_CASE("an io_context may end while GPU operations wait for a stream") {
  use_gpu(0);
  const stream busy = make_stream();
  const auto memory = allocate(MiB);
  const long_kernel kernel(busy.get());
  const auto token = std::make_shared<int>();
  {
    service s;
    const region here = s.client.register_memory({memory.get(), MiB}, access::remote_write).after(busy.get());
    const region there = s.server.allocate(MiB, access::remote_write);
    const auto keep = [token](auto... /*never called*/) {};
    asio::co_spawn(s.io, s.dial(), [&](const std::exception_ptr& failure, const rpc::client& client) {
      REQUIRE(!failure);
      client.peer().async_write(here, there.remote(), keep);
      client.peer().lane(1).async_send(here, keep);
      client.peer().lane(1).async_receive_into(here, keep);
      client.async_call("echo", "", rpc::loan(here), keep);
      s.client.async_wait_ready(here, keep);
      s.io.stop();
    });
    s.io.run();
    CHECK(token.use_count() == 7);
  }
  CHECK(token.use_count() == 1);
}

}  // namespace
}  // namespace test::cuda
