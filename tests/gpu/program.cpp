#include "gpu/program.hpp"

#include <dlfcn.h>

namespace test::cuda {
namespace {

using cofab::detail::cuda::address;

void must(int status) {
  if (status != 0) throw std::runtime_error("the test's own CUDA call failed with " + std::to_string(status));
}

void copy_bytes(void* to, const void* from, std::size_t size) {
  if (size == 0) return;
  const stream on = make_stream();
  must(driver().copy(address_of(to), address_of(from), size, on.get()));
  must(driver().synchronize_stream(on.get()));
}

std::shared_ptr<std::byte> expandable(std::size_t size) {
  constexpr std::size_t mapping = 2 * MiB;
  constexpr unsigned long long no_flags = 0;
  const std::size_t mapped = (size + mapping - 1) / mapping * mapping;
  // As CUmemAllocationProp and CUmemAccessDesc lie: pinned on GPU 0, fit for RDMA; and for reading and writing there.
  const std::array<std::uint32_t, 8> properties{1, 0, 1, 0, 0, 0, 0x100, 0};
  const std::array<std::uint32_t, 3> rights{1, 0, 3};
  address start = 0;
  must(call("cuMemAddressReserve", &start, mapped, std::size_t{0}, address{0}, no_flags));
  for (address at = start; at < start + mapped; at += mapping) {
    unsigned long long handle = 0;
    must(call("cuMemCreate", &handle, mapping, properties.data(), no_flags));
    must(call("cuMemMap", at, mapping, std::size_t{0}, handle, no_flags));
    must(call("cuMemRelease", handle));
  }
  must(call("cuMemSetAccess", start, mapped, rights.data(), std::size_t{1}));
  return {reinterpret_cast<std::byte*>(start), [start, mapped](std::byte* /*same*/) {
            for (address at = start; at < start + mapped; at += mapping) call("cuMemUnmap", at, mapping);
          }};
}

}  // namespace

void* symbol(const char* name) {
  static void* const library = ::dlopen(cofab::detail::cuda::driver_file, RTLD_NOW);
  if (!library) throw std::runtime_error("there is no libcuda.so.1: put the stand-in's directory in LD_LIBRARY_PATH");
  return ::dlsym(library, name);
}

stand_in::controls* stand_in() {
  auto* const find = reinterpret_cast<decltype(&cofab_stand_in_controls)>(symbol("cofab_stand_in_controls"));
  return find ? find() : nullptr;
}

int gpu_count() {
  int count = 0;
  must(driver().init(0));
  must(driver().device_count(&count));
  return count;
}

void use_gpu(int number) {
  void* context = nullptr;
  must(driver().init(0));
  driver().pop_context(&context);
  must(driver().retain_primary_context(&context, number));
  must(driver().push_context(context));
}

stream make_stream(bool blocking) {
  void* made = nullptr;
  must(driver().create_stream(&made, blocking ? 0 : cofab::detail::cuda::stream_non_blocking, 0));
  return stream(made);
}

long_kernel::long_kernel(void* on) {
  using end = std::future<void>;
  void (*const wait)(void*) = [](void* of) { std::unique_ptr<end>(static_cast<end*>(of))->wait(); };
  must(call("cuLaunchHostFunc", on, wait, new end(finished_.value().get_future())));
}

void long_kernel::finish() { finished_.reset(); }

std::shared_ptr<std::byte> allocate(std::size_t size, allocator from) {
  constexpr unsigned attach_global = 1;
  if (from == allocator::expandable) return expandable(size);
  address start = 0;
  if (from == allocator::plain) must(driver().allocate(&start, size));
  if (from == allocator::stream_ordered) must(call("cuMemAllocAsync", &start, size, static_cast<void*>(nullptr)));
  if (from == allocator::managed) must(call("cuMemAllocManaged", &start, size, attach_global));
  must(driver().synchronize_stream(nullptr));
  return {reinterpret_cast<std::byte*>(start), [start](std::byte* /*same*/) { driver().release(start); }};
}

cofab::region region_in(const cofab::runtime& of, bool on_gpu, std::size_t size, access rights) {
  return on_gpu ? of.allocate_on(0, size, rights) : of.allocate(size, rights);
}

void put(const cofab::region& memory, std::uint64_t seed) {
  if (!memory.gpu()) return fill(memory.bytes(), seed);
  copy_bytes(memory.bytes().data(), pattern(memory.size(), seed).data(), memory.size());
}

std::vector<std::byte> contents(const cofab::region& memory) {
  if (!memory.gpu()) return {memory.bytes().begin(), memory.bytes().end()};
  std::vector<std::byte> found(memory.size());
  copy_bytes(found.data(), memory.bytes().data(), memory.size());
  return found;
}

bool is_all(const cofab::region& memory, unsigned char value) {
  const std::vector<std::byte> found = contents(memory);
  return found.empty() ||
         (found[0] == std::byte{value} && std::memcmp(found.data(), found.data() + 1, found.size() - 1) == 0);
}

void fill_on(void* on, const cofab::region& memory, unsigned char value) {
  must(driver().fill(address_of(memory.bytes().data()), value, memory.size(), on));
}

}  // namespace test::cuda
