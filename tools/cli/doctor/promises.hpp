// cofab's promises, tried on a real fabric. The server only does as it is asked, and the client judges.
#pragma once

#include <cofab/rpc.hpp>

#include "cli/doctor/report.hpp"

namespace cofab::cli::doctor {

/// What a client sends first, in place of the self-test's greeting.
inline constexpr std::string_view promises_greeting = "cofab check 1";

/// Of cofab, libfabric and the kernel, and the RDMA devices.
json describe_host();

/// Answers one client, until its session ends.
asio::awaitable<void> serve_promises(runtime fabric, session client);

/// Adds a row to `rows` for each promise, with that GPU's memory at both ends if one is given. Returns what
/// `describe_host` gave at the peer.
json try_promises(report& out, json& rows, const options& settings, const std::string& peer, std::optional<int> gpu);

/// `failure` is empty if it passed.
void add_row(report& out, json& rows, std::string_view name, const std::string& seen, const std::string& failure);

}  // namespace cofab::cli::doctor
