// The two processes of a measurement on one host.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

namespace cofab::measure {

/// Debian's libfabric installs handlers before main that turn a crash into exit status 1 and a stray file.
void restore_default_signals() noexcept;

/// Raises the limit on open files as far as is allowed, since each session takes one or more.
void allow_many_files() noexcept;

/// The user and system time that a process has used so far; 0 is this one.
double cpu_seconds(pid_t process = 0);

std::size_t cores_allowed();

/// Tells the client where the server listens.
using announce = std::function<void(const std::string& address)>;

/// A server in a child process, which ends with this object or this process. The two are pinned to different cores
/// where there is one for each of their threads. Make it before any thread, io_context or fabric.
class local_server {
 public:
  /// Returns once `serve` has announced its address, and throws what it threw before that. SIGTERM tells it to end.
  explicit local_server(const std::function<void(const announce&)>& serve, std::size_t threads = 1);
  local_server(const local_server&) = delete;
  local_server& operator=(const local_server&) = delete;
  ~local_server();

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] pid_t pid() const noexcept { return child_; }
  /// The client's and then the server's; empty if they are not pinned.
  [[nodiscard]] const std::vector<int>& cores() const noexcept { return cores_; }

  /// Ends the server, and throws if it failed.
  void stop();

 private:
  int end_child() noexcept;

  std::vector<int> cores_;
  pid_t child_ = -1;
  std::string address_;
};

}  // namespace cofab::measure
