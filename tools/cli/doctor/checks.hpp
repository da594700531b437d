// The doctor's checks of this host, in the order they run. Each writes one section of the report.
#pragma once

#include <cofab/options.hpp>

#include "cli/doctor/report.hpp"
#include "fabric/survey.hpp"

namespace cofab::cli::doctor {

using nic_list = std::vector<detail::fabric::nic_survey>;

/// Reports every bad COFAB_* variable and removes it from the environment, so that the other checks can go on.
detail::settings check_settings(report& out, const options& given);

void check_files(report& out);

/// Whether an event loop is allowed to start.
bool check_event_loop(report& out, const detail::settings& config);

void check_providers(report& out, const detail::settings& config);

/// Opens the NICs that a runtime would; none if it could not start.
nic_list check_nics(report& out, const detail::settings& config);

void check_devices(report& out, const detail::settings& config, const nic_list& in_use);

/// Whether memory can be registered and exposed.
bool check_memory(report& out, const detail::settings& config, const nic_list& in_use);

void check_gpus(report& out, const options& given);

}  // namespace cofab::cli::doctor
