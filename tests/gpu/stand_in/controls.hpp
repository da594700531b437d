// What a test can do to the stand-in for libcuda.so.1, and see of it, that it could not with a real driver.
#pragma once

#include <atomic>
#include <cstddef>

namespace stand_in {

struct controls {
  std::atomic<bool> holds_copies = false;  // Asynchronous copies wait, as behind a kernel in the same hardware queue.
  std::atomic<bool> has_faulted = false;   // As after a kernel's illegal access.
  std::atomic<bool> orders_writes = true;  // Of a NIC, for its kernels.
  std::atomic<std::size_t> bar_size = ~std::size_t{0};  // The largest dmabuf that a NIC can map.

  std::atomic<bool> is_initialised = false;
  std::atomic<unsigned> contexts = 0;  // A bit for each GPU whose primary context is active.
  std::atomic<std::size_t> held_copies = 0;
  std::atomic<std::size_t> copy_calls = 0;  // A batch is one.
  std::atomic<std::size_t> device_bytes = 0;
  std::atomic<std::size_t> locked_bytes = 0;
  std::atomic<std::size_t> events = 0;
};

}  // namespace stand_in

extern "C" stand_in::controls* cofab_stand_in_controls();
