// The command line of `cofab doctor`.
#include <cstdlib>
#include <memory>

#include "cli/commands.hpp"
#include "cli/doctor/examination.hpp"

namespace cofab::cli {

void add_doctor(CLI::App& app, const console& out) {
  struct arguments {
    std::optional<std::string> peer;
    std::optional<std::string> listen;
    options settings;
  };
  const auto given = std::make_shared<arguments>();
  CLI::App& command = *app.add_subcommand("doctor", "Check this host's set-up, and say how to mend what is wrong");
  CLI::Option* const peer =
      command.add_option("peer", given->peer, "Run the self-test against this server, not within this host")
          ->type_name("HOST:PORT");
  command.add_option("--listen", given->listen, "Only serve other hosts' self-tests, until Ctrl-C")
      ->type_name("HOST:PORT")
      ->excludes(peer);
  add_provider_option(command, given->settings);
  command.footer("The exit status is 1 if there is a problem. With --json, the report is one JSON object.");
  command.callback([given, &out] {
    if (given->listen) return doctor::listen(out, given->settings, *given->listen);
    if (!doctor::examine(out, given->settings, given->peer)) throw CLI::RuntimeError(EXIT_FAILURE);
  });
}

}  // namespace cofab::cli
