#pragma once

#include <string_view>

#include <cofab/options.hpp>

#include "protocol/handshake.hpp"

namespace cofab::detail {

/// A runtime's options after the environment and the defaults have had their say.
struct settings {
  std::string provider;           // Empty: choose by address.
  std::vector<std::string> nics;  // Empty: all.
  std::chrono::microseconds spin{250};
  std::chrono::milliseconds connect_timeout{5'000};
  std::chrono::milliseconds peer_timeout{10'000};
  std::chrono::milliseconds cancel_grace{100};
  std::size_t max_message_size = std::size_t{1} << 30U;
  std::size_t max_sessions = 16'384;
  std::size_t max_handshakes = 1'024;
  std::size_t max_pinned_bytes = std::size_t{4} << 40U;
  std::size_t max_received_bytes = std::size_t{32} << 30U;
  std::string secret;  // Empty: none.
  bool trust_network = false;
  std::optional<bool> native_atomics;         // Empty: where the devices' atomics exclude all others.
  std::optional<endpoint_kind> endpoints;     // Empty: whichever the provider has.
  std::optional<event_loop_kind> event_loop;  // Empty: whichever the kernel allows.
  bool same_host = false;
  std::size_t max_rails = protocol::most_rails;
  std::optional<std::uint8_t> traffic_class;
  std::vector<std::byte> auth_key;  // Empty: none.
  std::size_t max_staging_bytes = std::size_t{256} << 20U;
  bool gpu_direct = true;

  [[nodiscard]] bool ring_only() const noexcept { return provider == "shm"; }
};

/// As COFAB_ENDPOINTS spells it.
std::string_view name_of(endpoint_kind kind) noexcept;
std::string_view name_of(event_loop_kind kind) noexcept;

constexpr bool is_scalable(std::optional<endpoint_kind> kind) noexcept {
  return kind == endpoint_kind::scalable || kind == endpoint_kind::scalable_shared_receive;
}

/// The names of those that are set.
std::vector<std::string_view> variables_starting_with(std::string_view prefix);

/// Also applies COFAB_LOG. Throws errc::invalid_option.
settings resolve_settings(const options& given);

/// All but the secret and the key.
options as_options(const settings& resolved);

}  // namespace cofab::detail
