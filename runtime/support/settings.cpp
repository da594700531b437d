#include "support/settings.hpp"

#include <fmt/ranges.h>
#include <sodium.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cassert>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <sstream>

#include "protocol/portions.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace cofab::detail {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr std::chrono::hours longest_wait{24 * 30};  // Fits the 32 bits of milliseconds in a hello.
constexpr std::size_t longest_secret = 4096;

struct variable {
  std::string name;
  std::string_view value;  // Empty when unset.
  bool is_set;

  [[noreturn]] void refuse(std::string_view expected) const {
    raise(errc::invalid_option, "{}={:?} is not valid: set it to {}, or unset it", name, value, expected);
  }
};

constexpr std::array fields{"provider",        "nics",           "endpoints",         "spin",
                            "connect_timeout", "peer_timeout",   "cancel_grace",      "max_message_size",
                            "max_sessions",    "max_handshakes", "max_pinned_bytes",  "max_received_bytes",
                            "native_atomics",  "secret",         "secret_file",       "log",
                            "same_host",       "max_rails",      "traffic_class",     "auth_key",
                            "event_loop",      "trust_network",  "max_staging_bytes", "gpu_direct"};

std::string variable_name(std::string_view field) {
  std::string name = fmt::format("COFAB_{}", field);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::toupper(c)); });
  return name;
}

variable environment(std::string_view field) {
  assert(std::ranges::find(fields, field) != fields.end());
  const std::string name = variable_name(field);
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): only read
  return {name, trimmed(value ? value : ""), value != nullptr};
}

struct named {
  std::string_view name;
  std::uint64_t value;
};

std::optional<std::uint64_t> look_up(std::span<const named> table, std::string_view name) {
  const auto same = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  for (const named& entry : table) {
    if (std::ranges::equal(entry.name, name, same)) return entry.value;
  }
  return std::nullopt;
}

std::uint64_t quantity(const variable& from, std::span<const named> units, std::string_view expected) {
  const char* const end = std::to_address(from.value.end());
  std::uint64_t number = 0;
  const auto [rest, problem] = std::from_chars(std::to_address(from.value.begin()), end, number);
  const auto scale = look_up(units, trimmed({rest, end}));
  if (problem != std::errc{} || !scale || number > INT64_MAX / *scale) from.refuse(expected);
  return number * *scale;
}

