#include "cuda/gpus.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "cuda/copier.hpp"
#include "cuda/releases.hpp"
#include "memory/gpu_region.hpp"
#include "support/log.hpp"

namespace cofab::detail::cuda {
namespace {

std::string pci_path_of(int device) {
  std::array<char, 32> id{};
  check(driver().device_bus_id(id.data(), id.size(), device), "asking for the GPU's PCI address");
  std::ranges::transform(id, id.begin(), [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  std::error_code not_listed;
  return std::filesystem::canonical(fmt::format("/sys/bus/pci/devices/{}", id.data()), not_listed);
}

class device final : public gpu {  // NOLINT(*-virtual-class-destructor): it is never destroyed
 public:
  device(int ordinal, int handle, context primary)
      : gpu(ordinal, pci_path_of(handle)), handle_(handle), context_(primary), copier_(*this, primary) {}

  std::shared_ptr<std::byte> allocate(std::size_t size) override {
    const scope entered(context_);
    address start = 0;
    result status = driver().allocate(&start, std::max<std::size_t>(size, 1));
    if (status == out_of_memory) {
      await_releases();
      status = driver().allocate(&start, std::max<std::size_t>(size, 1));
    }
    check(status, fmt::format("allocating {} bytes on GPU {}", size, number).c_str());
    std::shared_ptr<std::byte> made(reinterpret_cast<std::byte*>(start), [in = context_](std::byte* same) {
      release_later(in, [same] { driver().release(address_of(same)); });
    });
    make_copies_synchronous(start);
    const own_stream on = make_stream();
    check(driver().fill(start, 0, size, on.get()), "clearing new memory");
    check(driver().synchronize_stream(on.get()), "clearing new memory");
    return made;
  }

  std::shared_ptr<gpu_event> record(void* at) override {
    try {
      const scope entered(context_);
      int capture = 0;
      const result status = driver().is_capturing(at, &capture);
      if (status == capture_implicit || (status == success && capture != 0))
        throw error(errc::stream_capturing, make_error_code(errc::stream_capturing).message());
      check(status, "asking after a stream");
      context of_stream = nullptr;
      check(driver().stream_context(at, &of_stream), "asking for a stream's context");
      const scope entered_too(of_stream);
      return std::make_shared<recorded_event>(*this, at);
    } catch (const error& failure) {
      // Operations end with a bare code, so the driver's words would otherwise be lost.
      if (failure.code() == errc::gpu_failure && !has_warned_.exchange(true))
        log(log_level::warning, "on GPU {}, {}", number, failure.what());
      throw;
    }
  }

  void submit(std::shared_ptr<gpu_task> task) override {
    if (is_inherited()) return task->withdraw(errc::process_changed);
    try {
      copier_.submit(task);
    } catch (const std::system_error&) {
      task->withdraw(errc::out_of_resources);
    }
  }

  void await(gpu_task& task) noexcept override {
    if (!is_inherited()) task.block_until_over();
  }

  gpu_export export_memory(std::span<std::byte> memory) override {
    const scope entered(context_);
    if (attribute(device_dmabuf_supported) == 0)
      raise(errc::not_supported,
            "the GPU exports no dmabuf, which takes a data-centre model and NVIDIA's open kernel modules");
    if (attribute(device_writes_ordering) < writes_ordered_for_owner)
      raise(errc::not_supported, "the GPU does not order a NIC's writes before its own kernels' reads");
    // Whole pages, over as many mappings as the memory has.
    const auto page = static_cast<address>(::sysconf(_SC_PAGESIZE));
    const address first = address_of(memory.data()) / page * page;
    const address end = (address_of(memory.data()) + memory.size() + page - 1) / page * page;
    int fd = -1;
    const result status = driver().export_range(&fd, first, end - first, handle_type_dmabuf, 0);
    if (status != success) {
      raise(errc::not_supported,
            "the driver would not export it ({}), as it will not managed memory, most pools, or more than BAR1 holds",
            name_of(status));
    }
    return {unique_fd(fd), address_of(memory.data()) - first};
  }

  /// For memory that the driver says is on this GPU, and of that context if of any.
  void vet(std::span<std::byte> memory, context of) {
    if (of && of != context_) {
      raise(errc::not_supported,
            "this memory belongs to a context that the program made: allocate it in GPU {}'s primary context, as "
            "CUDA's runtime does",
            number);
    }
    const scope entered(context_);
    const address end = address_of(memory.data()) + memory.size();
    for (address next = address_of(memory.data()); next < end;) {
      address start = 0;
      std::size_t size = 0;
      if (driver().address_range(&start, &size, next) != success) {
        raise(errc::registration_failed, "only the first {} of the {} bytes to register are mapped on GPU {}",
              next - address_of(memory.data()), memory.size(), number);
      }
      make_copies_synchronous(start);
      next = start + size;
    }
  }

 private:
  // Otherwise a plain cudaMemcpy or cudaMemset may return early, and a peer that is then told reads the old bytes. The
  // driver refuses it for mapped memory and pools.
  static void make_copies_synchronous(address allocation) noexcept {
    const unsigned on = 1;
    driver().set_pointer_attribute(&on, pointer_sync_memops, allocation);
  }

  [[nodiscard]] int attribute(int which) const noexcept {
    int value = 0;
    driver().device_attribute(&value, which, handle_);
    return value;
  }

  int handle_;
  context context_;
  copier copier_;
  std::atomic<bool> has_warned_ = false;
};

device& device_numbered(int number) {
  static std::mutex mutex;
  static auto& opened = *new std::map<int, device>;
  const std::scoped_lock lock(mutex);
  if (const auto known = opened.find(number); known != opened.end()) return known->second;
  int handle = 0;
  context primary = nullptr;
  check(driver().device(&handle, number), "finding the GPU");
  check(driver().retain_primary_context(&primary, handle), "opening the GPU");
  return opened.try_emplace(number, number, handle, primary).first->second;
}

}  // namespace

placement locate(std::span<std::byte> memory) {
  if (is_on_gpu(memory)) refuse_if_inherited();
  const std::unique_ptr<void, int (*)(void*)> loaded(::dlopen(driver_file, RTLD_LAZY | RTLD_NOLOAD), &::dlclose);
  // Only this function is needed to tell host memory, so a driver that is too old for the rest does that no harm.
  const auto ask = reinterpret_cast<decltype(functions::pointer_attributes)>(
      loaded ? ::dlsym(loaded.get(), "cuPointerGetAttributes") : nullptr);
  if (!ask || memory.empty() || is_inherited()) return {};
  unsigned type = 0;
  unsigned is_managed = 0;
  int number = 0;
  context of = nullptr;
  std::array asked{pointer_memory_type, pointer_is_managed, pointer_device_ordinal, pointer_context};
  std::array<void*, asked.size()> answers{&type, &is_managed, &number, static_cast<void*>(&of)};
  if (ask(asked.size(), asked.data(), answers.data(), address_of(memory.data())) != success) return {};
  if (type != memory_type_device && is_managed == 0) return {};
  device& on = device_numbered(number);
  on.vet(memory, of);
  return {.on = &on, .cpu_may_touch = is_managed != 0};
}

int count_gpus() {
  refuse_if_inherited();
  int count = 0;
  if (const result status = driver().init(0); status != success)
    raise(errc::provider_unavailable,
          "CUDA did not start ({}): check nvidia-smi and CUDA_VISIBLE_DEVICES, and that this process was not forked "
          "from one that had used CUDA",
          name_of(status));
  check(driver().device_count(&count), "counting the GPUs");
  return count;
}

gpu& open_gpu(int number) {
  if (const int count = count_gpus(); number < 0 || number >= count)
    raise(errc::invalid_argument, "there is no GPU {}: this process sees {}, numbered from 0", number, count);
  return device_numbered(number);
}

}  // namespace cofab::detail::cuda
