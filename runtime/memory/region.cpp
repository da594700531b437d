#include <cofab/region.hpp>

#include <cofab/detail/handle.hpp>

#include "memory/region_state.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {

void region::require_state() const {
  if (!view_.state) detail::throw_null_handle("region");
}

region region::slice(std::size_t offset, std::size_t size) const {
  require_state();
  detail::check_slice(offset, size, view_.bytes.size());
  region part = *this;
  part.view_.bytes = view_.bytes.subspan(offset, size);
  return part;
}

remote_region region::remote() const {
  require_state();
  if (!view_.state->descriptor()) {
    detail::raise(errc::access_denied,
                  "this region has access::local, so it has no descriptor: allocate or register it with "
                  "access::remote_read, remote_write or remote_read_write");
  }
  const auto offset = static_cast<std::size_t>(view_.bytes.data() - view_.state->memory().data());
  return detail::internals::remote(view_.state->descriptor(), offset, size());
}

bool region::is_revoked() const noexcept { return view_.state && view_.state->revoking(); }

asio::any_io_executor detail::home_executor(const region_view& region) {
  return executor_from_any_thread(region.state->home());
}

}  // namespace cofab
