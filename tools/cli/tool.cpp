#include "cli/tool.hpp"

#include <cstdlib>
#include <exception>

#include <CLI/CLI.hpp>
#include <cofab/detail/build_config.hpp>

#include "cli/commands.hpp"
#include "cli/console.hpp"

namespace cofab::cli {

int run_tool(int argc, const char* const* argv) noexcept try {
  console out;

  CLI::App app{"Measures and checks the fabric that cofab programs run on.", "cofab"};
  app.set_version_flag("--version", "cofab " COFAB_VERSION);
  app.add_flag("--json", out.json, "Print JSON on standard output");
  app.fallthrough();
  require_one_command(app);

  add_doctor(app, out);
  add_check(app, out);
  add_all_to_all(add_perf(app, out), out);

  CLI11_PARSE(app, argc, argv);
  return EXIT_SUCCESS;
} catch (const interrupted& stop) {
  return stop.exit_status();
} catch (const std::exception& failure) {
  print_error(failure.what());
  return EXIT_FAILURE;
}

}  // namespace cofab::cli
