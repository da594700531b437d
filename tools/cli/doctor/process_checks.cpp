// What this process was given: its environment, its fds and io_uring.
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include <fmt/ranges.h>
#include <cofab/error.hpp>

#include "cli/doctor/checks.hpp"
#include "cli/doctor/kernel_files.hpp"
#include "cli/doctor/remedies.hpp"
#include "loop/poll_uring.hpp"
#include "support/settings.hpp"

namespace cofab::cli::doctor {
namespace {

constexpr rlim_t fewest_files = 64;
constexpr rlim_t usual_files = 1024;

std::map<std::string, std::string> take_cofab_variables() {
  std::map<std::string, std::string> taken;
  for (const std::string_view name : detail::variables_starting_with("COFAB_")) {
    if (const char* const value = std::getenv(std::string(name).c_str())) taken.emplace(name, value);
  }
  for (const auto& [name, value] : taken) ::unsetenv(name.c_str());
  return taken;
}

struct denial {
  std::string cause;
  std::string remedy;
};

denial explain_denial(int code) {
  if (code == ENOMEM) return {"this kernel counts each io_uring against memlock", "raise `ulimit -l`"};
  if (const std::uint64_t disabled = number_in("/proc/sys/kernel/io_uring_disabled"); disabled != 0) {
    return {fmt::format("kernel.io_uring_disabled is {}", disabled), "as root, `sysctl kernel.io_uring_disabled=0`"};
  }
  if (number_in("/proc/self/status", "Seccomp:") != 0) {
    return {"this process runs under a seccomp filter",
            "allow io_uring_setup and io_uring_enter: in the profile given to Docker's "
            "`--security-opt seccomp=FILE`, or in systemd's SystemCallFilter="};
  }
  if (code == ENOSYS)
    return {"this kernel has none, or too old a one", "boot Linux 5.5 or newer, with CONFIG_IO_URING"};
  return {"a security module may forbid it", "look for the denial in the audit log, and allow io_uring in that policy"};
}

}  // namespace

detail::settings check_settings(report& out, const options& given) {
  json& facts = out.section("settings", "Settings");
  // The library stops at the first bad variable, so it is shown them one at a time.
  for (const auto& [name, value] : take_cofab_variables()) {
    ::setenv(name.c_str(), value.c_str(), 1);
    try {
      detail::resolve_settings(given);
    } catch (const error& failure) {
      out.add(severity::problem, failure.what(), fmt::format("correct it, or `unset {}`", name));
      ::unsetenv(name.c_str());
    }
  }
  detail::settings config = detail::resolve_settings(given);
  const auto [file, why_bundled] = detail::fabric::origin_of_libfabric();
  facts = {{"libfabric", detail::fabric::libfabric_version()},
           {"libfabric_file", file},
           {"libfabric_bundled", !why_bundled.empty()},
           {"provider", config.provider.empty() ? json() : json(config.provider)},
           {"nics", config.nics},
           {"endpoints", config.endpoints ? json(detail::name_of(*config.endpoints)) : json()},
           {"secret", !config.secret.empty()}};
  out.show("libfabric", fmt::format("{}, {}: {}", detail::fabric::libfabric_version(),
                                    why_bundled.empty() ? "the host's" : "the wheel's own", file));
  if (!why_bundled.empty()) out.show("", "the host's is not used, as " + why_bundled);
  out.show("provider", config.provider.empty() ? "chosen by address" : fmt::format("{:?}", config.provider));
  out.show("NICs", config.nics.empty() ? "all" : fmt::format("{}", config.nics));
  out.show("endpoints", std::string(config.endpoints ? detail::name_of(*config.endpoints) : "the provider's usual"));
  out.show("secret", config.secret.empty() ? "none" : "set");
  return config;
}

void check_files(report& out) {
  json& facts = out.section("files", "File descriptors");
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  facts = {{"limit", limit.rlim_cur}, {"hard_limit", limit.rlim_max}};
  out.show("limit", fmt::format("{} (hard limit {})", limit.rlim_cur, limit.rlim_max));
  if (limit.rlim_cur >= usual_files) return;
  out.add(limit.rlim_cur < fewest_files ? severity::problem : severity::warning,
          fmt::format("only {} files may be open; a runtime's queues take some, and each tcp session one more",
                      limit.rlim_cur),
          files_remedy);
}

bool check_event_loop(report& out, const detail::settings& config) {
  json& facts = out.section("event_loop", "Event loop");
  const int code = detail::poll_uring::try_kernel();
  // A shortage of fds is no denial, and making a runtime reports it with the figures.
  const bool allowed = code == 0 || code == EMFILE || code == ENFILE;
  const event_loop_kind kind = config.event_loop.value_or(allowed ? event_loop_kind::io_uring : event_loop_kind::epoll);
  facts = {{"in_use", detail::name_of(kind)}, {"io_uring_allowed", allowed}};
  out.show("in use", std::string(detail::name_of(kind)));
  if (allowed) {
    out.show("io_uring", "allowed");
    return true;
  }
  const denial why = explain_denial(code);
  const std::string denied = fmt::format("denied ({}): {}", std::generic_category().message(code), why.cause);
  out.show("io_uring", denied);
  if (kind == event_loop_kind::epoll) return true;
  out.add(severity::problem, "COFAB_EVENT_LOOP asks for io_uring, which is " + denied,
          why.remedy + "; or `unset COFAB_EVENT_LOOP` to run on epoll");
  return false;
}

}  // namespace cofab::cli::doctor
