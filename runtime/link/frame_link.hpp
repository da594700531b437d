// The seam under a session's records: begin a frame, send it, be handed a frame.
#pragma once

#include <cstring>
#include <optional>

#include "link/link.hpp"

namespace cofab::detail {

class frame_flow;

/// Frames arrive in the order they were sent. The link owns their memory, and sends none that the peer has no room for.
class frame_link : public link {
 public:
  using link::link;

  /// How many frames the peer may have on their way, for our hello.
  [[nodiscard]] virtual std::uint32_t receives() const noexcept = 0;

  /// Room for at least `wanted` bytes of records, which is at most what the peer's hello allows; or none, and then
  /// `on_writable` follows. Room must be used, by `send_frame`, before the turn ends. Both may throw std::bad_alloc.
  virtual std::span<std::byte> begin_frame(std::size_t wanted) = 0;
  virtual void send_frame(std::size_t size) = 0;

  /// Copies a long run of bytes into the open frame.
  virtual void fill(std::byte* place, std::span<const std::byte> bytes) noexcept {
    std::memcpy(place, bytes.data(), bytes.size());
  }

  /// Whether the peer gets the frames that have been sent even if this end closes now.
  [[nodiscard]] virtual bool outlives_sender() const noexcept { return false; }

  /// The domain that a rail on the same path would be on; none if a session on this link can have no rails.
  [[nodiscard]] virtual std::optional<std::uint32_t> rail_nic() const noexcept { return std::nullopt; }
  /// What lets its frames go on over another link. Every link that has a `rail_nic` has one.
  [[nodiscard]] virtual frame_flow* flow() noexcept { return nullptr; }
};

}  // namespace cofab::detail
