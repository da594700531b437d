#pragma once

#include <optional>

#include <cofab/detail/revoke.hpp>
#include <cofab/remote_region.hpp>

namespace cofab {

/// Registered memory: a shared, nullable handle that may cross threads. Dropping the last handle revokes the region:
/// at once if its memory has no owner, and otherwise in the background, before the owner is released.
class region {
 public:
  region() = default;

  explicit operator bool() const noexcept { return view_.state != nullptr; }
  /// In bytes; 0 for a null region.
  [[nodiscard]] std::size_t size() const noexcept { return bytes().size(); }
  /// The memory itself. On a GPU these are device addresses, for kernels and CUDA's copies. Give cofab the region
  /// itself.
  [[nodiscard]] std::span<std::byte> bytes() const noexcept {
    return view_.state ? view_.bytes : std::span<std::byte>{};
  }

  /// A part of the region, which shares its ownership and key. Throws errc::out_of_range.
  [[nodiscard]] region slice(std::size_t offset, std::size_t size) const;

  /// The number of the GPU whose memory this is; none for the host's.
  [[nodiscard]] std::optional<int> gpu() const noexcept;

  /// The same GPU memory. Each operation on it, or on its slices, first waits for the work that this `cudaStream_t`
  /// holds when the operation starts. Otherwise it waits for the default stream. Throws errc::invalid_argument for host
  /// memory.
  [[nodiscard]] region after(void* cuda_stream) const;

  /// The descriptor that peers use. Throws errc::access_denied for a region with access::local. The first call on a
  /// pool's block registers it, and can throw as `runtime::allocate` does.
  [[nodiscard]] remote_region remote() const;

  /// Ends all remote access, in flight or later; the region stays usable locally. A slice is refused with
  /// errc::invalid_argument. A peer that does not confirm within `cancel_grace` loses its rails.
  ///
  /// Completes with `(std::error_code)`. Revocation cannot be taken back: terminal cancellation shortens any wait to
  /// `cancel_grace`, and the result is still success.
  template <class Token = detail::default_token>
  auto async_revoke(Token&& token = {}) const {
    require_state();
    return asio::async_initiate<Token, void(detail::asio_code)>(detail::revoke_initiation{view_}, token);
  }

  /// True from the moment `async_revoke` starts on the whole region, for its slices too. One without remote access has
  /// nothing to revoke, and stays false.
  [[nodiscard]] bool is_revoked() const noexcept;

 private:
  friend struct detail::internals;
  void require_state() const;

  detail::region_view view_;
};

/// One entry of a batched read or write: `local.size()` bytes move.
struct transfer {
  transfer() = default;
  /// Pairs local memory with the peer's.
  transfer(region here, remote_region there) noexcept : local(std::move(here)), remote(std::move(there)) {}

  region local;          ///< The source of a write, or the target of a read.
  remote_region remote;  ///< At least as large as `local`.
};

}  // namespace cofab
