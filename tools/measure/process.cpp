#include "measure/process.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <memory>
#include <set>
#include <span>
#include <stdexcept>
#include <system_error>
#include <utility>

#include <fmt/format.h>

namespace cofab::measure {
namespace {

// The first character of the child's one report.
constexpr char listening_mark = '+';
constexpr char failure_mark = '-';

struct file_closer {
  void operator()(std::FILE* stream) const noexcept { static_cast<void>(std::fclose(stream)); }
};
using file = std::unique_ptr<std::FILE, file_closer>;

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

cpu_set_t allowed_cpus() {
  cpu_set_t mask;
  require(sched_getaffinity(0, sizeof mask, &mask) == 0, "cannot list the allowed cores");
  return mask;
}

std::string hardware_threads_beside(int cpu) {
  std::string list;
  std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >> list;
  return list;
}

/// Two hardware threads of one core are the last resort.
std::vector<int> choose_cores(std::size_t count) {
  const cpu_set_t mask = allowed_cpus();
  std::set<std::string> cores_seen;
  std::vector<int> chosen;
  std::vector<int> siblings;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask))
      (cores_seen.insert(hardware_threads_beside(cpu)).second ? chosen : siblings).push_back(cpu);
  }
  chosen.insert(chosen.end(), siblings.begin(), siblings.end());
  chosen.resize(chosen.size() < count ? 0 : count);
  return chosen;
}

void pin_to(std::span<const int> cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  require(cpus.empty() || sched_setaffinity(0, sizeof mask, &mask) == 0, "cannot pin the process to its cores");
}

[[noreturn]] void be_child(const std::function<void(const announce&)>& serve, file to_parent, pid_t parent,
                           const std::vector<int>& cores) noexcept {
  const auto report = [&to_parent](char mark, const std::string& text) {
    fmt::print(to_parent.get(), "{}{}", mark, text);
    to_parent.reset();
  };
  try {
    // Ctrl-C reaches both processes. Were this one to go first, the client would report a lost peer.
    require(std::signal(SIGINT, SIG_IGN) != SIG_ERR, "cannot ignore SIGINT");
    require(prctl(PR_SET_PDEATHSIG, SIGTERM) == 0, "cannot tie the server to the client");
    if (getppid() != parent) std::_Exit(EXIT_FAILURE);
    pin_to(std::span(cores).last(cores.size() / 2));
    serve([&report](const std::string& address) { report(listening_mark, address); });
    std::_Exit(EXIT_SUCCESS);
  } catch (const std::exception& failure) {
    if (to_parent) {
      report(failure_mark, failure.what());
    } else {
      fmt::print(stderr, "the local server failed: {}\n", failure.what());
    }
  }
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

void restore_default_signals() noexcept {
  for (const int signal : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) {
    static_cast<void>(std::signal(signal, SIG_DFL));
  }
}

void allow_many_files() noexcept {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

std::size_t cores_allowed() {
  const cpu_set_t mask = allowed_cpus();
  return static_cast<std::size_t>(CPU_COUNT(&mask));
}

double cpu_seconds(pid_t process) {
  clockid_t clock{};
  timespec used{};
  errno = clock_getcpuclockid(process, &clock);
  require(errno == 0 && clock_gettime(clock, &used) == 0, "cannot read the CPU time");
  return static_cast<double>(used.tv_sec) + (static_cast<double>(used.tv_nsec) * 1e-9);
}

local_server::local_server(const std::function<void(const announce&)>& serve, std::size_t threads)
    : cores_(choose_cores(2 * threads)) {
  pin_to(std::span(cores_).first(cores_.size() / 2));
  std::array<int, 2> ends{};
  require(pipe2(ends.data(), O_CLOEXEC) == 0, "cannot make a pipe");
  const file from_child(fdopen(ends[0], "r"));
  file to_parent(fdopen(ends[1], "w"));
  require(from_child && to_parent, "cannot open a pipe");

  const pid_t parent = getpid();
  child_ = fork();
  require(child_ >= 0, "cannot start the local server");
  if (child_ == 0) be_child(serve, std::move(to_parent), parent, cores_);
  to_parent.reset();

  std::string report(4096, '\0');
  report.resize(std::fread(report.data(), 1, report.size(), from_child.get()));
  if (!report.starts_with(listening_mark)) {
    end_child();
    throw std::runtime_error(report.empty() ? "the local server died before it listened" : report.substr(1));
  }
  address_ = report.substr(1);
}

local_server::~local_server() { end_child(); }

void local_server::stop() {
  const int status = end_child();
  if (WIFSIGNALED(status) && WTERMSIG(status) != SIGTERM) {
    throw std::runtime_error(fmt::format("the local server died of signal {}", WTERMSIG(status)));
  }
  if (WIFEXITED(status) && WEXITSTATUS(status) != 0) {
    throw std::runtime_error(fmt::format("the local server ended with status {}", WEXITSTATUS(status)));
  }
}

int local_server::end_child() noexcept {
  const pid_t child = std::exchange(child_, -1);
  int status = 0;
  if (child <= 0) return status;
  kill(child, SIGTERM);
  kill(child, SIGCONT);  // A stopped process would never see the first.
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

}  // namespace cofab::measure
