// The programs' checks can fail: the test plays a rank that says it has written, and has not.
#include "cluster.hpp"
#include "support/process.hpp"

namespace test {
namespace {

/// Runs the program as rank 0, against `play` as rank 1.
outcome run_against(std::vector<std::string> command, const std::function<task<>(cofab::mesh, cofab::region)>& play) {
  cluster all(2);
  all.listeners[0] = {};
  command.insert(command.end(), {"--size=4K", "--rank=0", fmt::format("--hosts={}", fmt::join(all.addresses, ","))});
  process program(command, true);
  all.run([&]() -> task<> {
    const cofab::region memory = all.runtimes[1].allocate(8 * KiB, access::remote_write);
    all.start(1);
    co_await play(all.members[1], memory);
    co_await all.members[1].async_barrier();
    co_await all.members[1].async_close();
  });
  std::string output = program.read_all();
  return {program.wait(), std::move(output)};
}

task<> play_example(cofab::mesh mesh, cofab::region memory) {
  co_await mesh.async_all_gather(memory.remote().encode());
  for (int echo = 0; echo < 100; ++echo) {
    const cofab::message question = co_await mesh.peer(0).async_receive();
    co_await mesh.peer(0).async_send(question.bytes());
  }
  co_await mesh.async_barrier();
}

task<> play_all_to_all(cofab::mesh mesh, cofab::region memory) {
  co_await mesh.async_all_gather("--size 4K --count 1 --verify");
  co_await mesh.async_all_gather(memory.remote().encode());
  co_await mesh.peer(0).async_send("ready");
  co_await mesh.peer(0).lane(1).async_send("landed");
  co_await mesh.peer(0).lane(2).async_send(R"({"writing": [1, 0], "corrupted": [], "elapsed": 1})");
}

TEST_CASE("the mesh example fails on bytes that are wrong") {
  const outcome ran = run_against({MESH_EXAMPLE}, play_example);
  CHECK(ran.status == 1);
  CHECK_MESSAGE(contains(ran.output, "NO, at byte"), ran.output);
}

TEST_CASE("all-to-all --verify fails on bytes that are wrong") {
  const outcome ran = run_against({COFAB_TOOL, "perf", "all-to-all", "--verify", "--count=1"}, play_all_to_all);
  CHECK(ran.status == 1);
  CHECK_MESSAGE(contains(ran.output, "rank 0 received wrong bytes from rank 1"), ran.output);
}

}  // namespace
}  // namespace test
