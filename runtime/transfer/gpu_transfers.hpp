#pragma once

#include "transfer/portion.hpp"
#include "transfer/transfers.hpp"

namespace cofab::detail {

class remote_access;

/// The reads and writes that have GPU memory at either end. Each waits for its streams, and is then cut into portions,
/// which move as ordinary reads and writes. So striping, failover and loans need to know nothing of GPUs.
class gpu_transfers {
 public:
  gpu_transfers(transfer_host& host, remote_access& carrier, transfers& rma) noexcept
      : host_(host), carrier_(carrier), rma_(rma) {}

  /// The operation has been checked, and has bytes to move.
  void submit(transfer_operation& op);
  /// Returns false if that kind of cancellation has no effect. The grace is kept here, since what it gives up is the
  /// network: a copy that has begun is waited for, and not by blocking.
  bool cancel(transfer_operation& op, cancellation type);
  void pump();

  void on_record(const protocol::portion_lent& record);
  void on_record(const protocol::portion_answer& record);

  /// As those of `access_client`.
  void halt(std::error_code reason);
  void give_up_all();
  void abandon(std::error_code reason) noexcept;

  [[nodiscard]] bool idle() const noexcept { return cutting_.empty() && cut_.empty(); }

 private:
  /// It owns itself, from its submission until its operation ends.
  struct job final : list_node, timer {
    job(gpu_transfers& in, transfer_operation& of)
        : timer(in.host_.owner), all(in), op(of), streams(in.host_.staged()) {}
    void on_expiry() override;

    gpu_transfers& all;
    transfer_operation& op;
    gpu_copies streams;
    transfer_position next;
    std::size_t portions = 0;
    std::error_code ending;
    bool has_moved = false;
    bool may_go_direct = true;
  };
  struct job_portion : portion {
    job_portion(job& in, portion_plan cut, const staging_area::space& through)
        : portion(in.all.host_.staged(), in.op, std::move(cut), through), of(in) {}

    job& of;
  };

  void cut_more();
  /// Returns false if there is no room to stage it.
  bool cut_portion(job& from);
  [[nodiscard]] portion_route route_of(const transfer_entry& entry, const job& in);

  /// These return whether the portion is over.
  bool advance(job_portion& next);
  bool prepare(job_portion& next);
  void on_moved(job_portion& next);
  bool ask(portion& next);
  void end_ask(portion& next, bool stores);
  portion* find_asked(std::uint64_t id);
  void advance_all();

  void stop(job& which, std::error_code reason);
  void give_up(job& which);
  void end_now(job& which);
  void complete_if_over(job& which) noexcept;

  transfer_host& host_;
  remote_access& carrier_;
  transfers& rma_;
  list<job> cutting_;
  list<job> cut_;
  std::list<job_portion> portions_;
  staging_area::turn turn_;
  std::uint64_t last_id_ = 0;
  std::vector<std::uint64_t> stores_in_doubt_;
};

}  // namespace cofab::detail
