// The process's CUDA devices. Each is opened when its memory is first met, in its primary context.
#pragma once

#include "memory/gpu.hpp"

namespace cofab::detail::cuda {

/// Where the memory lies. It asks the driver only if the program has loaded that, and initialises nothing. Throws
/// cofab::error for GPU memory that cannot be used.
placement locate(std::span<std::byte> memory);

/// These two load and initialise the driver, and throw cofab::error.
int count_gpus();
gpu& open_gpu(int number);

}  // namespace cofab::detail::cuda
