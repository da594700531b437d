// How the tool's own sessions are admitted on RDMA devices when the user has set no secret.
#pragma once

#include <array>

#include <fmt/format.h>
#include <cofab/options.hpp>

#include "support/random.hpp"
#include "support/settings.hpp"

namespace cofab::cli {

/// Whether a program with these settings would be refused on an RDMA device.
inline bool lacks_secret(const detail::settings& config) { return config.secret.empty() && !config.trust_network; }

/// For a run whose two ends both start from this process.
inline options with_own_secret(options settings) {
  if (!lacks_secret(detail::resolve_settings(settings))) return settings;
  const auto words = detail::random_value<std::array<std::uint64_t, 2>>();
  settings.secret = fmt::format("{:x}-{:x}", words[0], words[1]);
  return settings;
}

/// For a test between hosts, which have no way to agree on a secret. It exposes nothing but its own patterns.
inline options admitting_anyone(options settings) {
  if (lacks_secret(detail::resolve_settings(settings))) settings.trust_network = true;
  return settings;
}

}  // namespace cofab::cli
