// The memlock limit, a trial registration, and libfabric's registration cache.
#include <linux/capability.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include <fmt/format.h>
#include <cofab/error.hpp>

#include "cli/doctor/checks.hpp"
#include "cli/doctor/kernel_files.hpp"
#include "cli/doctor/remedies.hpp"
#include "memory/mapping.hpp"
#include "memory/registry.hpp"

namespace cofab::cli::doctor {
namespace {

using detail::fabric::nic_survey;

constexpr std::size_t smallest_trial = std::size_t{1} << 20U;
constexpr std::size_t largest_trial = std::size_t{64} << 20U;

std::uint64_t pinned_by(const std::string& process) {
  return number_in("/proc/" + process + "/status", "VmPin:") * 1024;
}

std::uint64_t pinned_by_this_user() {
  std::uint64_t total = 0;
  for (const std::string& name : names_in("/proc")) {
    const bool is_process = name.find_first_not_of("0123456789") == std::string::npos;
    if (is_process && number_in("/proc/" + name + "/status", "Uid:") == ::getuid()) total += pinned_by(name);
  }
  return total;
}

void describe_limit(report& out, json& facts) {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  const auto number = [](rlim_t value) { return value == RLIM_INFINITY ? json() : json(value); };
  const auto text = [](rlim_t value) { return value == RLIM_INFINITY ? "unlimited" : bytes_text(value); };
  // The capability lifts the limit only in the first user namespace, whose map covers every user.
  const bool exempt = ((number_in("/proc/self/status", "CapEff:", 16) >> CAP_IPC_LOCK) & 1U) != 0 &&
                      line_of("/proc/self/uid_map").ends_with(" 4294967295");
  const std::uint64_t pinned = pinned_by_this_user();
  facts = {{"memlock_limit", number(limit.rlim_cur)},
           {"memlock_hard_limit", number(limit.rlim_max)},
           {"memlock_exempt", exempt},
           {"pinned_by_user", pinned}};
  out.show("memlock limit", fmt::format("{} (hard limit {}){}", text(limit.rlim_cur), text(limit.rlim_max),
                                        exempt ? ", which CAP_IPC_LOCK lifts for this process" : ""));
  out.show("pinned", fmt::format("{} by this user's processes, io_uring's rings aside", bytes_text(pinned)));
}

struct trial {
  std::size_t registered = 0;
  std::uint64_t pinned = 0;
  std::optional<error> refusal;
};

// Through the library's registry and on every NIC at once, as a region is.
trial register_ever_more(const detail::settings& config, const nic_list& nics) {
  std::vector<std::shared_ptr<detail::domain>> domains;
  for (const nic_survey& nic : nics) domains.push_back(nic.opened);
  detail::registry books(domains, config);
  trial result;
  try {
    for (std::size_t size = smallest_trial; size <= largest_trial; size *= 2) {
      const detail::mapping memory(size);
      std::vector<std::unique_ptr<detail::registration>> held(nics.size());
      for (std::uint32_t nic = 0; nic < nics.size(); ++nic) {
        held[nic] = books.register_region(nic, memory.bytes(), {.receive = true});
      }
      result.registered = size;
      result.pinned = pinned_by("self");
    }
  } catch (const error& failure) {
    result.refusal = failure;
  }
  return result;
}

bool check_registration(report& out, json& facts, const detail::settings& config, const nic_list& nics) {
  const trial result = register_ever_more(config, nics);
  facts["trial"] = {
      {"registered", result.registered}, {"pinned", result.pinned}, {"refused", result.refusal.has_value()}};
  const std::string outcome =
      fmt::format("a region of {} registered, which pinned {}; {}", bytes_text(result.registered),
                  bytes_text(result.pinned), result.refusal ? "twice that did not" : "no more was tried");
  out.show("trial",
           result.registered == 0 ? fmt::format("not even {} registered", bytes_text(smallest_trial)) : outcome);
  if (result.refusal) {
    out.add(result.registered == 0 ? severity::problem : severity::warning, result.refusal->what(),
            remedy_for(result.refusal->code()));
  }
  return result.registered != 0;
}

bool check_cache(report& out, json& facts, const nic_list& nics) {
  const bool possible = std::ranges::any_of(nics, &nic_survey::may_cache);
  const bool on =
      std::ranges::any_of(nics, [](const nic_survey& nic) { return !nic.opened->traits().exposure_hazard.empty(); });
  facts["mr_cache"] = on ? "on" : possible ? "off" : "absent";
  out.show("MR cache", on         ? "on"
                       : possible ? "off, as it must be: with it on, revoked and read-only regions stay writable"
                                  : "absent: no NIC in use has one");
  if (on) {
    out.add(severity::problem,
            "libfabric's registration cache is on; with it a revoked or read-only region stays writable, so cofab "
            "refuses to expose memory",
            "set FI_MR_CACHE_MAX_COUNT=0; COFAB_LOG=info says why cofab could not turn it off for itself");
  }
  return !on;
}

}  // namespace

bool check_memory(report& out, const detail::settings& config, const nic_list& in_use) {
  json& facts = out.section("memory", "Memory");
  describe_limit(out, facts);
  facts["mr_cache"] = json();
  facts["trial"] = json();
  if (in_use.empty()) return false;
  const bool exposable = check_cache(out, facts, in_use);
  return check_registration(out, facts, config, in_use) && exposable;
}

}  // namespace cofab::cli::doctor
