// Meshes of real processes: the example, `cofab perf all-to-all`, and members in network namespaces.
#include <unistd.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <thread>

#include "support/environment.hpp"
#include "support/process.hpp"

namespace test {
namespace {

using command = std::vector<std::string>;

command operator+(command first, const command& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

std::size_t occurrences(std::string_view text, std::string_view part) {
  std::size_t count = 0;
  for (std::size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

bool has_open_mpi() { return contains(run_program({"mpirun", "--version"}).output, "Open MPI"); }

command under_mpirun(unsigned ranks) {
  return {"env",
          "--unset=COFAB_SECRET",
          "COFAB_SPIN=0",
          "mpirun",
          "--allow-run-as-root",
          "--oversubscribe",
          "--mca",
          "oob_tcp_if_include",
          "lo",
          "--host",
          "localhost",
          "-n",
          std::to_string(ranks)};
}

/// Three hosts on a bridge, which lives in the first.
class three_hosts {
 public:
  three_hosts() {
    made_ = true;
    for (unsigned host = 0; host < 3; ++host) ip({"netns", "add", name(host)});
    ip({"-n", name(0), "link", "add", "net0", "type", "bridge"});
    for (unsigned host = 0; host < 3; ++host) {
      const std::string port = fmt::format("port{}", host);
      if (host != 0) {
        ip({"-n", name(0), "link", "add", port, "type", "veth", "peer", "name", "net0", "netns", name(host)});
        ip({"-n", name(0), "link", "set", port, "master", "net0", "up"});
      }
      ip({"-n", name(host), "address", "add", fmt::format("10.71.0.{}/24", host + 1), "dev", "net0"});
      for (const char* device : {"lo", "net0"}) ip({"-n", name(host), "link", "set", device, "up"});
    }
  }
  three_hosts(const three_hosts&) = delete;
  three_hosts& operator=(const three_hosts&) = delete;
  ~three_hosts() {
    for (unsigned host = 0; host < 3; ++host) run_program({"ip", "netns", "delete", name(host)});
  }

  explicit operator bool() const { return made_; }
  [[nodiscard]] const std::string& file() const { return file_.path(); }
  [[nodiscard]] static command on(unsigned host) {
    return {"ip", "netns", "exec", name(host), "env", "-u", "COFAB_NICS", "COFAB_PROVIDER=tcp"};
  }
  void plug(unsigned host, bool in) {
    ip({"-n", name(0), "link", "set", fmt::format("port{}", host), in ? "up" : "down"});
  }

 private:
  static std::string name(unsigned host) { return fmt::format("cofab-mesh-{}-{}", ::getpid(), host); }
  void ip(const command& arguments) { made_ = made_ && run_program(command{"ip"} + arguments).status == 0; }

  bool made_ = false;
  temporary_file file_{"# the test's hosts\r\n10.71.0.1\r\n\r\n 10.71.0.2:9000 \r\n10.71.0.3 slots=1\r\n"};
};

constexpr const char* no_namespaces = "making network namespaces takes root and the ip command";

void check_all_to_all(const std::string& output, std::size_t ranks, std::size_t bytes_a_link) {
  const auto result = nlohmann::json::parse(output);
  CHECK(result["verified"].get<bool>());
  CHECK(result["bytes"].get<std::size_t>() == ranks * (ranks - 1) * bytes_a_link);
  REQUIRE(result["matrix"].size() == ranks);
  std::multiset<double> rates;
  for (std::size_t from = 0; from < ranks; ++from) {
    CHECK(result["matrix"][from].at(from).is_null());
    for (const auto& rate : result["matrix"][from]) {
      if (!rate.is_null()) rates.insert(rate.get<double>());
    }
  }
  REQUIRE(rates.size() == ranks * (ranks - 1));
  CHECK(*rates.begin() > 0);
  const auto& slowest = result["slowest"];
  CHECK(result["matrix"][slowest["from"].get<std::size_t>()][slowest["to"].get<std::size_t>()].get<double>() ==
        *rates.begin());
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    std::ifstream stat(entry.path() / "stat");
    pid_t id = 0;
    pid_t its_parent = 0;
    std::string skipped;
    if (stat >> id >> skipped >> skipped >> its_parent && its_parent == parent) found.push_back(id);
  }
  return found;
}

TEST_CASE("the mesh example verifies three ranks with one registration each") {
  const outcome ran = run_program({"env", "--unset=COFAB_SECRET", MESH_EXAMPLE, "--host", host(), "--size", "64K"});
  CAPTURE(ran.output);
  CHECK(ran.status == 0);
  CHECK(occurrences(ran.output, " yes\n") == 6);
  CHECK(occurrences(ran.output, "provider " + provider()) == 3);
  CHECK(occurrences(ran.output, "registrations") == 3);
  if (provider() == "tcp" && !emulated()) CHECK(occurrences(ran.output, "domains 1, registrations 1\n") == 3);
}

TEST_CASE("the mesh example verifies 40 ranks") {
  SKIP_UNLESS(!emulated(), "40 processes are too many for an emulated machine");
  const outcome ran = run_program({MESH_EXAMPLE, "--host", host(), "--ranks", "40", "--size", "4K"});
  CHECK_MESSAGE(ran.status == 0, ran.output);
  CHECK(occurrences(ran.output, " yes\n") == 40 * 39);
}

TEST_CASE("the mesh example ends with all its processes on Ctrl-C, and fails if one dies") {
  for (const bool interrupt : {true, false}) {
    process example({MESH_EXAMPLE, "--host", host(), "--size", "64M"}, true);
    std::vector<pid_t> ranks;
    while ((ranks = children_of(example.id())).size() < 3) std::this_thread::sleep_for(1ms);
    ::kill(ranks[0], interrupt ? SIGSTOP : SIGKILL);  // Stopped, it keeps the others from finishing.
    if (interrupt) example.signal(SIGINT);
    const std::string output = example.read_all();
    CHECK(example.wait() == (interrupt ? 130 : 1));
    if (interrupt) CHECK(output == "");
    for (const pid_t rank : ranks) CHECK(::kill(rank, 0) == -1);
  }
}

TEST_CASE("the mesh example starts under mpirun with no addresses") {
  SKIP_UNLESS(HAS_PMIX && has_open_mpi(), "it takes Open MPI, and a build with PMIx");
  const outcome ran = run_program(under_mpirun(3) + command{MESH_EXAMPLE, "--host", host(), "--size", "4K"});
  CHECK_MESSAGE(ran.status == 0, ran.output);
  CHECK(occurrences(ran.output, " yes\n") == 6);
}

const command example_on_loopback{MESH_EXAMPLE, "--host", "127.0.0.1", "--size", "4K"};
const command slurm_step{"SLURM_JOB_ID=4100", "SLURM_STEP_ID=2", "SLURM_STEP_NODELIST=127.0.0.[1-3]"};
const command slurm_task = slurm_step + command{"SLURM_STEP_NUM_TASKS=1", "SLURM_PROCID=0"};

bool has_own_network() { return run_program({"unshare", "--net", "--map-root-user", "true"}).status == 0; }

/// Runs the example with each of `ranks` in the variable `counter`. The meeting's port is the job's, so only a network
/// of the test's own is sure to have it free.
std::string as_ranks(const command& variables, const std::string& counter, const std::string& ranks) {
  const std::string script =
      fmt::format("ip link set lo up; for {0} in {1}; do export {0}; \"$@\" & done; wait", counter, ranks);
  return run_program(command{"unshare", "--net", "--map-root-user", "env"} + variables +
                     command{"sh", "-c", script, "sh"} + example_on_loopback)
      .output;
}

TEST_CASE("the mesh example starts from the variables of a plain srun, and gives up on a task that never comes") {
  SKIP_UNLESS(has_own_network(), "it takes a network namespace");
  const command step = slurm_step + command{"SLURM_STEP_NUM_TASKS=3"};
  const std::string whole = as_ranks(step, "SLURM_PROCID", "2 0 1");
  CHECK_MESSAGE(occurrences(whole, " yes\n") == 6, whole);
  const std::string partial = as_ranks(step + command{"COFAB_CONNECT_TIMEOUT=300"}, "SLURM_PROCID", "0 2");
  CHECK_MESSAGE(occurrences(partial, "not every rank called") == 2, partial);
  const std::string twice = as_ranks(step + command{"COFAB_CONNECT_TIMEOUT=300"}, "SLURM_PROCID", "0 2 2");
  CHECK_MESSAGE(contains(twice, "two processes claim rank 2"), twice);
}

TEST_CASE("the mesh example starts from torchrun's variables, alone and inside a Slurm task") {
  SKIP_UNLESS(has_own_network(), "it takes a network namespace");
  const command torchrun{"TORCHELASTIC_RUN_ID=my job", "WORLD_SIZE=3", "MASTER_ADDR=localhost", "MASTER_PORT=29500"};
  for (const command& around : {command{}, slurm_task}) {
    const std::string output = as_ranks(around + torchrun, "RANK", "2 0 1");
    CHECK_MESSAGE(occurrences(output, " yes\n") == 6, output);
  }
}

TEST_CASE(
    "the mesh example starts under MPICH's mpiexec, inside a Slurm task, and gives up on a rank that never comes") {
  SKIP_UNLESS(run_program({"mpiexec.hydra", "--version"}).status == 0, "it takes MPICH");
  const command mpiexec{"mpiexec.hydra", "-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1", "-n"};
  const command example{MESH_EXAMPLE, "--host", host(), "--size", "4K"};
  const outcome ran =
      run_program(mpiexec + command{"3", "env", "-u", "COFAB_SECRET", "COFAB_SPIN=0"} + slurm_task + example);
  CHECK_MESSAGE(ran.status == 0, ran.output);
  CHECK_MESSAGE(occurrences(ran.output, " yes\n") == 6, ran.output);
  const outcome alone = run_program(mpiexec + command{"1", "env", "COFAB_CONNECT_TIMEOUT=50"} + example +
                                    command{":", "-n", "1", "sleep", "600"});
  CHECK(alone.status != 0);
  CHECK_MESSAGE(contains(alone.output, "not every rank called"), alone.output);
}

TEST_CASE("a rank whose fellow never joins under mpirun gives up, and says why") {
  SKIP_UNLESS(HAS_PMIX && has_open_mpi(), "it takes Open MPI, and a build with PMIx");
  const outcome ran = run_program(under_mpirun(1) + command{"env", "COFAB_CONNECT_TIMEOUT=50", MESH_EXAMPLE, "--host",
                                                            host(), ":", "-n", "1", "sleep", "600"});
  CHECK(ran.status != 0);
  CHECK_MESSAGE(contains(ran.output, "not every rank called"), ran.output);
}

TEST_CASE("all-to-all prints its matrix, total and slowest link under mpirun") {
  SKIP_UNLESS(HAS_PMIX && has_open_mpi(), "it takes Open MPI, and a build with PMIx");
  const outcome ran =
      run_program(under_mpirun(3) + command{COFAB_TOOL, "perf", "all-to-all", "--verify", "--size=64K"});
  CAPTURE(ran.output);
  CHECK(ran.status == 0);
  CHECK(occurrences(ran.output, "\nfrom ") == 3);
  CHECK(occurrences(ran.output, "\ntotal: 6.3 MB in ") == 1);
  CHECK(occurrences(ran.output, "\nslowest link: ") == 1);
}

TEST_CASE("all-to-all verifies 40 ranks under mpirun") {
  SKIP_UNLESS(HAS_PMIX && has_open_mpi(), "it takes Open MPI, and a build with PMIx");
  SKIP_UNLESS(!emulated(), "40 processes are too many for an emulated machine");
  process job(under_mpirun(40) + command{COFAB_TOOL, "perf", "all-to-all", "--verify", "--json", "--host", host(),
                                         "--size=16K", "--count=2"});
  const std::string output = job.read_all();
  REQUIRE(job.wait() == 0);
  check_all_to_all(output, 40, 32 * KiB);
}

TEST_CASE("all-to-all names what is wrong with its arguments") {
  const temporary_file hosts("127.0.0.1\n127.0.0.1 4\n");
  const std::initializer_list<std::pair<command, const char*>> cases{
      {{}, "mpirun"},
      {{"--host-file", hosts.path()}, "--rank"},
      {{"--host-file", hosts.path(), "--rank", "0"}, "line 2"},
      {{"--hosts", "127.0.0.1,127.0.0.1", "--rank", "2"}, "no rank 2"},
      {{"--size", "1,2"}, "one --size"},
  };
  for (const auto& [arguments, words] : cases) {
    const outcome ran = run_program(command{COFAB_TOOL, "perf", "all-to-all"} + arguments);
    CHECK(ran.status == 1);
    CHECK_MESSAGE(contains(ran.output, words), ran.output);
  }
}

TEST_CASE("all-to-all and the example run from a list, in three network namespaces") {
  const three_hosts hosts;
  SKIP_UNLESS(hosts, no_namespaces);
  const auto tool = [&](unsigned rank, const char* option) {
    return three_hosts::on(rank) + command{COFAB_TOOL,          "perf", "all-to-all",  "--json",     "--verify",
                                           "--size=4K",         option, "--host-file", hosts.file(), "--rank",
                                           std::to_string(rank)};
  };
  SUBCASE("all-to-all") {
    process last(tool(2, "--count=2"));
    process first(tool(0, "--count=2"));
    CHECK(run_program(tool(1, "--count=2")).status == 0);
    check_all_to_all(first.read_all(), 3, 8 * KiB);
    CHECK(first.wait() == 0);
    CHECK(last.wait() == 0);
  }
  SUBCASE("ranks that disagree") {
    process first(tool(0, "--count=2"), true);
    process last(tool(2, "--count=2"), true);
    CHECK(contains(run_program(tool(1, "--count=3")).output, "give every rank the same"));
    CHECK(first.wait() == 1);
    CHECK(last.wait() == 1);
  }
  SUBCASE("ranks that never start") {
    const outcome alone = run_program(tool(0, "--timeout=1"));
    CHECK(alone.status == 1);
    CHECK(contains(alone.output, "rank 1 at 10.71.0.2:9000: "));
  }
  SUBCASE("the example") {
    const command example{MESH_EXAMPLE, "--size", "4K", "--hosts", "10.71.0.1,10.71.0.2", "--rank"};
    process other(three_hosts::on(1) + example + command{"1"});
    CHECK(contains(run_program(three_hosts::on(0) + example + command{"0"}).output, " yes\n"));
    CHECK(other.wait() == 0);
  }
}

TEST_CASE("three members in network namespaces heal after one is killed and restarted, and after a cable is pulled") {
  three_hosts hosts;
  SKIP_UNLESS(hosts, no_namespaces);
  std::array<std::optional<process>, 3> members;
  const auto start = [&](unsigned rank) {
    members[rank].emplace(three_hosts::on(rank) + command{fmt::format("COFAB_PEER_TIMEOUT={}ms", patient(3s).count())} +
                          process::in_role("member", {hosts.file(), std::to_string(rank)}));
  };
  // A second failure may follow the first while the members find each other again.
  const auto next_news = [&](unsigned rank) {
    for (;;) {
      if (std::string line = members[rank]->read_line(); line != "member lost") return line;
    }
  };
  for (const unsigned rank : {2U, 0U, 1U}) start(rank);
  for (auto& member : members) REQUIRE(member->read_line() == "verified 3");

  members[1].reset();
  for (const unsigned rank : {0U, 2U}) REQUIRE(members[rank]->read_line() == "member lost");
  start(1);
  for (const unsigned rank : {0U, 2U}) {
    REQUIRE(next_news(rank) == "restarted 1");
    REQUIRE(next_news(rank) == "verified 3");
  }
  REQUIRE(members[1]->read_line() == "verified 3");

  hosts.plug(2, false);
  for (auto& member : members) REQUIRE(member->read_line() == "member lost");
  hosts.plug(2, true);
  for (const unsigned rank : {0U, 1U, 2U}) CHECK(next_news(rank) == "verified 3");
}

}  // namespace
}  // namespace test
