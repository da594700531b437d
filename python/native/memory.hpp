// Regions as Python holds them, and arrays of offsets.
#pragma once

#include "memory/gpu_order.hpp"
#include "operation.hpp"

namespace cofab::python {

/// A region, and what Python knows of its memory that the pages' protection does not say.
struct held_region {
  region memory;
  bool readonly = false;
};

class python_region {
 public:
  explicit python_region(held_region held) : held_(std::move(held)) {}

  /// Throws once it has been released.
  const held_region& get();
  const region& readable() { return get().memory; }
  /// Throws errc::access_denied for read-only memory.
  const region& writable();
  void release();

 private:
  per_process<held_region> held_;
};

nb::object to_python(held_region&& held);

/// Marks what those streams of the region's GPU hold now.
detail::gpu_events record_streams(const region& memory, const std::vector<std::uintptr_t>& streams);

/// A copy of a buffer of 64-bit integers.
std::vector<std::size_t> integers(nb::handle buffer);

/// The places of a batch in local memory. One size stands for all.
struct local_pieces {
  local_pieces(region of, nb::handle starts, nb::handle lengths);

  [[nodiscard]] std::size_t size_of(std::size_t index) const { return sizes[sizes.size() == 1 ? 0 : index]; }
  /// Throws errc::invalid_argument unless there are as many of `what` as there are offsets.
  void require_count(std::size_t count, const char* what) const;

  /// `make(slice, index)` for each piece.
  template <class Make>
  auto map(Make make) const {
    const region here = memory;  // NOLINT(performance-unnecessary-copy-initialization): its slices share its count
    std::vector<decltype(make(here, 0))> batch;
    batch.reserve(offsets.size());
    for (std::size_t index = 0; index < offsets.size(); ++index)
      batch.push_back(make(here.slice(offsets[index], size_of(index)), index));
    return batch;
  }

  region memory;
  std::vector<std::size_t> offsets;
  std::vector<std::size_t> sizes;
};

void bind_memory(nb::module_& module);

}  // namespace cofab::python
