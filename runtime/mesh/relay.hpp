#pragma once

#include <map>

#include "memory/gpu_order.hpp"
#include "mesh/broadcast_part.hpp"
#include "mesh/forwarding.hpp"
#include "mesh/landing.hpp"
#include "mesh/mesh_host.hpp"

namespace cofab::detail {

/// Moves the bytes of a broadcast through one member: its parent writes them into its memory, and it writes what has
/// landed to its children. Once it has been destroyed, nothing touches that memory.
class relay {
 public:
  /// It does nothing before `advance`. `on_change` asks for another call of that, and may destroy this.
  relay(mesh_host& host, const broadcast_part& part, std::uint64_t epoch, std::function<void()> on_change);

  /// These two throw protocol::violation.
  void on_place(unsigned rank, const remote_region& offered);
  void on_landed(unsigned rank, std::size_t offset, std::size_t size);

  /// Returns whether this member and its children have all the bytes. Throws cofab::error.
  [[nodiscard]] bool advance();

 private:
  [[nodiscard]] bool streams_have_passed();
  void check(unsigned rank, const forwarding& child);
  void on_patience_over();
  void report_change() const;

  mesh_host& host_;
  const broadcast_part& part_;
  std::uint64_t epoch_;
  std::function<void()> on_change_;
  std::optional<unsigned> parent_;
  std::optional<landing> incoming_;  // From the parent.
  std::map<unsigned, forwarding> children_;
  std::optional<gpu_wait> streams_;
  std::optional<std::error_code> streams_result_;
  program_timer<relay, &relay::on_patience_over> patience_;
  bool is_out_of_patience_ = false;
};

}  // namespace cofab::detail
