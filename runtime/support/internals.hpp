#pragma once

#include <cofab/remote_region.hpp>

namespace cofab::detail {

/// The runtime's way into the public handles. Templates, so that it need not include them.
struct internals {
  static auto& core(auto& holder) noexcept { return holder.core_; }
  static auto& block(auto& message) noexcept { return message.block_; }
  static unsigned lane(const auto& session) noexcept { return session.lane_; }
  static auto& view(auto& region) noexcept { return region.view_; }

  template <class T, class... Args>
  static T make(Args&&... args) {
    return T(std::forward<Args>(args)...);
  }

  static const protocol::descriptor* descriptor(const remote_region& remote) noexcept {
    return remote.descriptor_.get();
  }
  static std::size_t offset(const remote_region& remote) noexcept { return remote.offset_; }

  static remote_region remote(std::shared_ptr<const protocol::descriptor> whole, std::size_t offset, std::size_t size) {
    remote_region made;
    made.descriptor_ = std::move(whole);
    made.offset_ = offset;
    made.size_ = size;
    return made;
  }
};

/// Throws errc::out_of_range.
void check_slice(std::size_t offset, std::size_t size, std::size_t available);

}  // namespace cofab::detail
