#pragma once

#include <optional>
#include <string>

#include <cofab/options.hpp>

#include "cli/console.hpp"

namespace cofab::cli::doctor {

/// Runs every check and the self-test, against `peer` if there is one, and prints the report. False after a problem.
bool examine(const console& to, const options& given, const std::optional<std::string>& peer);

/// Tries the promises against `peer`, or else on this host's first NIC, and prints a table. False after a problem.
bool qualify(const console& to, const options& given, const std::optional<std::string>& peer, std::optional<int> gpu);

/// Is the peer of either for other hosts, and prints a line for each.
void listen(const console& to, const options& given, const std::string& address);

}  // namespace cofab::cli::doctor
