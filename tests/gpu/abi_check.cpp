// Compiles only if runtime/cuda/api.hpp agrees with NVIDIA's header, where the machine has that.
#if __has_include(<cuda.h>)
#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <type_traits>

#include "cuda/api.hpp"

namespace cofab::detail::cuda {
namespace {

template <class Ours, class Theirs>
constexpr bool is_alike() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using ours = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    if constexpr (std::is_void_v<ours>) {
      return true;
    } else {
      return is_alike<ours, std::remove_cv_t<std::remove_pointer_t<Theirs>>>();
    }
  } else {
    return std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
  }
}

template <class... Ours, class... Theirs>
constexpr bool takes(result (* /*ours*/)(Ours...), CUresult (* /*theirs*/)(Theirs...)) {
  return (is_alike<Ours, Theirs>() && ...);
}

#define COFAB_COMPARE(name, symbol, ...) \
  static_assert(takes(static_cast<result (*)(__VA_ARGS__)>(nullptr), decltype(&symbol){}));
COFAB_CUDA_FUNCTIONS(COFAB_COMPARE)
#if CUDA_VERSION >= 12080
#define COFAB_COMPARE_BATCH(name, symbol, ...) \
  static_assert(takes(static_cast<result (*)(__VA_ARGS__)>(nullptr), PFN_cuMemcpyBatchAsync_v12080{}));
COFAB_CUDA_OPTIONAL_FUNCTIONS(COFAB_COMPARE_BATCH)
static_assert(copy_attributes().source_access_order == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
#endif

static_assert(out_of_memory == CUDA_ERROR_OUT_OF_MEMORY && not_ready == CUDA_ERROR_NOT_READY);
static_assert(capture_implicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT &&
              capture_mode_relaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(pointer_context == CU_POINTER_ATTRIBUTE_CONTEXT &&
              pointer_memory_type == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(pointer_sync_memops == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS &&
              pointer_is_managed == CU_POINTER_ATTRIBUTE_IS_MANAGED);
static_assert(pointer_device_ordinal == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL &&
              memory_type_device == CU_MEMORYTYPE_DEVICE);
static_assert(device_writes_ordering == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
static_assert(device_dmabuf_supported == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
static_assert(writes_ordered_for_owner == CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
static_assert(stream_non_blocking == CU_STREAM_NON_BLOCKING && event_disable_timing == CU_EVENT_DISABLE_TIMING);
static_assert(host_register_portable == CU_MEMHOSTREGISTER_PORTABLE &&
              handle_type_dmabuf == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);

}  // namespace
}  // namespace cofab::detail::cuda
#endif
