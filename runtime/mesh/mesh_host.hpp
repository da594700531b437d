#pragma once

#include <cofab/session.hpp>

#include "mesh/wire.hpp"

namespace cofab::detail {

class runtime_core;

/// What the collectives see of their mesh.
class mesh_host {
 public:
  [[nodiscard]] virtual runtime_core& home() const noexcept = 0;
  /// The mesh's lane of the session to a member; null while that is down.
  [[nodiscard]] virtual session lane_to(unsigned rank) const = 0;
  /// Its rank and address, for an error's text.
  [[nodiscard]] virtual std::string name_of(unsigned rank) const = 0;

  /// These two skip a member that is down.
  virtual void tell(unsigned rank, const mesh_wire::any& message) = 0;
  virtual void tell_all(const mesh_wire::any& message) = 0;

 protected:
  ~mesh_host() = default;
};

}  // namespace cofab::detail
