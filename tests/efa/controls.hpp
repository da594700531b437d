// What a test can ask of the stand-in for the EFA device. It finds these with dlsym.
#pragma once

#include <cstddef>
#include <cstdint>

namespace efa_stand_in {

/// The device's own codes, which the provider passes on as prov_errno.
enum class status : std::uint8_t {
  ok = 0,
  bad_local_key = 5,
  too_long = 6,
  bad_remote_key = 7,
  no_such_queue_pair = 9,
  receiver_not_ready = 10,
  receive_too_short = 11,
  unresponsive = 13,
  unknown_peer = 14,
};

/// Of this process.
struct counters {
  std::size_t registered_bytes = 0;
  std::size_t queue_pairs = 0;
  std::size_t packets_overtaken = 0;
  std::size_t injected_failures = 0;
  std::size_t receivers_not_ready = 0;
  std::size_t transfers_served = 0;
  std::size_t transfers_refused = 0;
};

}  // namespace efa_stand_in

extern "C" {
/// From now on, whatever any process sends to that device fails so. `status::ok` mends it.
void efa_stand_in_fail_traffic_to(unsigned device, efa_stand_in::status with);
void efa_stand_in_count(efa_stand_in::counters* out);
}
