#pragma once

#include "support/process.hpp"
#include "support/stage.hpp"

namespace test {

constexpr std::uint64_t peer_seed = 7;
inline std::size_t exposed_size() { return scaled(16 * MiB, MiB); }

/// A process that echoes lane 0 and exposes `exposed_size` bytes of `peer_seed`. Given a descriptor on lane 1, it
/// writes there until that fails.
struct remote_peer {
  /// `wrapper` is a command that runs the process, such as in another network namespace.
  explicit remote_peer(const std::string& on = host(), std::vector<std::string> wrapper = {});

  task<> dial(cofab::runtime from);

  process program;
  std::string address = program.read_line();
  cofab::session link;
  cofab::remote_region memory;
};

task<> check_echo(cofab::session peer);

/// The whole of a `role`.
int run_role(const std::function<task<>(cofab::runtime)>& body);

}  // namespace test
