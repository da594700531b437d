#include "mesh/landing.hpp"

#include "memory/region_state.hpp"
#include "mesh/wire.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"

namespace cofab::detail {
namespace {

// These two bound the memory that is pinned twice, and how long registering it holds up the loop.
constexpr std::size_t largest_place = std::size_t{16} << 20U;
constexpr std::size_t most_bytes_open = std::size_t{48} << 20U;
// Below this, a copy costs less than a registration and its revocation.
constexpr std::size_t smallest_registered = std::size_t{32} << 10U;
constexpr std::size_t largest_buffer = std::size_t{1} << 20U;

}  // namespace

class landing::revocation_watch final : public remote_waiter {
 public:
  explicit revocation_watch(std::shared_ptr<remote_wake> wake) noexcept : wake_(std::move(wake)) {}

  void finish(std::error_code /*result*/) override {
    over = true;
    wake_->request();
  }

  std::atomic<bool> over = false;

 private:
  std::shared_ptr<remote_wake> wake_;
};

landing::landing(runtime_core& home, const byte_run& memory, std::function<void()> on_revoked)
    : home_(home), memory_(memory), wake_(std::make_shared<remote_wake>(home.owner(), std::move(on_revoked))) {}

remote_region landing::open_place() {
  if (offered_ == memory_.size() || offered_ - landed_ >= most_bytes_open || open_.size() == mesh_wire::max_open_places)
    return {};
  const std::size_t buffered = small_bytes_ahead();
  const region part = memory_.part_at(offered_, largest_place);
  region_view made = buffered != 0 ? expose_buffer(buffered) : expose(internals::view(part));
  const region_view& exposed = open_.emplace_back(place{offered_, std::move(made), buffered != 0}).exposed;
  offered_ += exposed.bytes.size();
  return exposed.state->describe(exposed.bytes);
}

std::size_t landing::small_bytes_ahead() const {
  std::size_t size = 0;
  while (offered_ + size < memory_.size() && size < largest_buffer) {
    const region part = memory_.part_at(offered_ + size, smallest_registered);
    if (part.size() == smallest_registered || part.gpu()) break;
    size += part.size();
  }
  return size;
}

region_view landing::expose_buffer(std::size_t size) const {
  const auto buffer = std::make_shared<std::vector<std::byte>>(size);
  return {home_.register_region(*buffer, access::remote_write, true, buffer), *buffer};
}

region_view landing::expose(const region_view& part) const {
  placement where;
  if (const gpu_region* const on_gpu = part.state->gpu_part()) {
    where = on_gpu->place;
    where.is_fleeting = part.bytes.size() < smallest_registered || !part.state->is_reached_by_any();
  }
  return {home_.register_region(part.bytes, access::remote_write, true, nullptr, where), part.bytes};
}

void landing::on_landed(std::size_t offset, std::size_t size) {
  if (offset > offered_ || size > offered_ - offset) throw protocol::violation("it wrote past the places offered");
  if (offset != landed_) return;  // An earlier piece has failed, and so will the broadcast.
  for (const std::size_t end = offset + size; landed_ < end;) {
    const place& first = open_.front();
    const std::span<const std::byte> rest = first.exposed.bytes.subspan(landed_ - first.offset);
    const std::size_t here = std::min(rest.size(), end - landed_);
    if (first.is_buffer) memory_.store(landed_, rest.first(here));
    landed_ += here;
    if (here == rest.size()) close_first_place();
  }
}

// The handle is kept until the revocation is over, so that dropping it can still overtake that.
void landing::close_first_place() {
  if (!open_.front().is_buffer) {
    place& full = closing_.emplace_back(std::move(open_.front()));
    full.revoking = std::make_shared<revocation_watch>(wake_);
    std::weak_ptr<revocation> started;
    start_revocation(full.exposed, full.revoking, started);
  }
  open_.pop_front();
}

bool landing::settle() noexcept {
  while (!closing_.empty() && closing_.front().revoking->over) closing_.pop_front();
  return landed_ == memory_.size() && closing_.empty();
}

}  // namespace cofab::detail
