#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

namespace cofab::detail {

/// Who passes a broadcast to whom, and in what pieces. A large one goes down a chain, in the order of the ranks from
/// the root, so that each member sends it once. Where the hops would take longer than the bytes, it goes down a tree.
class broadcast_tree {
 public:
  broadcast_tree(std::size_t members, unsigned root, std::size_t size) noexcept
      : members_(members),
        root_(root),
        fan_out_(size / members >= smallest_piece ? 1 : std::max<std::size_t>(2, sent_by_a_node / (size + 1))),
        piece_(std::clamp(size / (pieces_for_each_hop * members) / smallest_piece * smallest_piece, smallest_piece,
                          largest_piece)) {}

  [[nodiscard]] std::optional<unsigned> parent_of(unsigned rank) const noexcept {
    return rank == root_ ? std::nullopt : std::optional(rank_at((position_of(rank) - 1) / fan_out_));
  }

  [[nodiscard]] std::vector<unsigned> children_of(unsigned rank) const {
    std::vector<unsigned> children;
    const std::size_t first = (position_of(rank) * fan_out_) + 1;
    for (std::size_t next = first; next < std::min(first + fan_out_, members_); ++next)
      children.push_back(rank_at(next));
    return children;
  }

  /// A member can pass a piece on only once all of it has landed, so each hop adds the time of one.
  [[nodiscard]] std::size_t piece_size() const noexcept { return piece_; }

 private:
  static constexpr std::size_t smallest_piece = std::size_t{64} << 10U;
  static constexpr std::size_t largest_piece = std::size_t{1} << 20U;
  static constexpr std::size_t pieces_for_each_hop = 32;
  static constexpr std::size_t sent_by_a_node = std::size_t{256} << 10U;  // Of a tree, in all.

  [[nodiscard]] std::size_t position_of(unsigned rank) const noexcept { return (rank + members_ - root_) % members_; }
  [[nodiscard]] unsigned rank_at(std::size_t position) const noexcept {
    return static_cast<unsigned>((position + root_) % members_);
  }

  std::size_t members_;
  unsigned root_;
  std::size_t fan_out_;
  std::size_t piece_;
};

}  // namespace cofab::detail
