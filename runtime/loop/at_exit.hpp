#pragma once

#include <cstdint>

namespace cofab::detail {

class loop;

/// 0 until the thread has called `deliver_at_exit`. Unlike a thread's id, it is never used again.
extern constinit thread_local std::uint64_t thread_number;

/// Has `exit` deliver what the loop's sessions have accepted, unless its io_context is destroyed first. Call it on the
/// thread that runs the loop, and again whenever that is another. Returns that thread's number.
std::uint64_t deliver_at_exit(loop& running);

}  // namespace cofab::detail
