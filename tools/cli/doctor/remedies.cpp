#include "cli/doctor/remedies.hpp"

#include <cofab/error.hpp>

#include "link/interfaces.hpp"

namespace cofab::cli::doctor {

std::string remedy_for(std::error_code code) {
  if (code.category() != error_category()) code = detail::classify_errno(code.value());
  switch (static_cast<errc>(code.value())) {
    case errc::out_of_resources: return files_remedy;
    // A denial is found before any runtime is made, which leaves io_uring's locked memory.
    case errc::io_uring_unavailable:
    case errc::registration_failed: return memlock_remedy;
    case errc::limit_reached: return "unset COFAB_MAX_PINNED_BYTES and COFAB_MAX_RECEIVED_BYTES, or raise them";
    case errc::invalid_address: return "write the peer as HOST:PORT or [V6]:PORT, as `cofab doctor --listen` prints it";
    case errc::host_not_found: return "check the name with `getent hosts NAME`, or give a numeric address";
    case errc::connection_refused:
    case errc::incompatible_peer:
      return "run `cofab doctor --listen HOST:PORT` at that address, with the same COFAB_PROVIDER and COFAB_ENDPOINTS "
             "as here";
    case errc::not_admitted: return code.message();
    case errc::peer_busy: return "wait for the server's other clients to finish, and try again";
    case errc::address_not_available:
      return "use an address that is reached through a NIC in use (`ip route get HOST` tells), or unset COFAB_PROVIDER "
             "and COFAB_NICS; verbs never serves loopback";
    case errc::unreachable:
    case errc::timed_out:
    case errc::peer_lost:
      return "check that the peer runs and answers ping, and that no firewall drops its TCP port, or UDP port 4791 for "
             "RoCE; on a slow network raise COFAB_CONNECT_TIMEOUT and COFAB_PEER_TIMEOUT";
    default: return "run again with COFAB_LOG=debug FI_LOG_LEVEL=warn for the library's and the provider's own words";
  }
}

}  // namespace cofab::cli::doctor
