// Barriers and all-gathers, without I/O. In each round every member sends its contribution to every other, and rounds
// pair up by their order within an epoch. A member whose round fails moves to a new epoch and says so; that fails the
// round that another member still needs it for, so all of them start counting again, and no round mixes values from
// before and after a loss. A member that has finished no round of its epoch has no count to lose, and follows silently:
// that is how a restarted one joins.
#pragma once

#include <functional>
#include <optional>

#include <cofab/detail/mesh_operations.hpp>

#include "mesh/wire.hpp"

namespace cofab::detail {

class collectives {
 public:
  /// `broadcast` sends to every member that is up.
  collectives(loop& owner, unsigned rank, unsigned size, std::uint64_t incarnation,
              std::function<void(const mesh_wire::any&)> broadcast);

  void submit(collective_operation& op);
  void cancel(collective_operation& op, cancellation type);
  /// Ends every operation, and sends nothing.
  void end_all(std::error_code reason) noexcept;

  void on_up(unsigned rank, std::uint64_t incarnation);
  /// A member that left `settled` had finished every round that it began, so the present one may still succeed.
  void on_down(unsigned rank, bool settled);
  /// Throws protocol::violation.
  void on_contribution(unsigned rank, mesh_wire::contribution given);
  void on_new_epoch(unsigned rank, std::uint64_t epoch);

  [[nodiscard]] bool in_round() const noexcept { return in_round_; }
  [[nodiscard]] std::uint64_t epoch() const noexcept { return epoch_; }

 private:
  enum class presence : std::uint8_t { awaited, up, lost };

  struct member {
    presence state = presence::awaited;
    std::uint64_t incarnation = 0;
    std::uint64_t epoch = 0;
    std::vector<mesh_wire::contribution> early;
    std::optional<mesh_wire::contribution> given;  // To the present round.
  };

  void advance();
  [[nodiscard]] bool begin_round();
  void take_early(member& from);
  void finish_round();
  void leave_round() noexcept;
  void fail();
  void enter(std::uint64_t epoch);
  [[nodiscard]] bool anyone(presence state) const noexcept;

  loop& owner_;
  unsigned rank_;
  std::vector<member> members_;
  std::function<void(const mesh_wire::any&)> broadcast_;
  list<collective_operation> queue_;
  std::uint64_t epoch_ = 0;
  std::uint64_t newest_epoch_ = 0;  // Of any member.
  std::size_t awaited_ = 0;         // Contributions that the present round lacks.
  bool in_round_ = false;
  bool counting_ = false;  // A round of this epoch has finished.
  bool broken_ = false;    // A member was lost in this epoch, and the application has yet to hear of it.
};

}  // namespace cofab::detail
