#include <cofab/rpc/loan.hpp>

#include <algorithm>

#include "memory/region_state.hpp"
#include "rpc/wire.hpp"
#include "support/log.hpp"

namespace cofab::rpc {

static_assert(loan::max_pieces == detail::wire::max_pieces);

void loan::add(const region& piece) {
  const std::size_t start = 0;
  add_pages(piece, {&start, 1}, piece.size());
}

void loan::add_pages(const region& pool, std::span<const std::size_t> offsets, std::size_t page_size) {
  const remote_region whole = cofab::detail::lendable(pool);
  if (pool.is_revoked()) detail::raise(errc::access_denied, "this region has been revoked, so it cannot be lent");
  const std::size_t before = size();
  if (offsets.size() > max_pieces - before) {
    detail::raise(errc::limit_reached, "a call lends at most {} pieces, and this would be {}: split it", max_pieces,
                  before + offsets.size());
  }
  if (offsets.empty()) return;
  (void)whole.slice(std::ranges::max(offsets), page_size);
  detail::wire::append_group(encoded_, whole, offsets, page_size);
  regions_.push_back(pool);
  pieces_ = before + offsets.size();
}

std::vector<region>& detail::regions_of(loan& lent) noexcept { return lent.regions_; }

output detail::begin_call(std::string_view method, const loan& lent) {
  return wire::begin_call(method, lent.regions_.size(), lent.encoded_);
}

}  // namespace cofab::rpc
