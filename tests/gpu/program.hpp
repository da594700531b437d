// CUDA as a program of the user's would call it. It works on the stand-in and on a real driver.
#pragma once

#include <future>

#include "cuda/driver.hpp"
#include "gpu/stand_in/controls.hpp"
#include "rpc/fixture.hpp"

namespace test::cuda {

using cofab::detail::cuda::address_of;
using cofab::detail::cuda::driver;

/// Null with a real driver.
stand_in::controls* stand_in();
int gpu_count();
/// Makes that GPU's primary context current on this thread.
void use_gpu(int number);

void* symbol(const char* name);
/// A function that cofab itself does not use.
template <class... Args>
int call(const char* name, Args... args) {
  return reinterpret_cast<int (*)(Args...)>(symbol(name))(args...);
}

using stream = cofab::detail::cuda::own_stream;
stream make_stream(bool blocking = false);

/// Holds a stream up until it is finished or destroyed.
class long_kernel {
 public:
  explicit long_kernel(void* on);
  long_kernel(const long_kernel&) = delete;
  long_kernel& operator=(const long_kernel&) = delete;
  ~long_kernel() { finish(); }

  void finish();

 private:
  std::optional<std::promise<void>> finished_{std::in_place};
};

/// Keeps the stand-in from finishing asynchronous copies, for as long as it lives.
struct held_copies {
  held_copies() { stand_in()->holds_copies = true; }
  held_copies(const held_copies&) = delete;
  held_copies& operator=(const held_copies&) = delete;
  ~held_copies() { stand_in()->holds_copies = false; }
};

enum class allocator : std::uint8_t { plain, expandable, stream_ordered, managed };
/// On the current GPU. Expandable memory is made of mappings of 2 MiB, and is unmapped without any wait.
std::shared_ptr<std::byte> allocate(std::size_t size, allocator from = allocator::plain);

/// On GPU 0, or on the host.
cofab::region region_in(const cofab::runtime& of, bool on_gpu, std::size_t size, access rights = access::local);

/// These take either kind of region. They use a stream that is ordered with no other, and wait for it.
void put(const cofab::region& memory, std::uint64_t seed);
std::vector<std::byte> contents(const cofab::region& memory);
[[nodiscard]] inline bool holds(const cofab::region& memory, std::uint64_t seed) {
  return test::holds(contents(memory), seed);
}
[[nodiscard]] bool is_all(const cofab::region& memory, unsigned char value);

/// Queues a fill, as a kernel would be.
void fill_on(void* on, const cofab::region& memory, unsigned char value);

/// A stage whose thread uses GPU 0.
struct gpu_stage : stage {
  template <class... Options>
  explicit gpu_stage(const Options&... given) : stage(given...) {
    use_gpu(0);
  }
};

}  // namespace test::cuda
