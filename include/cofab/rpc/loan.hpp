#pragma once

#include <cofab/region.hpp>
#include <cofab/rpc/codec.hpp>

namespace cofab::rpc {

class loan;

namespace detail {
/// A call's message up to its argument. Throws errc::invalid_argument for a bad name.
output begin_call(std::string_view method, const loan& lent);
std::vector<region>& regions_of(loan& lent) noexcept;
}  // namespace detail

/// The memory that a call lends to its handler: pieces, numbered from 0 in the order they were added. The handler may
/// do to each what its region's access allows. A call that lends GPU memory leaves once that memory's streams
/// have done the work that they held when it was started.
class loan {
 public:
  /// The most that one loan holds.
  static constexpr std::size_t max_pieces = std::size_t{1} << 20U;

  loan() = default;
  /// Lends one piece.
  explicit loan(const region& piece) { add(piece); }

  /// Adds one piece, which costs a descriptor. Throws errc::access_denied for a region that is revoked or has
  /// access::local, and errc::limit_reached past `max_pieces`.
  void add(const region& piece);

  /// Adds a piece of `page_size` bytes at each offset in `pool`, for one descriptor and 8 bytes a page. Throws as `add`
  /// does, and errc::out_of_range.
  void add_pages(const region& pool, std::span<const std::size_t> offsets, std::size_t page_size);

  /// The number of pieces.
  [[nodiscard]] std::size_t size() const noexcept { return regions_.empty() ? 0 : pieces_; }

 private:
  friend output detail::begin_call(std::string_view method, const loan& lent);
  friend std::vector<region>& detail::regions_of(loan& lent) noexcept;

  std::vector<region> regions_;  // Held, so that none is revoked under the handler.
  std::vector<std::byte> encoded_;
  std::size_t pieces_ = 0;
};

}  // namespace cofab::rpc
