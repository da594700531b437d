// For a build without PMIx.
#include "mesh/launcher.hpp"
#include "support/log.hpp"

namespace cofab::detail::launcher {
namespace {

[[noreturn]] void refuse() {
  raise(errc::not_supported,
        "this cofab was built without PMIx, so it cannot ask a launcher: install libpmix-dev and build it again, or "
        "give the mesh a rank and a list of addresses");
}

}  // namespace

job this_job() { refuse(); }
std::vector<std::string> exchange(const std::string& /*own_address*/, std::chrono::milliseconds /*patience*/) {
  refuse();
}

}  // namespace cofab::detail::launcher
