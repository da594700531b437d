#pragma once

#include "completion_queue.hpp"
#include "devices.hpp"
#include "short_list.hpp"

namespace efa_stand_in {

/// A queue pair's incoming half.
class receiver {
 public:
  explicit receiver(const ibv_qp& of) noexcept : of_(of) {}

  void post(const ibv_recv_wr& wanted);
  [[nodiscard]] std::size_t outstanding() const noexcept { return receives_.size(); }
  /// Puts the packets whose time has come in the posted receives.
  void progress();
  /// Serves the peers' reads and writes, and tells an armed queue of packets.
  void respond();

 private:
  struct receive {
    std::uint64_t id;
    short_list<ibv_sge, most_ranges> room;
  };

  void notice_packets();
  void deliver(const packet& arrived);
  status serve(const transfer& asked, std::byte* bytes);

  host& here_ = host::get();
  const ibv_qp& of_;
  std::pmr::deque<receive> receives_{&here_.pool};
  std::pmr::multimap<clock::time_point, std::size_t> under_way_{&here_.pool};
  clock::time_point latest_sent_;
};

}  // namespace efa_stand_in
