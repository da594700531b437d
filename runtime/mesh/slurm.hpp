// A job that srun has started without PMIx. Slurm's variables give each task its rank and the first task's host, where
// the tasks meet to learn each other's addresses.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "mesh/launcher.hpp"
#include "support/settings.hpp"

namespace cofab::detail::launcher {

struct slurm_step {
  /// Empty outside a step. Throws errc::invalid_argument.
  static std::optional<slurm_step> of_this_process();

  /// As PMIx's. `config` gives the secret.
  [[nodiscard]] std::vector<std::string> exchange(const settings& config, const std::string& own_address,
                                                  std::chrono::milliseconds patience) const;

  job tasks;
  std::string name;  // The job's and the step's numbers.
  std::string first_host;
  std::uint16_t port;
};

/// The first name in a list such as "gpu[07-09,12],cpu3".
std::string first_host_of(std::string_view list);

}  // namespace cofab::detail::launcher
