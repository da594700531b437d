// libcuda.so.1, which is loaded only if the program has loaded it or asks for a GPU's memory.
#pragma once

#include <string>

#include "cuda/api.hpp"
#include "memory/gpu.hpp"

namespace cofab::detail::cuda {

constexpr const char* driver_file = "libcuda.so.1";

struct functions {
#define COFAB_CUDA_POINTER(name, symbol, ...) result (*name)(__VA_ARGS__);
  COFAB_CUDA_FUNCTIONS(COFAB_CUDA_POINTER)
  COFAB_CUDA_OPTIONAL_FUNCTIONS(COFAB_CUDA_POINTER)
#undef COFAB_CUDA_POINTER
};

/// Loads it on first use, without initialising it. Throws errc::provider_unavailable.
const functions& driver();
/// Whether that was in a parent of this process, which leaves the driver unusable here.
[[nodiscard]] bool is_inherited() noexcept;
/// Throws errc::process_changed.
void refuse_if_inherited();

[[nodiscard]] std::string name_of(result code);
/// Throws errc::gpu_failure or errc::out_of_resources.
void check(result code, const char* doing);

[[nodiscard]] inline address address_of(const void* bytes) noexcept { return reinterpret_cast<std::uintptr_t>(bytes); }

/// Makes a context current on this thread, and lets the thread's calls pass while the program captures a graph.
class scope {
 public:
  /// Throws cofab::error.
  explicit scope(context current);
  scope(const scope&) = delete;
  scope& operator=(const scope&) = delete;
  ~scope();

 private:
  int capture_mode_ = capture_mode_relaxed;
};

/// An event of the current context. Any thread may ask after it, or destroy it.
class recorded_event final : public gpu_event {
 public:
  /// Throws cofab::error.
  recorded_event(gpu& of, stream at);

  /// Success, `not_ready` or a failure.
  [[nodiscard]] result query() const noexcept { return driver().query_event(handle_.get()); }

 private:
  struct destroyer {
    void operator()(event made) const noexcept;
  };

  std::unique_ptr<void, destroyer> handle_;
};

struct stream_destroyer {
  void operator()(stream made) const noexcept { driver().destroy_stream(made); }
};
using own_stream = std::unique_ptr<void, stream_destroyer>;
/// In the current context. It is not ordered with any of the program's. Throws cofab::error.
own_stream make_stream();

}  // namespace cofab::detail::cuda
