// Broadcasts from, through and into GPU memory.
#include "gpu/program.hpp"
#include "mesh/cluster.hpp"

namespace test::cuda {
namespace {

TEST_CASE("a broadcast waits for each member's stream, and passes through both kinds of memory") {
  cluster all(3);
  use_gpu(0);
  all.run([&all]() -> task<> {
    co_await all.form();
    for (const std::size_t size : {std::size_t{100}, scaled(20 * MiB, 2 * MiB) + 1}) {
      const stream filling = make_stream();
      const stream using_it = make_stream();
      const cofab::region from = all.runtimes[0].allocate_on(0, size);
      const cofab::region head = all.runtimes[1].allocate(10);
      const cofab::region rest = all.runtimes[1].allocate_on(0, size - 10);
      const cofab::region last = all.runtimes[2].allocate(size);
      put(from, size);
      long_kernel first(filling.get());
      fill_on(filling.get(), from.slice(size - 20, 20), 7);
      long_kernel second(using_it.get());
      fill_on(using_it.get(), rest, 1);

      const std::array<pending, 3> calls;
      all.members[0].async_broadcast(0, from.after(filling.get()), calls[0].token());
      all.members[1].async_broadcast(0, {head, rest.after(using_it.get())}, calls[1].token());
      all.members[2].async_broadcast(0, last, calls[2].token());
      for (long_kernel* const kernel : {&first, &second}) {
        co_await round_trip(all.members[0].peer(1), all.members[1].peer(0));
        CHECK(all_zero(head.bytes()));
        kernel->finish();
      }
      for (const pending& call : calls) CHECK_ENDS(call.result(), success);
      CHECK((holds(last.slice(0, size - 20), size) && is_all(last.slice(size - 20, 20), 7)));
      CHECK(holds(head, size));
      CHECK(std::ranges::equal(contents(rest), last.bytes().subspan(10)));
    }
  });
}

}  // namespace
}  // namespace test::cuda
