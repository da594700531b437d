#include "memory.hpp"

#include <nanobind/ndarray.h>

#include <fmt/format.h>

#include <cstring>

#include <cofab/pool.hpp>

#include "memory/region_state.hpp"
#include "support/internals.hpp"

namespace cofab::python {
namespace {

// Any view has a handle of its own, so that it outlives `release`.
int export_region(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  const nb::object whole = nb::steal(PyObject_CallMethod(self, "_view", nullptr));
  return whole.is_valid() ? PyObject_GetBuffer(PyMemoryView_GET_BASE(whole.ptr()), view, flags) : -1;
}

// Without this slot, NumPy would keep the region in place of its view.
void end_export(PyObject* /*self*/, Py_buffer* /*view*/) {}

template <class... Constraints>
nb::object view_of_tensor(nb::handle tensor, bool readonly) {
  nb::ndarray<nb::c_contig, Constraints...> array;
  if (!nb::try_cast(tensor, array, false)) return nb::none();
  const std::span bytes(const_cast<std::byte*>(static_cast<const std::byte*>(array.data())), array.nbytes());
  return to_python({bytes, std::make_shared<decltype(array)>(std::move(array))}, readonly);
}

/// An operation whose result is `make(runtime)`, which registers `size` bytes. A NIC pins each page, so the native
/// thread does that itself only where it is about as quick as starting another thread.
template <class Make>
python_operation registering(const handle& on, std::size_t size, Make make) {
  constexpr std::size_t largest_quick = std::size_t{1} << 20U;
  return on_engine(on, [size, make = std::move(make)](const operation_ptr& op) mutable {
    if (size <= largest_quick) return op->succeed_with([&] { return make(op->home().runtime()); });
    op->succeed_after(std::move(make), [](held_region made, engine& /*home*/) { return made; });
  });
}

void bind_regions(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{{{Py_bf_getbuffer, reinterpret_cast<void*>(&export_region)},
                                                 {Py_bf_releasebuffer, reinterpret_cast<void*>(&end_export)},
                                                 {}}};
  nb::class_<python_region>(module, "Region", nb::type_slots(slots.data()))
      .def("__init__", [](python_region* self, python_region& same) { new (self) python_region(same.get()); })
      .def("_slice",
           [](python_region& self, std::size_t offset, std::size_t size) {
             return python_region({self.readable().slice(offset, size), self.get().readonly});
           })
      .def("_view", [](python_region& self) { return to_python(keep(self.readable()), self.get().readonly); })
      .def("_size", [](python_region& self) { return self.readable().size(); })
      .def("_remote", [](python_region& self) { return self.readable().remote(); })
      .def("_release", &python_region::release);

  nb::class_<remote_region>(module, "RemoteRegion")
      .def("size", &remote_region::size)
      .def("slice", &remote_region::slice)
      .def("encode", [](const remote_region& self) {
        const std::vector<std::byte> encoded = self.encode();
        return nb::bytes(encoded.data(), encoded.size());
      });
  module.def("decode_remote", [](nb::handle data) { return remote_region::decode(borrow_or_copy(data).bytes); });

  module.def("allocate", [](const handle& on, std::size_t size, std::uint8_t rights) {
    return registering(on, size,
                       [=](const runtime& owner) { return held_region{owner.allocate(size, access{rights})}; });
  });
  module.def("register", [](const handle& on, nb::handle buffer, std::uint8_t rights, bool readonly) {
    kept_bytes kept = borrow(buffer);
    const std::size_t size = kept.bytes.size();
    return registering(on, size, [kept = std::move(kept), rights, readonly](const runtime& owner) mutable {
      region made = owner.register_memory(kept.bytes, access{rights}, std::move(kept.owner));
      // The program still has the array when its region goes, and may reuse it at once.
      if (access{rights} != access::local) detail::internals::view(made).state->cut_off_when_dropped();
      return held_region{std::move(made), readonly};
    });
  });
  module.def("revoke", [](const handle& on, python_region& exposed) {
    return on_engine(on, [memory = exposed.readable()](const operation_ptr& op) mutable {
      (void)op->home().runtime();
      std::exchange(memory, {}).async_revoke(end(op));
    });
  });
}

void bind_pools(nb::module_& module) {
  module.def("make_pool", [](const handle& on, std::size_t block_size, std::size_t count, std::uint8_t rights) {
    const auto make = [=](const runtime& owner) { return pool(owner, block_size, count, access{rights}); };
    // Pools are few, so none is worth sparing the thread.
    return on_engine(on, [make](const operation_ptr& op) {
      op->succeed_after(make, [](pool made, engine& home) { return home.adopt(std::move(made)); });
    });
  });
  module.def("acquire", [](const handle& from) {
    return begin_on<pool>(from, [](const pool& blocks, const operation_ptr& op) {
      blocks.async_acquire(end(op, [](region block) { return held_region{std::move(block)}; }));
    });
  });
  module.def("available", [](const handle& from) {
    return ask_of<pool>(from, [](const pool& blocks, engine& /*home*/) { return blocks.available(); });
  });
  module.def("pool_memory", [](const handle& from) {
    return ask_of<pool>(from, [](const pool& blocks, engine& /*home*/) { return held_region{blocks.memory()}; });
  });
}

}  // namespace

const held_region& python_region::get() {
  if (!held_.get().memory) throw error(errc::null_handle, "this region has been released");
  return held_.get();
}

const region& python_region::writable() {
  if (get().readonly) throw error(errc::access_denied, "this region's memory is read-only, so nothing can land in it");
  return readable();
}

void python_region::release() {
  if (held_.inherited()) return;
  held_.get() = {};
  release_returned();
}

nb::object to_python(held_region&& held) { return nb::cast(python_region(std::move(held))); }

std::vector<std::size_t> integers(nb::handle buffer) {
  const kept_bytes given = borrow_or_copy(buffer);
  std::vector<std::size_t> values(given.bytes.size() / sizeof(std::size_t));
  if (!values.empty()) std::memcpy(values.data(), given.bytes.data(), values.size() * sizeof(std::size_t));
  return values;
}

local_pieces::local_pieces(region of, nb::handle starts, nb::handle lengths)
    : memory(std::move(of)), offsets(integers(starts)), sizes(integers(lengths)) {
  if (sizes.size() != 1) require_count(sizes.size(), "sizes");
}

void local_pieces::require_count(std::size_t count, const char* what) const {
  if (count != offsets.size())
    throw error(errc::invalid_argument,
                fmt::format("a batch has {} local offsets and {} {}", offsets.size(), count, what));
}

void bind_memory(nb::module_& module) {
  bind_regions(module);
  bind_pools(module);
  // None if it is not contiguous.
  module.def("view_of_tensor", [](nb::handle tensor) {
    const nb::object view = view_of_tensor<>(tensor, false);
    return view.is_none() ? view_of_tensor<nb::ro>(tensor, true) : view;
  });
}

}  // namespace cofab::python
