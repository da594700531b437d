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

job pmix_job() { refuse(); }
std::vector<std::string> exchange_by_pmix(const std::string& /*word*/, std::chrono::milliseconds /*patience*/) {
  refuse();
}

}  // namespace cofab::detail::launcher
