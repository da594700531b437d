// A part of a read or write that has GPU memory at either end, as the side that started it sees it.
#pragma once

#include <optional>

#include <cofab/detail/session_operations.hpp>

#include "transfer/staging.hpp"

namespace cofab::detail {

/// Which ends pass through host memory.
struct portion_route {
  bool staged_here = false;
  bool staged_there = false;
  bool is_direct = false;  // A NIC reaches GPU memory at an end that does not.

  [[nodiscard]] bool is_staged() const noexcept { return staged_here || staged_there; }
  bool operator==(const portion_route&) const = default;
};

struct portion_plan {
  struct piece {
    transfer_position at;
    std::size_t size;
  };

  portion_route route;
  std::vector<piece> pieces;
  std::size_t size = 0;
};

/// The ordinary read or write by which a portion crosses the network. It is `done` when it has ended.
struct portion_move final : transfer_operation {
  struct pair {
    region_view local;
    remote_region remote;
  };

  portion_move(const transfer_operation& whole, const portion_plan& plan, std::vector<pair> all) noexcept;

  std::vector<pair> pairs;
};

struct portion {
  enum class step : std::uint8_t { preparing, moving, finishing };

  portion(staging& through, const transfer_operation& of, portion_plan cut, const staging_area::space& space) noexcept
      : whole(of), plan(std::move(cut)), here(space), copies(through) {}

  /// Between our GPU memory and `here`, in the direction that the operation needs.
  void start_copies();
  /// The payload of its ask.
  [[nodiscard]] std::vector<std::byte> remote_pieces() const;
  /// Throws cofab::error.
  portion_move& make_move();

  const transfer_operation& whole;
  portion_plan plan;
  step now = step::preparing;
  staging_area::space here;
  gpu_copies copies;
  std::optional<portion_move> move;

  // For one that is staged there.
  std::uint64_t id = 0;  // From its ask until it has been ended, or its store answered.
  remote_region there;
  std::error_code refusal;
};

}  // namespace cofab::detail
