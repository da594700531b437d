#include "support/process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <system_error>

namespace test {

process::process(const std::vector<std::string>& command, bool with_errors) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
  output_ = cofab::detail::unique_fd(ends[0]);
  const cofab::detail::unique_fd input(ends[1]);

  id_ = ::fork();
  if (id_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (id_ > 0) return;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::dup2(input.get(), STDOUT_FILENO);
  if (with_errors) ::dup2(input.get(), STDERR_FILENO);
  ::closefrom(3);  // The provider's descriptors are not close-on-exec.
  ::execvp(arguments[0], arguments.data());
  ::_exit(127);
}

process::~process() {
  if (id_ <= 0) return;
  signal(SIGKILL);
  wait();
}

std::vector<std::string> process::in_role(const std::string& name, const std::vector<std::string>& arguments) {
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"), "--role", name};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

std::string process::read_line() {
  std::string line;
  for (char next = 0; TEMP_FAILURE_RETRY(::read(output(), &next, 1)) == 1 && next != '\n';) line += next;
  return line;
}

std::string process::read_all() {
  std::string all;
  std::array<char, 4096> part{};
  for (ssize_t size = 0; (size = TEMP_FAILURE_RETRY(::read(output(), part.data(), part.size()))) > 0;) {
    all.append(part.data(), static_cast<std::size_t>(size));
  }
  return all;
}

int process::wait() {
  int status = 0;
  TEMP_FAILURE_RETRY(::waitpid(id_, &status, 0));
  id_ = -1;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void process::signal(int number) const {
  if (id_ > 0) ::kill(id_, number);
}

void process::stop() const {
  signal(SIGSTOP);
  int status = 0;
  TEMP_FAILURE_RETRY(::waitpid(id_, &status, WUNTRACED));
}

void process::resume() const { signal(SIGCONT); }

outcome run_program(const std::vector<std::string>& command) {
  process started(command, true);
  std::string output = started.read_all();
  return {started.wait(), std::move(output)};
}

}  // namespace test
