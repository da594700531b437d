#include "memory.hpp"

#include <nanobind/ndarray.h>

#include <fmt/format.h>

#include <cstring>

#include <cofab/pool.hpp>

#include "cuda/gpus.hpp"
#include "memory/block_lease.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"

namespace cofab::python {
namespace {

// Any view has a handle of its own, so that it outlives `release`.
int export_region(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  const nb::object whole = nb::steal(PyObject_CallMethod(self, "_view", nullptr));
  if (!whole.is_valid()) return -1;
  const nb::object owner = nb::steal(PyObject_GetAttrString(whole.ptr(), "obj"));
  return owner.is_valid() ? PyObject_GetBuffer(owner.ptr(), view, flags) : -1;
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
    op->succeed_after(std::move(make), [](auto made, engine& /*home*/) { return made; });
  });
}

python_region with_view(python_region& same, detail::region_view view) {
  held_region made = same.get();
  detail::internals::view(made.memory) = std::move(view);
  return python_region(std::move(made));
}

region register_for_long(const runtime& owner, kept_bytes kept, access rights) {
  region made = owner.register_memory(kept.bytes, rights, std::move(kept.owner));
  // The program still has the array when its region goes, and may reuse it at once.
  if (rights != access::local) detail::internals::view(made).state->cut_off_when_dropped();
  return made;
}

region register_briefly(const runtime& owner, kept_bytes kept, access rights) {
  // Below this, staging a GPU's bytes takes less time than showing them to a NIC.
  constexpr std::size_t smallest_worth_exporting = std::size_t{16} << 20U;
  detail::placement where = detail::cuda::locate(kept.bytes);
  if (!where.on) return owner.register_memory(kept.bytes, rights, std::move(kept.owner));
  where.is_fleeting = kept.bytes.size() < smallest_worth_exporting;
  region made;
  detail::internals::view(made) = {
      detail::internals::core(owner)->register_region(kept.bytes, rights, true, std::move(kept.owner), where),
      kept.bytes};
  return made;
}

void bind_gpu_regions(nb::module_& module, nb::class_<python_region>& type) {
  using detail::internals;
  type.def("_gpu", [](python_region& self) { return self.readable().gpu(); })
      .def("_address",
           [](python_region& self) {
             return nb::make_tuple(reinterpret_cast<std::uintptr_t>(self.readable().bytes().data()),
                                   self.get().readonly);
           })
      .def("_after",
           [](python_region& self, std::uintptr_t stream) {
             return with_view(self,
                              detail::after_stream(internals::view(self.readable()), reinterpret_cast<void*>(stream)));
           })
      .def("_after_queued",
           [](python_region& self, const std::vector<std::uintptr_t>& streams) {
             return with_view(self, detail::after_events(internals::view(self.readable()),
                                                         record_streams(self.readable(), streams)));
           })
      .def("_return_after",
           [](python_region& self, const std::vector<std::uintptr_t>& streams) {
             internals::view(self.readable()).block->return_after(record_streams(self.readable(), streams));
           })
      .def("_copy_out",
           [](python_region& self, std::size_t size) {
             const region from = self.readable().slice(0, size);
             const auto copy = std::make_shared<std::vector<std::byte>>(size);
             {
               const nb::gil_scoped_release waiting;
               detail::copy_out(internals::view(from), *copy);
             }
             return to_python({*copy, copy});
           })
      .def("_copy_in", [](python_region& self, nb::handle buffer) {
        const kept_bytes from = borrow_or_copy(buffer);
        const region to = self.writable().slice(0, from.bytes.size());
        const nb::gil_scoped_release waiting;
        detail::copy_in(from.bytes, internals::view(to));
      });
  // Starting CUDA takes a second or so, so this is never quick.
  module.def("allocate_on", [](const handle& on, int gpu, std::size_t size, std::uint8_t rights) {
    return registering(on, SIZE_MAX,
                       [=](const runtime& owner) { return held_region{owner.allocate_on(gpu, size, access{rights})}; });
  });
  module.def("wait_ready", [](const handle& on, python_region& ordered) {
    return on_engine(on, [memory = ordered.readable()](const operation_ptr& op) mutable {
      op->home().runtime().async_wait_ready(std::exchange(memory, {}), end(op));
    });
  });
  module.def("view_at", [](std::uintptr_t address, std::size_t size, nb::handle owner, bool readonly) {
    return to_python({{reinterpret_cast<std::byte*>(address), size}, std::make_shared<nb::object>(nb::borrow(owner))},
                     readonly);
  });
}

void bind_regions(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{{{Py_bf_getbuffer, reinterpret_cast<void*>(&export_region)},
                                                 {Py_bf_releasebuffer, reinterpret_cast<void*>(&end_export)},
                                                 {}}};
  nb::class_<python_region> type(module, "Region", nb::type_slots(slots.data()));
  bind_gpu_regions(module, type);
  type.def("__init__", [](python_region* self, python_region& same) { new (self) python_region(same.get()); })
      .def("_slice",
           [](python_region& self, std::size_t offset, std::size_t size) {
             return python_region({self.readable().slice(offset, size), self.get().readonly});
           })
      .def("_view",
           [](python_region& self) {
             if (self.readable().gpu())
               throw error(errc::bytes_on_gpu,
                           "this region is in a GPU's memory, which the CPU cannot touch: move it with send, read, "
                           "write or a loan, and see its values with torch.as_tensor or cupy.asarray");
             return to_python(keep(self.readable()), self.get().readonly);
           })
      .def("_require_writable", [](python_region& self) { (void)self.writable(); })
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
  module.def("register", [](const handle& on, const nb::list& views, std::uint8_t rights, bool briefly) {
    std::vector<std::pair<kept_bytes, bool>> all;
    std::size_t size = 0;
    for (const nb::handle next : views)
      size += all.emplace_back(borrow(next), nb::cast<bool>(next.attr("readonly"))).first.bytes.size();
    return registering(on, size, [all = std::move(all), rights, briefly](const runtime& owner) mutable {
      std::vector<held_region> made;
      made.reserve(all.size());
      for (auto& [kept, readonly] : all)
        made.push_back(
            {(briefly ? register_briefly : register_for_long)(owner, std::move(kept), access{rights}), readonly});
      return made;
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
  module.def("make_pool",
             [](const handle& on, std::size_t block_size, std::size_t count, std::uint8_t rights, int gpu) {
               const auto make = [=](const runtime& owner) {
                 return pool(owner, block_size, count, access{rights}, gpu < 0 ? std::nullopt : std::optional(gpu));
               };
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

detail::gpu_events record_streams(const region& memory, const std::vector<std::uintptr_t>& streams) {
  detail::gpu& on = *detail::internals::view(memory).state->on_gpu();
  detail::gpu_events events;
  events.reserve(streams.size());
  for (const std::uintptr_t stream : streams) events.push_back(on.record(reinterpret_cast<void*>(stream)));
  return events;
}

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
