// A mesh's list of addresses, from text as people write it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cofab {

/// For a host that is listed without a port.
inline constexpr std::uint16_t default_mesh_port = 7471;

/// One "host:port" for each rank, in order. Entries are `host[:port] [slots=N]`, separated by line ends or commas, and
/// `#` begins a comment. A host's further ranks take the ports that follow. There may be 16,384 ranks.
///
/// Throws errc::invalid_host_file, with the line and the remedy, also for an entry that is ambiguous: `node1:4`, which
/// may be MPICH's count of slots; `node1 9000`; `node1 node2`; or `node[1-4]`.
std::vector<std::string> parse_hosts(std::string_view text, std::uint16_t default_port = default_mesh_port);

/// As `parse_hosts`, from a UTF-8 file of up to 1 MiB.
std::vector<std::string> read_host_file(const std::string& path, std::uint16_t default_port = default_mesh_port);

}  // namespace cofab
