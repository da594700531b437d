// The floor on one host: round trips through two bare rings in shared memory, with both ends spinning.
#include <sys/mman.h>

#include <memory>
#include <stdexcept>

#include "bare_ring.hpp"
#include "harness.hpp"
#include "measure/process.hpp"

namespace cofab::bench {
namespace {

using namespace bare;

std::vector<figures> run(const arguments& given) {
  const std::size_t size = given.sizes.front();
  if (size > largest_size) throw std::invalid_argument("the size must be at most 120");
  const auto unmap = [](ring* both) { ::munmap(both, 2 * sizeof(ring)); };
  void* const memory = ::mmap(nullptr, 2 * sizeof(ring), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  const std::unique_ptr<ring[], decltype(unmap)> rings(static_cast<ring*>(memory), unmap);

  payload bytes{};
  std::uint64_t number = 0;
  measure::local_server server([&](const measure::announce& listening) {
    listening("shared memory");
    for (;;) {
      receive(rings[0], ++number, bytes, size);
      send(rings[1], number, bytes, size);
    }
  });
  figures found = measure_round(given.duration, size, [&](measure::meter& pace) {
    for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began)) {
      send(rings[0], ++number, bytes, size);
      receive(rings[1], number, bytes, size);
    }
    return pace.admitted();
  });
  server.stop();
  return {std::move(found)};
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  return cofab::bench::run_program(argc, argv, "Bare rings in shared memory", {"latency"}, cofab::bench::run);
}
