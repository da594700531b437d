// Runs the real session code over a simulated fabric and clock. One seed decides everything: which provider to
// behave like, which faults to inject, and the workload.
//
// Some seeds have no faults, and there nothing may fail. In others things are given up and one path fails at a time,
// and there no session may end and no bystander fail. In all of them it checks that:
// - each operation completes once, not inside a call, and never with protocol_violation;
// - neither the fabric nor a GPU's late copy touches a byte after its operation's completion, its revocation, or its
// owner's release;
// - a cancelled operation ends within cancel_grace, and nothing of a write lands after a later message or write;
// - messages arrive whole, once and in order, and a transfer that succeeded has landed;
// - a message follows its lane's writes, the loser of a race takes none, and a program that ends delivers them all;
// - a broadcast that succeeds has the root's bytes, and one that loses a member names a member;
// - no frame meets a missing receive, and unread messages stay within their window;
// - no session outlives a silent peer for too long, and no loop spins;
// - no session passes its share of a server, no call starts after its deadline, and none runs twice unless it may;
// - once the faults stop, pending work ends, and at the end no session, link, registration or timer is left.
#include <malloc.h>
#include <CLI/CLI.hpp>

#include <csignal>

#include <cofab/log.hpp>

#include "simulation/cluster.hpp"
#include "support/marks.hpp"

namespace {

struct summary {
  std::uint64_t fingerprint;
  std::uint64_t operations;
};

summary run_seed(std::uint64_t seed, bool tracing) {
  simulation::world world(seed, tracing);
  world.flawless = seed % 5 == 1;
  world.survivable = seed % 5 == 2 || seed % 10 == 5;
  world.fault_in_handshakes = seed % 100 == 27;
  world.has_gpus = seed % 7 < 2;
  simulation::cluster nodes(world);
  const auto make = seed % 5 == 0                                          ? simulation::services_workload
                    : seed % 20 == 9 || seed % 40 == 11 || seed % 40 == 17 ? simulation::broadcast_workload
                    : seed % 20 == 3 || seed % 20 == 7                     ? simulation::overload_workload
                                                                           : simulation::core_workload;
  const auto work = make(world, nodes);
  try {
    nodes.run(*work);
  } catch (const std::exception& failure) {
    simulation::fail("an exception escaped:", failure.what());
  }
  return {world.fingerprint(), nodes.operations()};
}

}  // namespace

int main(int argc, char** argv) {
  std::uint64_t first = 1;
  std::uint64_t seeds = 2000;
  std::uint64_t step = 1;
  bool tracing = false;
  bool counting = false;
  CLI::App app("Runs cofab's sessions under simulated faults, one run a seed");
  app.add_option("--first", first, "The first seed");
  app.add_option("--seeds", seeds, "How many seeds");
  app.add_option("--step", step, "From one seed to the next")->check(CLI::PositiveNumber);
  app.add_flag("--trace", tracing, "Print every event");
  app.add_flag("--marks", counting, "Print how often each marked branch was reached, not only those that never were");
  CLI11_PARSE(app, argc, argv);

  // Keeps one run's memory for the next, in place of faulting it in again.
  ::mallopt(M_MMAP_THRESHOLD, 16 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 512 << 20);
  for (const int fatal : {SIGSEGV, SIGABRT, SIGFPE})
    (void)std::signal(fatal, [](int) { simulation::fail("it crashed"); });

  cofab::set_log_level(tracing ? cofab::log_level::debug : cofab::log_level::off);

  std::uint64_t operations = 0;
  for (std::uint64_t seed = first; seed < first + (seeds * step); seed += step) {
    const summary done = run_seed(seed, tracing);
    operations += done.operations;
    if (seed % 49 == 0 && run_seed(seed, false).fingerprint != done.fingerprint) {
      fmt::print("seed {} did not replay exactly\n", seed);
      return 1;
    }
  }
  for (const auto* next = cofab::detail::mark_count::first; next; next = next->next) {
    if (counting || next->times == 0) fmt::print("reached {} times: {}\n", next->times.load(), next->name);
  }
  fmt::print("{} seeds and {} operations ran clean\n", seeds, operations);
}
