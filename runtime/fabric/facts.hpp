// What is said about libfabric outside this directory. It includes nothing of libfabric.
#pragma once

#include <string>

namespace cofab::detail::fabric {

/// The most contexts that one scalable endpoint may have.
struct context_limits {
  std::size_t transmit = 0;
  std::size_t receive = 0;
};

/// Of the library that is loaded, as in "1.17".
std::string libfabric_version();

struct libfabric_origin {
  std::string file;
  std::string why_bundled;  // Why the host's libfabric is not the one in use. Empty if it is.
};

libfabric_origin origin_of_libfabric();

}  // namespace cofab::detail::fabric
