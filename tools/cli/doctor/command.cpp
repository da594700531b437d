// The command lines of `cofab doctor` and `cofab check`.
#include <cstdlib>
#include <memory>

#include "cli/commands.hpp"
#include "cli/doctor/examination.hpp"

namespace cofab::cli {
namespace {

/// A command that tests against a peer or within this host, or is the peer.
CLI::App& add_test(CLI::App& app, const console& out, const char* name, const char* purpose,
                   std::function<decltype(doctor::examine)> test) {
  struct arguments {
    std::optional<std::string> peer;
    std::optional<std::string> listen;
    options settings;
  };
  const auto given = std::make_shared<arguments>();
  CLI::App& command = *app.add_subcommand(name, purpose);
  CLI::Option* const peer =
      command.add_option("peer", given->peer, "Test against this server, not within this host")->type_name("HOST:PORT");
  command.add_option("--listen", given->listen, "Only serve other hosts' tests, until Ctrl-C")
      ->type_name("HOST:PORT")
      ->excludes(peer);
  add_provider_option(command, given->settings);
  command.footer("The exit status is 1 if there is a problem. With --json, the report is one JSON object.");
  command.callback([given, &out, test = std::move(test)] {
    if (given->listen) return doctor::listen(out, given->settings, *given->listen);
    if (!test(out, given->settings, given->peer)) throw CLI::RuntimeError(EXIT_FAILURE);
  });
  return command;
}

}  // namespace

void add_doctor(CLI::App& app, const console& out) {
  add_test(app, out, "doctor", "Check this host's set-up, and say how to mend what is wrong", doctor::examine);
}

void add_check(CLI::App& app, const console& out) {
  const auto gpu = std::make_shared<std::optional<int>>();
  const auto qualify = [gpu](const auto&... given) { return doctor::qualify(given..., *gpu); };
  CLI::App& command = add_test(app, out, "check", "Try cofab's promises on the real fabric", qualify);
  add_gpu_option(command, *gpu);
  command.add_flag("--local")
      ->description("Run both ends on this host's first NIC, as with no peer")
      ->excludes("peer")
      ->excludes("--listen");
}

}  // namespace cofab::cli
