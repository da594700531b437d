// The tool's subcommands. Each adds itself to its parent, does its work in a CLI11 callback, and fails by throwing.
#pragma once

#include <string>

#include <CLI/CLI.hpp>
#include <cofab/options.hpp>

#include "cli/console.hpp"

namespace cofab::cli {

/// Unlike `require_subcommand(1)`, this lets a misspelt name be reported as such.
inline void require_one_command(CLI::App& parent) {
  parent.require_subcommand(0, 1);
  parent.callback([&parent] {
    if (!parent.get_subcommands().empty()) return;
    std::string names;
    for (const CLI::App* command : parent.get_subcommands({})) names += " " + command->get_name();
    throw CLI::RequiredError("A subcommand is required, one of:" + names, CLI::ExitCodes::RequiredError);
  });
}

inline void add_provider_option(CLI::App& command, options& settings) {
  command
      .add_option("--provider", settings.provider,
                  "A libfabric provider, such as tcp or verbs; or shm for shared memory")
      ->type_name("NAME");
}

/// A whole number in a range, for `transform`. CLI11 alone would read a leading zero as octal.
template <class T>
CLI::Validator decimal_range(T least, T most) {
  const auto drop_zeros = [](std::string& text) {
    while (text.size() > 1 && text.front() == '0') text.erase(0, 1);
    return std::string();
  };
  return CLI::Validator(drop_zeros, "") & CLI::Range(least, most);
}

inline void add_gpu_option(CLI::App& command, std::optional<int>& gpu) {
  constexpr int most_gpus = 1024;
  // Bound to a number, a flag would be counted, with 0 taken for false.
  command.add_flag("--gpu{0}")
      ->description("Use GPU memory at both ends: that of GPU 0, or as --gpu=N another's")
      ->transform(decimal_range(0, most_gpus))
      ->each([&gpu](const std::string& number) { gpu = std::stoi(number); });
}

void add_doctor(CLI::App& app, const console& out);
void add_check(CLI::App& app, const console& out);

/// Returns `perf`, which takes further subcommands.
CLI::App& add_perf(CLI::App& app, const console& out);
void add_all_to_all(CLI::App& parent, const console& out);

}  // namespace cofab::cli
