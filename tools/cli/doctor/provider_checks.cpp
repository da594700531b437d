// What libfabric offers, and what cofab takes of it.
#include <algorithm>

#include <fmt/ranges.h>
#include <cofab/error.hpp>

#include "cli/doctor/checks.hpp"
#include "fabric/unusable_providers.hpp"
#include "link/interfaces.hpp"

namespace cofab::cli::doctor {
namespace {

using detail::fabric::nic_survey;
using detail::fabric::provider_survey;

std::string host_of(const detail::socket_address& address) {
  const std::string text = address.text();
  return text.substr(0, text.rfind(':'));
}

std::string why_not_chosen(const provider_survey& provider, const detail::settings& config) {
  if (provider.name == "shm") return "same_host is off, as it is when a provider is named";
  if (!config.provider.empty()) return fmt::format("{:?} was asked for", config.provider);
  if (provider.name != "tcp" && provider.name != "verbs") return "it is used only if COFAB_PROVIDER names it";
  return config.endpoints ? "it has no such endpoints as COFAB_ENDPOINTS asks for, or COFAB_NICS names none of its NICs"
                          : "COFAB_NICS names none of its NICs";
}

void describe(report& out, json& facts, const provider_survey& provider, bool chosen, const detail::settings& config) {
  const bool usable = provider.ruled_out.empty();
  const char* const verdict = !usable ? "ruled out" : chosen ? "chosen" : "not chosen";
  const std::string reason = !usable || chosen ? provider.ruled_out : why_not_chosen(provider, config);
  const auto& scalable = provider.scalable;
  facts[provider.name] = {{"verdict", verdict},
                          {"reason", reason.empty() ? json() : json(reason)},
                          {"endpoint_types", provider.endpoint_types},
                          {"nics", provider.nics},
                          {"scalable_contexts",
                           scalable ? json{{"transmit", scalable->transmit}, {"receive", scalable->receive}} : json()}};

  out.show(provider.name, reason.empty() ? painted(verdict, tone::good) : fmt::format("{}: {}", verdict, reason));
  if (provider.name == "shm") out.show("", "shared memory, for peers on this host");
  if (provider.nics.empty()) return;
  out.show("", fmt::format("{} on {}; {}", fmt::join(provider.endpoint_types, ", "), fmt::join(provider.nics, ", "),
                           scalable ? fmt::format("scalable endpoints of up to {} transmit and {} receive contexts",
                                                  scalable->transmit, scalable->receive)
                                    : "no scalable endpoints"));
}

std::string remedy_for_choice(const detail::settings& config) {
  std::vector<std::string> steps;
  const std::string provider = config.provider.empty() || config.ring_only() ? "tcp" : config.provider;
  for (const auto& [name, value] : detail::fabric::hiding_variables(provider))
    steps.push_back(fmt::format("`unset {}`", name));
  if (config.endpoints) steps.emplace_back("`unset COFAB_ENDPOINTS`");
  if (!config.nics.empty()) steps.emplace_back("name only available NICs in COFAB_NICS, or `unset COFAB_NICS`");
  if (!config.provider.empty()) {
    steps.emplace_back("name a provider that is not ruled out, or leave out --provider and `unset COFAB_PROVIDER`");
  }
  if (steps.empty()) steps.emplace_back("`ip link set lo up`, and check that `fi_info -p tcp` finds the tcp provider");
  return fmt::format("{}", fmt::join(steps, "; "));
}

std::set<std::string> chosen_providers(const detail::settings& config) {
  std::set<std::string> names;
  if (config.same_host) names.emplace("shm");
  try {
    for (const nic_survey& nic : detail::fabric::survey_nics(config)) names.insert(nic.opened->traits().provider);
  } catch (const error&) {
    // check_nics reports it.
  }
  return names;
}

}  // namespace

void check_providers(report& out, const detail::settings& config) {
  json& facts = out.section("providers", "Providers") = json::object();
  const std::set<std::string> chosen = chosen_providers(config);
  for (const provider_survey& provider : detail::fabric::survey_providers()) {
    describe(out, facts, provider, chosen.contains(provider.name), config);
    if (provider.name == config.provider && !provider.ruled_out.empty()) {
      out.add(severity::problem, fmt::format("{} was asked for, but {}", provider.name, provider.ruled_out),
              remedy_for_choice(config));
    }
  }
}

nic_list check_nics(report& out, const detail::settings& config) {
  json& facts = out.section("nics", "NICs that a runtime opens") = json::array();
  nic_list nics;
  try {
    nics = detail::fabric::survey_nics(config);
  } catch (const error& failure) {
    out.show("none", "a runtime cannot start");
    const bool of_endpoints = config.endpoints && failure.code() == errc::not_supported;
    if (failure.code() != errc::provider_unavailable && !of_endpoints) throw;
    out.add(severity::problem, failure.what(), remedy_for_choice(config));
  }
  for (const nic_survey& nic : nics) {
    const detail::domain_traits& traits = nic.opened->traits();
    std::set<std::string> addresses;
    std::set<std::string> interfaces(nic.interfaces.begin(), nic.interfaces.end());
    for (const detail::socket_address& own : nic.addresses) {
      addresses.insert(host_of(own));
      interfaces.insert(detail::interface_of(own));
    }
    facts.push_back(
        {{"name", traits.name}, {"provider", traits.provider}, {"addresses", addresses}, {"interfaces", interfaces}});
    const std::string reach = !addresses.empty()    ? fmt::format("{}", fmt::join(addresses, ", "))
                              : !interfaces.empty() ? fmt::format("{}", fmt::join(interfaces, ", "))
                              : nics.size() > 1     ? "every other address"
                                                    : "every address";
    out.show(traits.name, fmt::format("{}, for {}", traits.provider, reach));
    if (nic.why_no_rails.empty()) continue;
    out.add(severity::note, fmt::format("{} has no rails, so all data is copied: {}", traits.name, nic.why_no_rails),
            "sessions work without them; for faster large transfers, mend that or use another provider");
  }
  return nics;
}

}  // namespace cofab::cli::doctor
