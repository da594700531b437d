#pragma once

#include <map>
#include <memory_resource>
#include <mutex>
#include <random>
#include <system_error>
#include <thread>

#include "memory_keys.hpp"
#include "wire.hpp"

namespace efa_stand_in {

class queue_pair;

/// EFA_STAND_IN_DIRECTORY, which the processes of one network share. Throws std::system_error if it is not set.
std::filesystem::path directory();

/// What the devices of this process have in common. `mutex` guards all of it, and every queue.
class host {
 public:
  /// It is never destroyed, since libfabric closes its devices at exit. Throws std::system_error.
  static host& get();

  /// Starts the thread that does what a device does while nobody polls.
  void start_responder();
  [[nodiscard]] bool has_address(const ibv_pd* domain, unsigned device) const {
    return address_handles.contains({domain, device});
  }
  /// Most packets take some microseconds, and a few much longer.
  clock::duration latency();

  std::mutex mutex;
  /// Keeps the stand-in out of the allocations that tests count.
  std::pmr::unsynchronized_pool_resource pool;
  wire network{directory() / "wire"};
  memory_keys keys;
  std::multimap<std::pair<const ibv_pd*, unsigned>, const ibv_ah*> address_handles;
  std::map<std::uint32_t, queue_pair*> queue_pairs;
  counters counts;

 private:
  host();
  [[noreturn]] void respond();

  std::minstd_rand random_{std::random_device()()};
  std::thread responder_;
};

/// Runs `body` under the host's mutex, and gives 0 or the number of the error that it threw.
int locked(auto body) noexcept {
  try {
    host& here = host::get();
    const std::scoped_lock lock(here.mutex);
    body(here);
    return 0;
  } catch (const std::system_error& failure) {
    return errno = failure.code().value();
  }
}

}  // namespace efa_stand_in
