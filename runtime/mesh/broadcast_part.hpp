#pragma once

#include <cofab/error.hpp>

#include "memory/gpu.hpp"
#include "mesh/byte_run.hpp"
#include "mesh/wire.hpp"

namespace cofab::detail {

class runtime_core;

/// What one member brings to a broadcast, and whether that goes with what the others bring. A member that cannot take
/// part says so in its terms, so that the others do not wait for it.
class broadcast_part {
 public:
  using all_terms = std::vector<mesh_wire::broadcast_terms>;  // By rank.

  broadcast_part(const runtime_core& home, unsigned own_rank, std::size_t mesh_size, const broadcast_operation& op);

  /// Encoded. A root in host memory encloses a few bytes.
  [[nodiscard]] mesh_wire::bytes terms() const;
  /// Every member comes to the same code.
  [[nodiscard]] std::optional<error> objection_to(const all_terms& terms) const;
  /// For terms without an objection. Returns whether they held all the bytes, for every member.
  [[nodiscard]] bool take_enclosed(const all_terms& terms) const;

  const unsigned rank;
  const std::size_t members;
  const unsigned root;
  std::optional<error> refusal;
  byte_run memory;
  std::shared_ptr<gpu_task> streams;  // Waits for what they held when the operation started. Null for host memory.
};

}  // namespace cofab::detail
