// The command line of `cofab perf`.
#include <csignal>
#include <memory>
#include <optional>
#include <stdexcept>

#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/own_secret.hpp"
#include "cli/perf/roles.hpp"
#include "cli/perf/tests.hpp"

namespace cofab::cli {
namespace perf {
namespace {

constexpr double longest_round = 86'400;
constexpr std::size_t max_threads = 1024;
constexpr std::size_t max_idle_sessions = 16'000;

struct arguments {
  std::optional<std::string> address;
  std::optional<std::string> listen;
  bool local = false;
  layout how;
  std::optional<std::string> scalable;
  plan common;
  std::string sizes;
  std::optional<std::size_t> depth;
  double duration = 2;
  std::optional<double> warm_up;
  std::size_t idle_sessions = 0;
};

agenda make_agenda(const test& kind, const arguments& given) {
  const double warm_up = given.warm_up.value_or(std::min(given.duration / 5, 1.0));
  // Written so that NaN fails.
  if (!(given.duration > 0 && given.duration <= longest_round)) {
    throw std::invalid_argument(fmt::format("--duration must be above 0 and at most {} seconds", longest_round));
  }
  if (!(warm_up >= 0 && warm_up <= longest_round)) {
    throw std::invalid_argument(fmt::format("--warm-up must be from 0 to {} seconds", longest_round));
  }
  agenda work{.plans = {},
              .warm_up = measure::seconds(warm_up),
              .duration = measure::seconds(given.duration),
              .idle_sessions = given.idle_sessions};
  for (const std::size_t size : parse_sizes(given.sizes)) {
    plan& wanted = work.plans.emplace_back(given.common);
    wanted.test = kind.name;
    wanted.size = size;
    wanted.depth = given.depth.value_or(kind.default_depth(wanted));
    check(wanted);
  }
  return work;
}

void measure_against(const std::string& address, const arguments& given, const agenda& work, report results) {
  try {
    run_client(given.how, address, work, results);
  } catch (const interrupted&) {
    results.finish();
    throw;
  } catch (const std::exception&) {
    if (!results.empty()) results.finish();
    throw;
  }
  results.finish();
}

void run(const test& kind, arguments given, const console& out) {
  if (given.scalable) {
    given.how.settings.endpoints =
        given.scalable == "shared" ? endpoint_kind::scalable_shared_receive : endpoint_kind::scalable;
  }
  measure::allow_many_files();
  if (given.listen) {
    run_server(given.how, *given.listen, [&out](const std::string& bound) { print_listening(out, bound); },
               {SIGINT, SIGTERM});
    return;
  }
  const agenda work = make_agenda(kind, given);
  if (given.local) {
    const bool enough_cores = measure::cores_allowed() >= 2 * given.how.threads;
    if (given.how.pinned && !enough_cores) {
      throw std::invalid_argument(fmt::format("--pin with --local takes {} cores, and {} are allowed",
                                              2 * given.how.threads, measure::cores_allowed()));
    }
    given.how.pinned = enough_cores;
    given.how.settings = with_own_secret(given.how.settings);
    const auto serve = [&given](const measure::announce& listening) {
      run_server(given.how, given.address.value_or("127.0.0.1:0"), listening, {SIGTERM});
    };
    measure::local_server server(serve, given.how.threads);
    if (!given.how.pinned)
      print_warning(fmt::format("fewer than {} cores are allowed, so the two ends share them", 2 * given.how.threads));
    measure_against(server.address(), given, work, report(out, server.cores()));
    server.stop();
  } else if (given.address) {
    measure_against(*given.address, given, work, report(out, {}));
  } else {
    throw std::invalid_argument(
        "give the server's address, or --listen HOST:PORT to be the server, or --local for both");
  }
}

/// The client tells the server what to do, so a server ignores these: both ends may be given the same line.
void add_client_options(CLI::App& command, const test& kind, arguments& given) {
  given.sizes = size_text(kind.default_size);
  command.add_option("--size", given.sizes, "Bytes: one size (4K), a list (64,4K,1M) or a doubling sweep (1:64M)")
      ->type_name("SIZES")
      ->capture_default_str();
  command.add_option("--depth", given.depth, "Operations in flight at once; by default, to suit the test and size")
      ->transform(decimal_range(std::size_t{1}, kind.greatest_depth));
  command.add_option("--duration", given.duration, "How long to measure each size")
      ->type_name("SECONDS")
      ->capture_default_str();
  command
      .add_option("--warm-up", given.warm_up, "How long to run each size first; by default a fifth of that, up to 1")
      ->type_name("SECONDS");
  command.add_flag("--verify", given.common.verify, "Check the contents of every operation, which slows the test");
  command.add_option("--idle-sessions", given.idle_sessions, "Open this many idle sessions first, on both runtimes")
      ->transform(decimal_range(std::size_t{0}, max_idle_sessions));
  if (kind.takes_try) {
    command.add_flag("--try", given.common.use_try, "Use try_send and try_receive, and await only when they fail");
  }
  command.add_flag("--awaiter", given.common.use_awaiter, "Await with use_awaiter from a task, not with use_awaitable");
  if (kind.takes_gpu) add_gpu_option(command, given.common.gpu);
  if (kind.takes_batch) {
    command.add_option("--batch", given.common.batch, "Move this many scattered entries of --size in each call")
        ->transform(decimal_range(std::size_t{1}, max_batch));
  }
}

void add_test(CLI::App& parent, const test& kind, const console& out) {
  CLI::App& command = *parent.add_subcommand(std::string(kind.name), std::string(kind.summary));
  const auto given = std::make_shared<arguments>();
  CLI::Option& listen = *command.add_option("--listen", given->listen, "Be the server, for every test, until Ctrl-C")
                             ->type_name("HOST:PORT");
  listen.excludes(command.add_option("address", given->address, "The server; with --local, where it is to listen")
                      ->type_name("HOST:PORT"));
  listen.excludes(
      command.add_flag("--local", given->local, "Start the server too, and pin the two to different cores"));
  add_provider_option(command, given->how.settings);
  command
      .add_option("--threads", given->how.threads,
                  "Runtimes at this end, one a thread; each of a client's has a session")
      ->transform(decimal_range(std::size_t{1}, max_threads));
  command.add_flag("--pin", given->how.pinned, "Keep each thread on a core of its own, as --local does");
  command
      .add_flag(
          "--scalable{separate}", given->scalable,
          "Put the threads on one scalable endpoint, with a receive context each or, as --scalable=shared, one for all")
      ->check(CLI::IsMember({"separate", "shared"}));
  add_client_options(command, kind, *given);
  command.footer("With --json, the results are printed as one JSON object.");
  command.callback([&kind, given, &out] { run(kind, *given, out); });
}

}  // namespace
}  // namespace perf

CLI::App& add_perf(CLI::App& app, const console& out) {
  CLI::App& command = *app.add_subcommand("perf", "Measure latency, message rate and bandwidth between two processes");
  for (const perf::test& kind : perf::all_tests()) perf::add_test(command, kind, out);
  require_one_command(command);
  return command;
}

}  // namespace cofab::cli
