// Which way GPU memory goes, and that cofab says so.
#include "gpu/program.hpp"

namespace test::cuda {
namespace {

using cofab::region;
using cofab::session;

/// Soft-RoCE takes a dmabuf only from the stand-in, which must then come before rdma-core.
bool can_go_direct() { return on_device() && stand_in() && contains(variable("LD_PRELOAD"), "libcuda"); }

bool mentions(const captured_log& log, std::string_view part) {
  return std::ranges::any_of(log.lines, [part](const std::string& line) { return contains(line, part); });
}

TEST_CASE("direct: a NIC moves GPU memory without a copy, but for what the CPU would carry") {
  SKIP_UNLESS(can_go_direct(), "this takes Soft-RoCE, with the stand-in preloaded");
  gpu_stage s;
  s.run_connected([&s](session a, session b) -> task<> {
    co_await warm_rail(s, a);
    // Chunks are multiples of 16 KiB, so this would end in a post that is small enough to be copied.
    constexpr std::size_t size = (64 * KiB) + 10;
    const auto ours = allocate(4 * MiB, allocator::expandable);
    const region here = s.client.register_memory({ours.get() + (2 * MiB) - 1000, size});
    const region there = s.server.allocate_on(0, 3 * size, access::remote_read_write);
    put(here, 1);
    const std::size_t copies = stand_in()->copy_calls;
    co_await a.async_write(here, there.remote());
    co_await a.async_read(there.remote().slice(size, size), here);
    CHECK(stand_in()->copy_calls == copies);
    CHECK((holds(there.slice(0, size), 1) && is_all(here, 0)));
    const pending sent;
    b.async_send(there, sent.token());
    CHECK(test::holds((co_await a.async_receive()).bytes().first(size), 1));
    CHECK(co_await sent.result() == success);
    CHECK((a.stats().gpu_bytes_direct == 2 * size && a.stats().gpu_bytes_staged == 0));
    CHECK((b.stats().gpu_bytes_direct == 3 * size && b.stats().gpu_bytes_staged == 0));
    CHECK(a.rails().front().gpus.at(0).direct);

    co_await a.async_read(there.remote(), here.slice(0, 32));
    co_await a.async_write(here.slice(0, 32), there.remote().slice(size, 32));
    CHECK(holds(there.slice(size, 32), 1));
    CHECK(a.stats().gpu_bytes_staged == 64);
  });
}

TEST_CASE("direct: memory that a NIC cannot take is staged, and a warning says why") {
  SKIP_UNLESS(can_go_direct(), "this takes Soft-RoCE, with the stand-in preloaded");
  for (const std::string_view cause : {"BAR1 may be full", "would not export", "does not order"}) {
    const captured_log log;
    gpu_stage s;
    s.run_connected([&](session a, session /*b*/) -> task<> {
      co_await warm_rail(s, a);
      const auto memory = allocate(2 * MiB, contains(cause, "export") ? allocator::stream_ordered : allocator::plain);
      stand_in()->bar_size = contains(cause, "BAR1") ? MiB : SIZE_MAX;
      stand_in()->orders_writes = !contains(cause, "order");
      const region here = s.client.register_memory({memory.get(), 2 * MiB});
      stand_in()->bar_size = SIZE_MAX;
      stand_in()->orders_writes = true;
      const region there = s.server.allocate_on(0, 2 * MiB, access::remote_write);
      put(here, 1);
      co_await a.async_write(here, there.remote());
      CHECK(holds(there, 1));
      CHECK((a.stats().gpu_bytes_staged == 2 * MiB && a.stats().gpu_bytes_direct == 2 * MiB));
      CHECK((contains(a.rails().front().gpus.at(0).reason, cause) && mentions(log, cause)));
    });
  }
}

TEST_CASE("a session says why its GPU memory is staged") {
  SKIP_UNLESS(!on_ring() && (!connectionless() || direct_rails()), "this session has no rails");
  gpu_stage s(cofab::options{.gpu_direct = false});
  s.run_connected([&s](session a, session /*b*/) -> task<> {
    const region there = s.server.allocate(MiB, access::remote_write);
    co_await a.async_write(s.client.allocate_on(0, MiB), there.remote());
    CHECK((a.stats().gpu_bytes_staged == MiB && a.stats().gpu_bytes_direct == 0));
    const cofab::gpu_path path = a.rails().front().gpus.at(0);
    CHECK(
        (!path.direct && (contains(path.reason, "gpu_direct is off") || contains(path.reason, "only on InfiniBand"))));
  });
}

TEST_CASE("between two local runtimes, expandable memory stays in shared memory") {
  const scoped_variable any_provider("COFAB_PROVIDER", std::nullopt);
  const scoped_variable any_endpoint("COFAB_ENDPOINTS", std::nullopt);
  gpu_stage s(cofab::options{.same_host = true});
  s.run_connected([&s](session a, session b) -> task<> {
    const std::size_t size = scaled(21 * MiB, 3 * MiB);
    const auto memory = allocate(size, allocator::expandable);
    const region here = s.client.register_memory({memory.get(), size});
    const region there = s.server.allocate_on(0, size, access::remote_write);
    put(here, 1);
    co_await a.async_write(here, there.remote());
    CHECK((holds(there, 1) && a.provider() == "shm" && b.stats().gpu_bytes_staged == size));
  });
}

}  // namespace
}  // namespace test::cuda
