#include "link/frame_pool.hpp"

#include <bit>

#include "protocol/credits.hpp"

namespace cofab::detail {

namespace {

constexpr std::chrono::milliseconds spare_slab_kept_for{500};

std::size_t room_for_wide_frames(const registry& memory, std::uint32_t nic) noexcept {
  return memory.traits(nic).registration_pins ? 0 : std::min(std::size_t{32} << 20U, memory.most_pinned_bytes() / 16);
}

}  // namespace

frame_pools::frame_pools(std::shared_ptr<registry> of, std::uint32_t nic) noexcept
    : memory(std::move(of)),
      traits(memory->traits(nic)),
      for_rails(*memory, nic, protocol::rail_frame_size, SIZE_MAX),
      small(*memory, nic, protocol::small_frame_size, SIZE_MAX),
      medium(*memory, nic, protocol::medium_frame_size, SIZE_MAX),
      wide(*memory, nic, protocol::wide_frame_size, room_for_wide_frames(*memory, nic)) {}

frame_pool::slab::slab(frame_pool& owner)
    : pool(owner),
      memory(frames_per_slab * pool.frame_size_),
      pin(pool.registry_.pin(pool.nic_, memory.bytes(), {.receive = true})) {}

frame_pool::frame frame_pool::take() {
  taken_ = true;
  if (partial_.empty()) {
    if (unused_.empty()) {
      partial_.push_back(*std::make_unique<slab>(*this).release());
      ++slab_count_;
    } else {
      partial_.push_back(unused_.front());
      --unused_count_;
    }
  }
  slab& from = partial_.front();
  const auto index = static_cast<unsigned>(std::countr_zero(from.free));
  from.free &= ~(1U << index);
  if (from.free == 0) from.unlink();
  return {from, index};
}

frame_pool::frame frame_pool::try_take() noexcept {
  if ((exhausted_ || slab_count_ >= most_slabs_) && partial_.empty() && unused_.empty()) return {};
  try {
    return take();
  } catch (const std::exception&) {
    exhausted_ = true;
    return {};
  }
}

void frame_pool::give_back(slab& from, unsigned index) noexcept {
  from.free |= 1U << index;
  if (from.free == all_free) {
    unused_.push_back(from);
    ++unused_count_;
  } else if (!from.linked()) {
    partial_.push_back(from);
  }
}

void frame_pool::trim(time_point now) noexcept {
  exhausted_ = false;
  if (std::exchange(taken_, false)) last_taken_ = now;
  free_unused(now - last_taken_ < spare_slab_kept_for ? 1 : 0);
}

void frame_pool::free_unused(std::size_t keep) noexcept {
  for (; unused_count_ > keep; --unused_count_, --slab_count_) std::unique_ptr<slab>(&unused_.front()).reset();
}

}  // namespace cofab::detail
