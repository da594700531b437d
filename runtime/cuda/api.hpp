// The part of the CUDA driver's binary interface that cofab uses, so that building needs nothing of NVIDIA's.
// tests/gpu/abi_check.cpp compares it with cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cofab::detail::cuda {

using result = int;
using address = unsigned long long;
using context = void*;
using stream = void*;
using event = void*;

constexpr result success = 0;
constexpr result out_of_memory = 2;
constexpr result not_ready = 600;
constexpr result capture_implicit = 906;

constexpr int pointer_context = 1;
constexpr int pointer_memory_type = 2;
constexpr int pointer_sync_memops = 6;
constexpr int pointer_is_managed = 8;
constexpr int pointer_device_ordinal = 9;
constexpr unsigned memory_type_device = 2;

constexpr int device_writes_ordering = 118;
constexpr int device_dmabuf_supported = 124;
constexpr int writes_ordered_for_owner = 100;

constexpr unsigned stream_non_blocking = 1;
constexpr unsigned event_disable_timing = 2;
constexpr unsigned host_register_portable = 1;
constexpr int capture_mode_relaxed = 2;
constexpr int handle_type_dmabuf = 1;

struct copy_attributes {
  int source_access_order = 1;  // In stream order.
  int hints[4] = {};            // NOLINT(*-avoid-c-arrays): it is C's
  unsigned flags = 0;
};

}  // namespace cofab::detail::cuda

// X(our name, the exported symbol, parameters...). Each returns a `result`.
#define COFAB_CUDA_FUNCTIONS(X)                                                                        \
  X(init, cuInit, unsigned)                                                                            \
  X(error_name, cuGetErrorName, result, const char**)                                                  \
  X(device_count, cuDeviceGetCount, int*)                                                              \
  X(device, cuDeviceGet, int*, int)                                                                    \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                            \
  X(device_bus_id, cuDeviceGetPCIBusId, char*, int, int)                                               \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, context*, int)                                   \
  X(push_context, cuCtxPushCurrent_v2, context)                                                        \
  X(pop_context, cuCtxPopCurrent_v2, context*)                                                         \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                    \
  X(pointer_attributes, cuPointerGetAttributes, unsigned, int*, void**, address)                       \
  X(set_pointer_attribute, cuPointerSetAttribute, const void*, int, address)                           \
  X(address_range, cuMemGetAddressRange_v2, address*, std::size_t*, address)                           \
  X(export_range, cuMemGetHandleForAddressRange, void*, address, std::size_t, int, unsigned long long) \
  X(allocate, cuMemAlloc_v2, address*, std::size_t)                                                    \
  X(release, cuMemFree_v2, address)                                                                    \
  X(lock_pages, cuMemHostRegister_v2, void*, std::size_t, unsigned)                                    \
  X(unlock_pages, cuMemHostUnregister, void*)                                                          \
  X(create_stream, cuStreamCreateWithPriority, stream*, unsigned, int)                                 \
  X(destroy_stream, cuStreamDestroy_v2, stream)                                                        \
  X(stream_context, cuStreamGetCtx, stream, context*)                                                  \
  X(is_capturing, cuStreamIsCapturing, stream, int*)                                                   \
  X(synchronize_stream, cuStreamSynchronize, stream)                                                   \
  X(create_event, cuEventCreate, event*, unsigned)                                                     \
  X(destroy_event, cuEventDestroy_v2, event)                                                           \
  X(record_event, cuEventRecord, event, stream)                                                        \
  X(query_event, cuEventQuery, event)                                                                  \
  X(copy, cuMemcpyAsync, address, address, std::size_t, stream)                                        \
  X(fill, cuMemsetD8Async, address, unsigned char, std::size_t, stream)

// As CUDA 12.8 has it. Later drivers keep that symbol beside a newer one, and earlier ones lack it.
#define COFAB_CUDA_OPTIONAL_FUNCTIONS(X)                                                                           \
  X(copy_batch, cuMemcpyBatchAsync, address*, address*, std::size_t*, std::size_t, copy_attributes*, std::size_t*, \
    std::size_t, std::size_t*, stream)
