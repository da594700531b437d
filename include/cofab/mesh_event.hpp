#pragma once

#include <cstdint>
#include <system_error>

namespace cofab {

/// A member of a mesh came up or went down. Each member's events alternate, starting with up.
struct mesh_event {
  unsigned rank = 0;  ///< The member's.
  bool up = false;    ///< Otherwise it went down.
  /// Up only: it is not the member that last had this rank, so that one's descriptors and state are gone.
  bool restarted = false;
  /// Random, and the same for the whole life of the member's mesh.
  std::uint64_t incarnation = 0;
  /// Down only: asio::error::eof if it left or closed the session in good order, and otherwise what went wrong.
  std::error_code reason;
};

}  // namespace cofab
