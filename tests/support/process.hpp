#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "support/unique_fd.hpp"

namespace test {

/// A program that a test starts. It is killed when this is destroyed, or when the test's process dies.
class process {
 public:
  /// Its standard error joins its output if `with_errors`.
  explicit process(const std::vector<std::string>& command, bool with_errors = false);
  process(const process&) = delete;
  process& operator=(const process&) = delete;
  ~process();

  /// The command that runs this test program in a `test::role`.
  static std::vector<std::string> in_role(const std::string& name, const std::vector<std::string>& arguments = {});

  /// These block. A line comes without its newline, and is empty at the end of the output.
  std::string read_line();
  std::string read_all();
  /// The exit status, or 128 plus the signal.
  int wait();

  void signal(int number) const;
  /// Returns once it has really stopped.
  void stop() const;
  void resume() const;

  [[nodiscard]] pid_t id() const { return id_; }
  [[nodiscard]] int output() const { return output_.get(); }

 private:
  pid_t id_ = -1;
  cofab::detail::unique_fd output_;
};

struct outcome {
  int status;
  std::string output;  // With the errors.
};

outcome run_program(const std::vector<std::string>& command);

}  // namespace test
