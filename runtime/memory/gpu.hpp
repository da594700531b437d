// A GPU, as the layers above its driver see it. Everything here may be used from any thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <system_error>
#include <vector>

#include "memory/mapping.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {

class gpu;

/// The point that one of the program's streams had reached.
class gpu_event {
 public:
  explicit gpu_event(gpu& of) noexcept : on(of) {}
  gpu_event(const gpu_event&) = delete;
  gpu_event& operator=(const gpu_event&) = delete;
  virtual ~gpu_event() = default;

  gpu& on;
};
using gpu_events = std::vector<std::shared_ptr<gpu_event>>;

/// Host memory that GPUs copy to and from. The first to do so locks it.
struct staging_pages {
  std::shared_ptr<mapping> memory;
  std::mutex mutex{};
  std::shared_ptr<void> lock{};
  std::atomic<bool> is_locked = false;
};

/// GPU memory as a NIC can register it.
struct gpu_export {
  unique_fd dmabuf;
  std::uint64_t offset = 0;  // Of the first byte.
};

/// Copies for a GPU to make. They begin only once their events have passed, so a task never waits inside the driver for
/// the program's kernels, and can be withdrawn until then.
class gpu_task {
 public:
  enum class kind : std::uint8_t { wait, load, store, clear };
  struct piece {
    std::byte* device;
    std::byte* host;
    std::size_t size;
  };

  gpu_task(gpu& by, kind of) noexcept : on(by), what(of) {}

  /// Joins the piece to the last where they touch.
  void add(const piece& next);

  /// Calls `then` on whichever thread ends the task, or now if it is over.
  void when_over(std::function<void()> then);
  /// Ends it with that result, unless it has begun.
  void withdraw(std::error_code reason) noexcept;
  [[nodiscard]] bool over() const noexcept;
  [[nodiscard]] std::error_code result() const noexcept;

  // These are for the GPU.

  /// Copies `source`. Returns false if the task has been withdrawn.
  bool begin() noexcept;
  void finish(std::error_code outcome) noexcept;
  void block_until_over() noexcept;

  gpu& on;
  const kind what;
  gpu_events after;
  std::vector<piece> pieces;
  std::shared_ptr<staging_pages> pages;  // Which the pieces' host bytes lie in.
  /// What a store first copies into its one piece. It is not read once `withdraw` has returned.
  std::span<const std::byte> source;

 private:
  enum class state : std::uint8_t { waiting, begun, over };

  void end(std::unique_lock<std::mutex> lock, std::error_code outcome) noexcept;

  mutable std::mutex mutex_;
  std::condition_variable ended_;
  state now_ = state::waiting;
  std::error_code result_;
  std::vector<std::function<void()>> when_over_;
};

/// It outlives every region. Whatever can fail here throws cofab::error.
class gpu {
 public:
  gpu(const gpu&) = delete;
  gpu& operator=(const gpu&) = delete;

  /// Zeroed memory, which goes when the pointer does.
  virtual std::shared_ptr<std::byte> allocate(std::size_t size) = 0;
  /// Marks the work that is queued on a stream now. Null is the default stream.
  virtual std::shared_ptr<gpu_event> record(void* stream) = 0;
  /// Stores begin in the order in which they were submitted.
  virtual void submit(std::shared_ptr<gpu_task> task) = 0;
  /// Blocks until a task that was submitted is over.
  virtual void await(gpu_task& task) noexcept = 0;
  /// The error's text says why a NIC cannot be given this memory.
  virtual gpu_export export_memory(std::span<std::byte> memory) = 0;

  const int number;
  const std::string pci_path;  // In sysfs; empty if it is not known.

 protected:
  gpu(int ordinal, std::string path) noexcept : number(ordinal), pci_path(std::move(path)) {}
  ~gpu() = default;
};

/// Where a region lies.
struct placement {
  gpu* on = nullptr;          // Null for host memory.
  bool cpu_may_touch = true;  // As it may managed memory.
  bool is_fleeting = false;   // It serves one message, which is not worth registering with a NIC.
};

}  // namespace cofab::detail
