#include <cstdlib>
#include <exception>

#include <CLI/CLI.hpp>
#include <cofab/detail/build_config.hpp>

#include "cli/commands.hpp"
#include "cli/console.hpp"

int main(int argc, char** argv) try {
  cofab::cli::console out;

  CLI::App app{"Measures and checks the fabric that cofab programs run on.", "cofab"};
  app.set_version_flag("--version", "cofab " COFAB_VERSION);
  app.add_flag("--json", out.json, "Print JSON on standard output");
  app.fallthrough();
  cofab::cli::require_one_command(app);

  cofab::cli::add_doctor(app, out);
  cofab::cli::add_check(app, out);
  cofab::cli::add_all_to_all(cofab::cli::add_perf(app, out), out);

  CLI11_PARSE(app, argc, argv);
  return EXIT_SUCCESS;
} catch (const cofab::cli::interrupted& stop) {
  return stop.exit_status();
} catch (const std::exception& failure) {
  cofab::cli::print_error(failure.what());
  return EXIT_FAILURE;
}
