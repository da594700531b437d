// Launchers nest, and a process inherits the variables of them all: srun starts mpiexec's helpers, and either starts a
// torchrun for each host. Only the innermost one's ranks are each a single process.
#include "mesh/launcher.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <charconv>

#include <cofab/mesh.hpp>

#include "support/log.hpp"

namespace cofab::detail::launcher {
namespace {

std::string_view launcher_variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only read
  return value ? value : "";
}

bool all_set(std::initializer_list<const char*> names) {
  return std::ranges::none_of(names, [](const char* name) { return launcher_variable(name).empty(); });
}

unsigned number_from(const char* name, std::string_view text, unsigned least, unsigned most) {
  const char* const end = std::to_address(text.end());
  unsigned number = 0;
  const auto [rest, problem] = std::from_chars(std::to_address(text.begin()), end, number);
  if (problem != std::errc() || rest != end || number < least || number > most) {
    raise(errc::invalid_argument, "{}={:?} is not a number from {} to {}, as a launcher would set", name,
          launcher_variable(name), least, most);
  }
  return number;
}

unsigned launcher_number(const char* name, unsigned least, unsigned most) {
  return number_from(name, launcher_variable(name), least, most);
}

job ranks_from(const char* rank, const char* size, const char* size_on_host) {
  job found{.size = launcher_number(size, 1, mesh::max_size)};
  found.rank = launcher_number(rank, 0, found.size - 1);
  found.on_one_host = launcher_variable(size_on_host) == launcher_variable(size);
  return found;
}

/// Whether the launchers listen on it themselves.
bool launchers_use(unsigned port) {
  const std::string listed =
      fmt::format(",{},{},", launcher_variable("PMI_CONTROL_PORT"), launcher_variable("MASTER_PORT"));
  return listed.find(fmt::format(",{},", port)) != std::string::npos;
}

// Below the ports that the kernel hands out and those that PyTorch takes by default. Jobs that may share a host have
// different numbers.
std::uint16_t port_from(std::uint64_t number) {
  const auto port = [&number] { return static_cast<std::uint16_t>(20'000 + (number % 9'001)); };
  while (launchers_use(port())) number += 997;
  return port();
}

// A site's firewall may pass only the step's reserved ports. MPI takes those from the first on, so this takes the last.
std::uint16_t port_of_step(unsigned job_number, unsigned step) {
  constexpr const char* name = "SLURM_STEP_RESV_PORTS";
  const std::string_view reserved = launcher_variable(name);
  if (!reserved.empty()) {
    const unsigned last = number_from(name, reserved.substr(reserved.find_last_of("-,") + 1), 1, UINT16_MAX);
    if (!launchers_use(last)) return static_cast<std::uint16_t>(last);
  }
  return port_from((job_number * std::uint64_t{101}) + step);
}

std::optional<job> slurm_step() {
  const std::string_view hosts = launcher_variable("SLURM_STEP_NODELIST");
  if (hosts.empty()) return std::nullopt;
  const char* const size = all_set({"SLURM_STEP_NUM_TASKS"}) ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  job found = ranks_from("SLURM_PROCID", size, size);
  const unsigned job_number = launcher_number("SLURM_JOB_ID", 0, UINT32_MAX);
  const unsigned step = launcher_number("SLURM_STEP_ID", 0, UINT32_MAX);
  found.place = {fmt::format("{}.{}", job_number, step), first_host_of(hosts), port_of_step(job_number, step)};
  found.on_one_host = found.place.host == hosts;
  return found;
}

std::optional<job> torch_job() {
  if (!all_set({"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"})) return std::nullopt;
  job found = ranks_from("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE");
  found.by_torchrun = all_set({"TORCHELASTIC_RUN_ID"});
  const unsigned store = launcher_number("MASTER_PORT", 1, UINT16_MAX);
  found.place = {fmt::format("{} on port {}", launcher_variable("TORCHELASTIC_RUN_ID"), store),
                 std::string(launcher_variable("MASTER_ADDR")), port_from(store)};
  return found;
}

// A script between the launcher and this process may have closed the socket, and its number be another file's.
bool leads_to_launcher(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid != static_cast<uid_t>(-1) &&
         peer.pid != ::getpid();
}

std::optional<job> pmi_job() {
  if (!all_set({"PMI_RANK", "PMI_SIZE"})) return std::nullopt;
  job found = ranks_from("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS");
  // srun's own PMI sets only the first, and its ranks can meet without it.
  if (!all_set({"PMI_FD", "MPI_LOCALNRANKS"})) return found;
  found.pmi_socket = static_cast<int>(launcher_number("PMI_FD", 0, INT32_MAX));
  if (leads_to_launcher(found.pmi_socket)) found.by = channel::pmi;
  return found;
}

}  // namespace

std::string first_host_of(std::string_view list) {
  std::string name;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return name;
}

std::optional<job> innermost_job() {
  if (all_set({"TORCHELASTIC_RUN_ID"})) {
    if (std::optional<job> torch = torch_job()) return torch;
  }
  std::optional<job> pmi = pmi_job();
  if (pmi && pmi->by == channel::pmi) return pmi;
  if (all_set({"PMI_PORT", "PMI_ID", "MPI_LOCALNRANKS"}))
    raise(errc::invalid_argument, "mpiexec gave this process a PMI_PORT and no rank: run it without -pmi-port");
  constexpr std::string_view of_srun = "slurm.pmix.";
  const std::string_view pmix = launcher_variable("PMIX_NAMESPACE");
  if (!pmix.empty() && !pmix.starts_with(of_srun)) return job{.by = channel::pmix};

  // Scripts set PyTorch's variables too. A launcher inside a step starts at least one process in each task.
  std::optional<job> step = slurm_step();
  std::optional<job> inner = torch_job();
  if (!inner && pmi && step) {
    inner = pmi;
    inner->place = step->place;
    inner->on_one_host = step->on_one_host;
  }
  if (inner && step && inner->size > step->size) return inner;
  if (!pmix.empty() && (!step || pmix.substr(of_srun.size()) == step->place.name)) return job{.by = channel::pmix};
  return inner && (!step || inner->size == step->size) ? inner : step;
}

void refuse_missing_ranks(std::chrono::milliseconds patience) {
  raise(errc::timed_out,
        "not every rank called mesh::from_launcher within {} ms: look for one that failed before that, or raise "
        "connect_timeout, of which this is 12 times",
        patience.count());
}

}  // namespace cofab::detail::launcher
