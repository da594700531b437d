// Initialisation, devices and contexts.
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "state.hpp"

namespace stand_in {
namespace {

std::atomic<pid_t> initialised_by = 0;
std::array<gpu_context, gpu_count> primary{{{0}, {1}}};
gpu_context own_context{0};

// No destructor, since calls are made while threads and the process end.
struct context_stack {
  std::array<gpu_context*, 16> entries;
  std::size_t depth;
};
thread_local context_stack entered{};
thread_local int capture_mode = 0;

bool is_device(int number) { return number >= 0 && number < gpu_count; }

}  // namespace

controls& control() {
  static auto& only = *new controls;
  return only;
}

void undefined(const char* what) {
  (void)std::fprintf(stderr, "libcuda stand-in: %s\n", what);
  std::abort();
}

gpu_context* current_context() { return entered.depth == 0 ? nullptr : entered.entries.at(entered.depth - 1); }
bool is_relaxed() { return capture_mode == capture_mode_relaxed; }

result check(needs level) {
  if (initialised_by != ::getpid()) return not_initialised;
  if (level >= needs::health && control().has_faulted) return illegal_address;
  return level >= needs::context && !current_context() ? invalid_context : success;
}

result check_unsafe(needs level) {
  const result status = check(level);
  return status != success ? status : check_capture();
}

extern "C" {

controls* cofab_stand_in_controls() { return &control(); }

result cuInit(unsigned flags) {
  pid_t nobody = 0;
  initialised_by.compare_exchange_strong(nobody, ::getpid());
  control().is_initialised = true;
  return flags != 0 ? invalid_value : check(needs::initialisation);
}

result cuGetErrorName(result code, const char** name) {
  *name = code == illegal_address ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : code == out_of_memory ? "CUDA_ERROR_OUT_OF_MEMORY"
                                  : nullptr;
  return *name ? success : invalid_value;
}

result cuDeviceGetCount(int* count) {
  *count = gpu_count;
  return check(needs::initialisation);
}

result cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return is_device(ordinal) ? check(needs::initialisation) : invalid_device;
}

result cuDeviceGetAttribute(int* value, int which, int device) {
  if (which != device_dmabuf_supported && which != device_writes_ordering) return invalid_value;
  *value = which == device_dmabuf_supported ? 1 : control().orders_writes ? writes_ordered_for_owner : 0;
  return is_device(device) ? check(needs::initialisation) : invalid_device;
}

result cuDeviceGetPCIBusId(char* id, int size, int device) {
  (void)std::snprintf(id, static_cast<std::size_t>(size), "00FF:%02X:00.0", 0xA0 + device);
  return is_device(device) ? check(needs::initialisation) : invalid_device;
}

result cuDevicePrimaryCtxRetain(context* made, int device) {
  if (const result status = check_unsafe(needs::initialisation)) return status;
  if (!is_device(device)) return invalid_device;
  control().contexts |= 1U << static_cast<unsigned>(device);
  *made = &primary.at(static_cast<std::size_t>(device));
  return success;
}

result cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = static_cast<int>((control().contexts >> static_cast<unsigned>(device)) & 1U);
  return check(needs::initialisation);
}

result cuCtxPushCurrent_v2(context which) {
  if (const result status = check(needs::initialisation)) return status;
  if (!which) return invalid_context;
  entered.entries.at(entered.depth++) = static_cast<gpu_context*>(which);
  return success;
}

result cuCtxPopCurrent_v2(context* left) {
  if (!current_context()) return invalid_context;
  *left = entered.entries.at(--entered.depth);
  return success;
}

result cuCtxGetCurrent(context* current) {
  *current = current_context();
  return check(needs::initialisation);
}

result cuCtxCreate_v2(context* made, unsigned /*flags*/, int /*device*/) {
  return cuCtxPushCurrent_v2(*made = &own_context);
}

result cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return success;
}

}  // extern "C"

}  // namespace stand_in
