#pragma once

#include "memory/exposure_cache.hpp"
#include "transfer/access_server.hpp"
#include "transfer/staging.hpp"

namespace cofab::detail {

/// The owner's side of protocol/portions.hpp. It checks the regions and the loan each time that it copies.
class portion_server {
 public:
  portion_server(transfer_host& host, exposure_cache& exposed, const access_server& loans) noexcept
      : host_(host), exposed_(exposed), loans_(loans) {}

  void on_record(const protocol::portion_ask& record);
  void on_record(const protocol::portion_end& record);
  void pump();
  /// For each heartbeat. Throws errc::timed_out if the peer is sitting on memory that it was lent.
  void tick();

  /// From the return of these, no copy is running for that loan, or for the peer at all. The second is for when nothing
  /// is exposed any more.
  void recall(std::uint64_t loan) noexcept;
  void halt() noexcept;

 private:
  enum class step : std::uint8_t { asked, loading, lent, storing, answered };
  struct portion {
    portion(staging& through, const protocol::portion_ask& record);

    std::uint64_t id;
    std::uint64_t loan;
    bool reads;
    std::vector<protocol::portion_piece> pieces;
    std::size_t size = 0;
    step now = step::asked;
    bool cut_short = false;
    staging_area::space place;
    gpu_copies copies;
  };

  /// Finds it a place, or refuses it. Returns false if it must wait for room.
  bool admit(portion& next);
  /// Returns whether the portion is over.
  bool advance(portion& next);
  bool is_allowed(const portion& next);
  void start_copies(portion& next);
  bool lend(portion& next);
  static protocol::portion_outcome outcome_of(const portion& copied) noexcept;
  void answer(portion& next, protocol::portion_outcome outcome);
  static void interrupt(portion& next) noexcept;

  transfer_host& host_;
  exposure_cache& exposed_;
  const access_server& loans_;
  std::list<portion> portions_;
  staging_area::turn turn_;
  std::uint64_t last_id_ = 0;
  duration stalled_{};
};

}  // namespace cofab::detail
