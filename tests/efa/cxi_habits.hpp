// Puts fi_getinfo and fi_fabric in front of libfabric's, to present tcp;ofi_rxm as "cxi", with some of its habits.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

namespace test {

struct cxi_habits {
  static cxi_habits& of_process();

  /// What the last fi_domain was given.
  std::vector<std::byte> auth_key;
  /// Sends complete with an error, as they do to another VNI.
  bool other_vni = false;
  /// Reading a queue fails, which makes cofab replace its endpoint.
  bool queues_fail = false;
  /// Closing an endpoint waits until this is cleared, for 3 s at most.
  std::atomic<bool> closing_blocks = false;
  std::atomic<int> closes_blocked = 0;
};

}  // namespace test
