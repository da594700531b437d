#include "cuda/driver.hpp"

#include <unistd.h>

#include <atomic>

#include "support/log.hpp"
#include "support/shared_library.hpp"

namespace cofab::detail::cuda {
namespace {

std::atomic<pid_t> loaded_by = 0;

functions load() {
  try {
    // Where container runtimes mount it, if they do not add it to the linker's cache.
    const shared_library file(driver_file, "/usr/local/nvidia/lib64");
    functions found{};
#define COFAB_CUDA_FIND(name, symbol, ...) found.name = file.find<result(__VA_ARGS__)>(#symbol);
#define COFAB_CUDA_FIND_OPTIONAL(name, symbol, ...) found.name = file.find_optional<result(__VA_ARGS__)>(#symbol);
    COFAB_CUDA_FUNCTIONS(COFAB_CUDA_FIND)
    COFAB_CUDA_OPTIONAL_FUNCTIONS(COFAB_CUDA_FIND_OPTIONAL)
#undef COFAB_CUDA_FIND
#undef COFAB_CUDA_FIND_OPTIONAL
    stay_loaded();  // The threads that drive GPUs never end.
    loaded_by = ::getpid();
    return found;
  } catch (const error& failure) {
    raise(errc::provider_unavailable, "GPU memory needs NVIDIA's driver, version 515 or later: {}", failure.what());
  }
}

}  // namespace

const functions& driver() {
  static const functions loaded = load();
  return loaded;
}

bool is_inherited() noexcept { return loaded_by != 0 && loaded_by != ::getpid(); }

std::string name_of(result code) {
  const char* name = nullptr;
  return driver().error_name(code, &name) == success ? name : fmt::format("CUDA error {}", code);
}

void check(result code, const char* doing) {
  if (code != success)
    raise(code == out_of_memory ? errc::out_of_resources : errc::gpu_failure, "{} failed with {}", doing,
          name_of(code));
}

void refuse_if_inherited() {
  if (!is_inherited()) return;
  raise(errc::process_changed,
        "CUDA cannot be used in a child of a process that had used it: start the child with spawn or exec");
}

scope::scope(context current) {
  refuse_if_inherited();
  check(driver().push_context(current), "entering the GPU's context");
  driver().exchange_capture_mode(&capture_mode_);
}

scope::~scope() {
  context left = nullptr;
  driver().exchange_capture_mode(&capture_mode_);
  driver().pop_context(&left);
}

recorded_event::recorded_event(gpu& of, stream at) : gpu_event(of) {
  event made = nullptr;
  check(driver().create_event(&made, event_disable_timing), "making an event");
  handle_.reset(made);
  check(driver().record_event(made, at), "recording an event");
}

void recorded_event::destroyer::operator()(event made) const noexcept {
  if (!is_inherited()) driver().destroy_event(made);
}

own_stream make_stream() {
  constexpr int highest_priority = -100;  // The driver takes the nearest that it has.
  stream made = nullptr;
  check(driver().create_stream(&made, stream_non_blocking, highest_priority), "making a stream");
  return own_stream(made);
}

}  // namespace cofab::detail::cuda
