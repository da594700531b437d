// Freeing a GPU's memory, or unlocking the host's, may wait for every kernel on the device. So a thread of its own does
// that, and neither a loop nor a copy waits with it.
#pragma once

#include <functional>

#include "cuda/api.hpp"

namespace cofab::detail::cuda {

/// Calls `release` with the context current. It is dropped once the program is ending, and in a forked child.
void release_later(context in, std::function<void()> release) noexcept;
/// Blocks until those so far have run.
void await_releases();

}  // namespace cofab::detail::cuda
