#include "mesh/byte_run.hpp"

#include <algorithm>

#include "memory/gpu_order.hpp"
#include "memory/region_state.hpp"
#include "support/internals.hpp"

namespace cofab::detail {

byte_run::byte_run(const std::vector<region>& regions) {
  for (const region& next : regions) {
    const region_view& given = internals::view(next);
    if (given.bytes.empty()) continue;
    region_view* const last = stretches_.empty() ? nullptr : &internals::view(stretches_.back().memory);
    if (last && last->state == given.state && last->bytes.data() + last->bytes.size() == given.bytes.data()) {
      last->bytes = {last->bytes.data(), last->bytes.size() + given.bytes.size()};
    } else {
      region_view& added = internals::view(stretches_.emplace_back(stretch{size_, {}}).memory);
      added = {given.state->shared_from_this(), given.bytes};
      if (given.state->on_gpu()) {
        added = after_events(added, {});
        on_gpu_ = true;
      }
    }
    size_ += given.bytes.size();
  }
}

region byte_run::part_at(std::size_t offset, std::size_t most) const {
  assert(offset < size_ && most != 0);
  const stretch& in = *std::prev(std::ranges::upper_bound(stretches_, offset, {}, &stretch::offset));
  const std::size_t skipped = offset - in.offset;
  return in.memory.slice(skipped, std::min(most, in.memory.size() - skipped));
}

void byte_run::load(std::size_t offset, std::span<std::byte> into) const {
  for (std::size_t done = 0; done < into.size();) {
    const region part = part_at(offset + done, into.size() - done);
    copy_out(internals::view(part), into.subspan(done, part.size()));
    done += part.size();
  }
}

void byte_run::store(std::size_t offset, std::span<const std::byte> from) const {
  for (std::size_t done = 0; done < from.size();) {
    const region part = part_at(offset + done, from.size() - done);
    copy_in(from.subspan(done, part.size()), internals::view(part));
    done += part.size();
  }
}

}  // namespace cofab::detail
