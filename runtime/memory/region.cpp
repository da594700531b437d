#include <cofab/region.hpp>

#include <cofab/detail/handle.hpp>

#include "memory/block_lease.hpp"
#include "memory/gpu_order.hpp"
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

std::optional<int> region::gpu() const noexcept {
  const detail::gpu* const on = view_.state ? view_.state->on_gpu() : nullptr;
  return on ? std::optional(on->number) : std::nullopt;
}

region region::after(void* cuda_stream) const {
  require_state();
  region ordered;
  ordered.view_ = detail::after_stream(view_, cuda_stream);
  return ordered;
}

remote_region region::remote() const {
  require_state();
  const bool needs_own_key = view_.is_block() && view_.state->descriptor();
  return (needs_own_key ? view_.block->exposed() : view_.state)->describe(view_.bytes);
}

remote_region detail::lendable(const region& lent) {
  if (!lent) throw_null_handle("region");
  return internals::view(lent).state->describe(lent.bytes());
}

bool region::is_revoked() const noexcept {
  return view_.state && (view_.state->revoking() || (view_.is_block() && view_.block->revoking()));
}

asio::any_io_executor detail::home_executor(const region_view& region) {
  return executor_from_any_thread(region.state->home());
}

}  // namespace cofab
