#include "fabric/process.hpp"

#include <dlfcn.h>
#include <sodium.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

namespace cofab::detail::fabric {
namespace {

// Debian's libfabric loads the InfiniPath library, whose handlers turn a crash or a SIGTERM into exit status 1 and
// leave a .btr file behind. Only those handlers are removed.
void remove_infinipath_handlers() noexcept {
  for (const int signal : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) {
    struct sigaction installed{};
    Dl_info origin{};
    if (::sigaction(signal, nullptr, &installed) != 0) continue;
    if (::dladdr(reinterpret_cast<void*>(installed.sa_sigaction), &origin) == 0 || !origin.dli_fname) continue;
    if (std::string_view(origin.dli_fname).find("infinipath") != std::string_view::npos)
      (void)std::signal(signal, SIG_DFL);
  }
}

bool prepare_once() noexcept {
  remove_infinipath_handlers();
  // libfabric reads this once, at whoever's first call; before main() no other thread can be reading the environment.
  ::setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);  // NOLINT(concurrency-mt-unsafe)
  // Otherwise rxm over verbs posts a receive to a connection that it has just freed, if a message was still unread.
  ::setenv("FI_OFI_RXM_USE_SRX", "1", 0);  // NOLINT(concurrency-mt-unsafe)
  return sodium_init() >= 0;
}

[[gnu::constructor(101)]] void prepare_before_main() noexcept { prepare_process(); }

}  // namespace

void prepare_process() noexcept { [[maybe_unused]] static const bool prepared = prepare_once(); }

}  // namespace cofab::detail::fabric