void parse(const variable& from, microseconds& into) {
  constexpr std::array units{named{"", 1}, named{"us", 1}, named{"ms", 1'000}, named{"s", 1'000'000}};
  into = microseconds(quantity(from, units, "a whole number of microseconds, or one that ends in us, ms or s"));
}

void parse(const variable& from, milliseconds& into) {
  constexpr std::array units{named{"", 1}, named{"ms", 1}, named{"s", 1'000}};
  into = milliseconds(quantity(from, units, "a whole number of milliseconds, or one that ends in ms or s"));
}

void parse(const variable& from, std::size_t& into) {
  constexpr std::array units{named{"", 1},
                             named{"KiB", 1ULL << 10U},
                             named{"MiB", 1ULL << 20U},
                             named{"GiB", 1ULL << 30U},
                             named{"TiB", 1ULL << 40U},
                             named{"K", 1ULL << 10U},
                             named{"M", 1ULL << 20U},
                             named{"G", 1ULL << 30U}};
  into = quantity(from, units, "a whole number, which may end in KiB, MiB, GiB or TiB");
}

void parse(const variable& from, bool& into) {
  constexpr std::array words{named{"0", 0}, named{"false", 0}, named{"1", 1}, named{"true", 1}};
  const auto value = look_up(words, from.value);
  if (!value) from.refuse("true, false, 1 or 0");
  into = *value != 0;
}

constexpr std::array endpoint_kinds{named{"connected", 0}, named{"connectionless", 1}, named{"scalable", 2},
                                    named{"scalable_shared_receive", 3}};

void parse(const variable& from, std::optional<endpoint_kind>& into) {
  const auto value = look_up(endpoint_kinds, from.value);
  if (!value) from.refuse("connected, connectionless, scalable or scalable_shared_receive");
  into = static_cast<endpoint_kind>(*value);
}

constexpr std::array event_loop_kinds{named{"io_uring", 0}, named{"epoll", 1}};

void parse(const variable& from, std::optional<event_loop_kind>& into) {
  const auto value = look_up(event_loop_kinds, from.value);
  if (!value) from.refuse("io_uring or epoll");
  into = static_cast<event_loop_kind>(*value);
}

void parse(const variable& from, std::string& into) { into = from.value; }

void parse(const variable& from, std::vector<std::string>& into) {
  std::istringstream names{std::string(from.value)};
  for (std::string name; std::getline(names, name, ',');) {
    if (!trimmed(name).empty()) into.emplace_back(trimmed(name));
  }
  if (into.empty()) from.refuse("names with commas between them");
}

void parse(const variable& from, std::optional<std::size_t>& into) { parse(from, into.emplace()); }
void parse(const variable& from, std::optional<bool>& into) { parse(from, into.emplace()); }

void parse(const variable& from, std::vector<std::byte>& into) {
  into.resize(from.value.size());
  std::size_t size = 0;
  if (sodium_hex2bin(reinterpret_cast<unsigned char*>(into.data()), into.size(), from.value.data(), from.value.size(),
                     ": ", &size, nullptr) != 0) {
    raise(errc::invalid_option, "{} is not valid: set it to pairs of hexadecimal digits, or unset it", from.name);
  }
  into.resize(size);
}

/// Returns the name to blame for the value.
std::string choose(std::string_view field, const auto& given, auto& into) {
  if (given) {
    into = *given;  // NOLINT(bugprone-optional-value-conversion): only some of the settings are optional
    return fmt::format("options::{}", field);
  }
  const variable from = environment(field);
  if (!from.value.empty()) parse(from, into);
  return from.name;
}

template <class Unit>
void choose_time(std::string_view field, const std::optional<Unit>& given, Unit& into, Unit least) {
  const std::string source = choose(field, given, into);
  if (into >= least && into <= longest_wait) return;
  raise(errc::invalid_option, "{} is {} {}: set it to between {} and {}", source, into.count(),
        std::is_same_v<Unit, microseconds> ? "us" : "ms", least.count(), Unit(longest_wait).count());
}

void choose_limit(std::string_view field, const std::optional<std::size_t>& given, std::size_t& into) {
  const std::string source = choose(field, given, into);
  if (into == 0) raise(errc::invalid_option, "{} is 0, which allows nothing: set it to at least 1", source);
}

std::string choose_secret(const std::optional<std::string>& given) {
  if (given) {
    if (trimmed(*given).empty())
      raise(errc::invalid_option, "options::secret is empty: give it a value, or leave it unset");
    return *given;
  }
  const variable file = environment("secret_file");
  const variable direct = environment("secret");
  for (const variable* next : {&file, &direct}) {
    // That is what a script passes on when its own variable is unset, or its command has failed.
    if (next->is_set && next->value.empty())
      raise(errc::invalid_option, "{} is set, and empty: give it a value, or unset it to have no secret", next->name);
  }
  if (!file.is_set) return std::string(direct.value);
  if (direct.is_set) raise(errc::invalid_option, "both {} and {} are set: unset one", direct.name, file.name);
  std::string secret;
  try {
    secret = trimmed(read_text_file(std::string(file.value), longest_secret));
  } catch (const std::system_error& failure) {
    raise(errc::invalid_option, "{}: {}; point it at a text file that holds the secret", file.name, failure.what());
  }
  if (secret.empty()) file.refuse("a file that is not empty");
  return secret;
}

void choose_same_host(const options& given, settings& chosen) {
  chosen.same_host = chosen.provider.empty() || chosen.ring_only();
  const bool by_default = chosen.same_host;
  const std::string source = choose("same_host", given.same_host, chosen.same_host);
  if (chosen.ring_only() && !chosen.same_host) {
    // A variable gives way to an option, as it does for one and the same setting.
    chosen.same_host = given.provider && !given.same_host;
    if (!chosen.same_host)
      raise(errc::invalid_option, "{} is off, and the provider is shm: change one of them", source);
  }
  // Atomics over a ring are the owner's runtime's, so asking for both leaves none to the NIC.
  if (chosen.same_host && !by_default) chosen.native_atomics = false;
}

/// Other programs name variables after cofab: Kubernetes for each service, and build tools for where it is installed.
bool belongs_to_others(std::string_view name) {
  constexpr std::array installation{"COFAB_ROOT", "COFAB_DIR", "COFAB_HOME", "COFAB_VERSION"};
  return name.starts_with("COFAB_TEST_") || name.ends_with("_SERVICE_HOST") || name.ends_with("_PORT") ||
         name.find("_PORT_") != name.npos || std::ranges::count(installation, name) != 0;
}

// A misspelt secret would admit everyone.
void refuse_unknown_variables() {
  std::vector<std::string> known(fields.size());
  std::ranges::transform(fields, known.begin(), variable_name);
  for (const std::string_view name : variables_starting_with("COFAB_")) {
    if (std::ranges::count(known, name) != 0 || belongs_to_others(name)) continue;
    raise(errc::invalid_option, "{:?} is set, and cofab has no such setting: unset it, or spell it as one of {}", name,
          fmt::join(known, ", "));
  }
}

void apply_log_variable() {
  const variable level = environment("log");
  if (level.value.empty()) return;
  constexpr std::array levels{named{"debug", 0}, named{"info", 1}, named{"warning", 2}, named{"off", 3}};
  const auto value = look_up(levels, level.value);
  if (!value) level.refuse("debug, info, warning or off");
  default_log_level(static_cast<log_level>(*value));
}

}  // namespace

settings resolve_settings(const options& given) {
  refuse_unknown_variables();
  apply_log_variable();
  settings chosen;
  choose("provider", given.provider, chosen.provider);
  choose("nics", given.nics, chosen.nics);
  choose_time("spin", given.spin, chosen.spin, microseconds(0));
  choose_time("connect_timeout", given.connect_timeout, chosen.connect_timeout, milliseconds(1));
  choose_time("peer_timeout", given.peer_timeout, chosen.peer_timeout, milliseconds(4));
  choose_time("cancel_grace", given.cancel_grace, chosen.cancel_grace, milliseconds(0));
  choose_limit("max_message_size", given.max_message_size, chosen.max_message_size);
  choose_limit("max_sessions", given.max_sessions, chosen.max_sessions);
  choose_limit("max_handshakes", given.max_handshakes, chosen.max_handshakes);
  choose_limit("max_pinned_bytes", given.max_pinned_bytes, chosen.max_pinned_bytes);
  choose_limit("max_received_bytes", given.max_received_bytes, chosen.max_received_bytes);
  choose("native_atomics", given.native_atomics, chosen.native_atomics);
  choose("endpoints", given.endpoints, chosen.endpoints);
  choose("event_loop", given.event_loop, chosen.event_loop);
  choose_same_host(given, chosen);
  if (const std::string source = choose("max_rails", given.max_rails, chosen.max_rails);
      chosen.max_rails > protocol::most_rails) {
    raise(errc::invalid_option, "{} is {}: set it to at most {}", source, chosen.max_rails, protocol::most_rails);
  }
  std::optional<std::size_t> traffic_class;
  const std::string source = choose("traffic_class", given.traffic_class, traffic_class);
  if (traffic_class > std::size_t{UINT8_MAX})
    raise(errc::invalid_option, "{} is {}: set it to at most 255", source, traffic_class.value_or(0));
  if (traffic_class) chosen.traffic_class = static_cast<std::uint8_t>(*traffic_class);
  choose("auth_key", given.auth_key, chosen.auth_key);
  if (const std::string blamed = choose("max_staging_bytes", given.max_staging_bytes, chosen.max_staging_bytes);
      chosen.max_staging_bytes < 2 * protocol::largest_portion) {
    raise(errc::invalid_option, "{} is {}: set it to at least 2 MiB", blamed, chosen.max_staging_bytes);
  }
  choose("gpu_direct", given.gpu_direct, chosen.gpu_direct);
  chosen.secret = choose_secret(given.secret);
  choose("trust_network", given.trust_network, chosen.trust_network);
  return chosen;
}

std::vector<std::string_view> variables_starting_with(std::string_view prefix) {
  std::vector<std::string_view> names;
  for (char** entry = environ; entry && *entry; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    if (name.starts_with(prefix)) names.push_back(name);
  }
  return names;
}

std::string_view name_of(endpoint_kind kind) noexcept {
  return endpoint_kinds[static_cast<std::size_t>(kind) % endpoint_kinds.size()].name;
}

std::string_view name_of(event_loop_kind kind) noexcept {
  return event_loop_kinds[static_cast<std::size_t>(kind) % event_loop_kinds.size()].name;
}

options as_options(const settings& resolved) {
  options out{.endpoints = resolved.endpoints,
              .spin = resolved.spin,
              .connect_timeout = resolved.connect_timeout,
              .peer_timeout = resolved.peer_timeout,
              .cancel_grace = resolved.cancel_grace,
              .max_message_size = resolved.max_message_size,
              .max_sessions = resolved.max_sessions,
              .max_handshakes = resolved.max_handshakes,
              .max_pinned_bytes = resolved.max_pinned_bytes,
              .max_received_bytes = resolved.max_received_bytes,
              .trust_network = resolved.trust_network,
              .native_atomics = resolved.native_atomics,
              .same_host = resolved.same_host,
              .max_rails = resolved.max_rails,
              .traffic_class = resolved.traffic_class,
              .max_staging_bytes = resolved.max_staging_bytes,
              .gpu_direct = resolved.gpu_direct};
  if (!resolved.provider.empty()) out.provider = resolved.provider;
  if (!resolved.nics.empty()) out.nics = resolved.nics;
  return out;
}

}  // namespace cofab::detail
