#include "host.hpp"

#include <pthread.h>

#include <csignal>

#include "queue_pair.hpp"

namespace efa_stand_in {

std::filesystem::path directory() {
  const char* const named = std::getenv("EFA_STAND_IN_DIRECTORY");
  if (!named) throw std::system_error(ENODEV, std::generic_category());
  return named;
}

host& host::get() {
  static host& only = *new host;
  return only;
}

host::host() {
  const auto unlock = [] { get().mutex.unlock(); };
  ::pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
}

void host::start_responder() {
  if (responder_.joinable()) return;
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  responder_ = std::thread([this] { respond(); });
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void host::respond() {
  for (;;) {
    const std::uint32_t rings = network.rings();
    {
      const std::scoped_lock lock(mutex);
      for (const auto& [number, next] : queue_pairs) next->respond();
    }
    network.await_ring(rings);
  }
}

clock::duration host::latency() { return std::chrono::microseconds(random_() % (random_() % 32 == 0 ? 200 : 16)); }

}  // namespace efa_stand_in

void efa_stand_in_fail_traffic_to(unsigned device, efa_stand_in::status with) {
  efa_stand_in::host::get().network.fault(device) = with;
}

void efa_stand_in_count(efa_stand_in::counters* out) {
  efa_stand_in::locked([out](const efa_stand_in::host& here) {
    *out = here.counts;
    out->registered_bytes = here.keys.bytes();
    out->queue_pairs = here.queue_pairs.size();
  });
}
