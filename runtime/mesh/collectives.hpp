// The order of a mesh's collectives. In each round every member sends its contribution to every other, and rounds
// pair up by their order within an epoch. A member whose round fails moves to a new epoch and says so; that fails the
// round that another member still needs it for, so all of them start counting again, and no round mixes values from
// before and after a loss. A member that has finished no round of its epoch has no count to lose, and follows without
// failing: that is how a restarted one joins.
//
// A broadcast is two rounds. In the first the members agree on its terms, and a small one ends there. Each contributes
// to the second once its relay has finished, so whatever fails a round also stops the bytes.
#pragma once

#include <optional>

#include <cofab/detail/mesh_operations.hpp>

#include "mesh/relay.hpp"

namespace cofab::detail {

class collectives {
 public:
  collectives(loop& owner, mesh_host& host, unsigned rank, unsigned size, std::uint64_t incarnation);

  void submit(collective_operation& op);
  void cancel(collective_operation& op, cancellation type);
  /// Counts as a loss, so that the others do not wait for this member's next call.
  void give_up();
  /// Ends every operation, and sends nothing.
  void end_all(std::error_code reason, const std::string& cause = {}) noexcept;

  void on_up(unsigned rank, std::uint64_t incarnation);
  /// A member that left `settled` had finished every round that it began, so the present one may still succeed.
  void on_down(unsigned rank, bool settled, std::string_view why);
  /// These throw protocol::violation.
  void on_message(unsigned rank, mesh_wire::contribution given);
  void on_message(unsigned rank, const mesh_wire::new_epoch& notice);
  void on_message(unsigned rank, const mesh_wire::place& offered);
  void on_message(unsigned rank, const mesh_wire::landed& notice);

  [[nodiscard]] bool in_round() const noexcept { return in_round_; }

 private:
  enum class presence : std::uint8_t { awaited, up, lost };

  struct member {
    presence state = presence::awaited;
    std::uint64_t incarnation = 0;
    std::uint64_t epoch = 0;
    std::vector<mesh_wire::contribution> early;
    std::optional<mesh_wire::contribution> given;  // To the present round.
    std::string loss;                              // In words, while it is lost.
  };

  void advance();
  [[nodiscard]] bool begin_round();
  void enter_round();
  void contribute(round_kind kind, mesh_wire::bytes value);
  void take_early(member& from);
  /// Returns false if the broadcast has failed.
  [[nodiscard]] bool advance_relay();
  void finish_round();
  void finish_terms(broadcast_operation& op);
  void conclude(collective_operation& op, const std::optional<error>& failure = {});
  void leave_round() noexcept;
  void fail();
  void enter(std::uint64_t epoch);
  void note_cause(std::string cause);
  void forget_cause();
  [[nodiscard]] bool anyone(presence state) const noexcept;

  loop& owner_;
  mesh_host& host_;
  unsigned rank_;
  std::vector<member> members_;
  list<collective_operation> queue_;
  std::unique_ptr<relay> relay_;  // For both rounds of a broadcast: places may come before the first has finished here.
  std::string cause_;             // The first that is known of the next failure.
  std::string cause_of_epoch_;
  std::uint64_t view_ = 0;  // Of the present round.
  std::uint64_t epoch_ = 0;
  std::uint64_t newest_epoch_ = 0;  // Of any member.
  std::size_t awaited_ = 0;         // Contributions that the present round lacks.
  bool in_round_ = false;
  bool counting_ = false;  // A round of this epoch has finished.
  bool broken_ = false;    // A member was lost in this epoch, and the application has yet to hear of it.
};

}  // namespace cofab::detail
