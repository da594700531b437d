// The calling side of RPC: clients, channels, loans and streams.
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>

#include "bindings.hpp"
#include "memory.hpp"
#include "rpc.hpp"
#include "session.hpp"

namespace cofab::python {
namespace {

using python_loan = per_process<rpc::loan>;
using item_reader = rpc::reader<rpc::payload>;

/// A client or a channel. `closer` is a channel's other self, and null for a client.
struct caller_entry {
  rpc::caller calls;
  rpc::channel closer;
};

struct request {
  request(std::string name, nb::handle data, python_loan* lent, rpc::metadata entries,
          std::optional<std::chrono::microseconds> timeout)
      : method(std::move(name)), argument(snapshot(data)), options(std::move(entries)) {
    if (lent) options.lent = lent->get();
    if (timeout) options.deadline = steady_clock::now() + *timeout;
  }

  std::string method;
  kept_bytes argument;
  rpc::call_options options;
};

using python_request = per_process<request>;

void bind_loans(nb::module_& module) {
  nb::class_<python_loan>(module, "Loan")
      .def(nb::init<>())
      .def("add", [](python_loan& self, python_region& piece) { self.get().add(piece.readable()); })
      .def("add_pages",
           [](python_loan& self, python_region& pool, nb::handle offsets, std::size_t page_size) {
             self.get().add_pages(pool.readable(), integers(offsets), page_size);
           })
      .def("size", [](python_loan& self) { return self.get().size(); });
}

void bind_streams(nb::module_& module) {
  module.def("open_stream", [](const handle& through, python_request& made) {
    return ask_of<caller_entry>(through,
                                [what = std::move(made.get())](const caller_entry& entry, engine& home) mutable {
                                  return home.adopt(entry.calls.open_stream<rpc::payload>(
                                      what.method, std::exchange(what.argument, {}), std::move(what.options)));
                                });
  });
  // Gives the bytes, and whether they are an item rather than the result.
  module.def("next_item", [](const handle& stream) {
    return begin_on<item_reader>(stream, [](const item_reader& items, const operation_ptr& op) {
      items.async_next(end(op, [items](std::optional<rpc::payload> item) {
        const bool is_item = item.has_value();
        return converted{[is_item, kept = keep(is_item ? std::move(*item) : items.result())]() mutable {
          return nb::make_tuple(to_python(std::move(kept)), is_item);
        }};
      }));
    });
  });
  module.def("close_stream", [](const handle& stream) {
    return begin_on<item_reader>(stream,
                                 [](const item_reader& items, const operation_ptr& op) { items.async_close(end(op)); });
  });
}

}  // namespace

void bind_callers(nb::module_& module) {
  bind_loans(module);
  nb::class_<python_request>(module, "Request")
      .def(
          "__init__",
          [](python_request* self, std::string method, nb::handle argument, python_loan* lent, rpc::metadata entries,
             std::optional<std::chrono::microseconds> timeout) {
            new (self) python_request({std::move(method), argument, lent, std::move(entries), timeout});
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none());

  module.def("make_client", [](const session_handle& over) {
    return ask_of<session_ptr>(over.object, [](const session_ptr& entry, engine& home) {
      return home.adopt(caller_entry{rpc::client(home.runtime(), entry->peer), {}});
    });
  });
  module.def(
      "make_channel",
      [](const handle& on, const std::vector<std::string>& addresses, std::optional<std::chrono::milliseconds> max_wait,
         std::vector<std::string> safe_to_repeat, unsigned max_attempts) {
        const rpc::channel_options settings{max_wait, std::move(safe_to_repeat), max_attempts};
        return ask_runtime(on, [addresses, settings](const runtime& owner, engine& home) {
          const rpc::channel made(owner, addresses, settings);
          return home.adopt(caller_entry{made, made});
        });
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("close_channel", [](const handle& channel) {
    return ask_of<caller_entry>(channel, [](const caller_entry& entry, engine& /*home*/) { entry.closer.close(); });
  });
  module.def("caller_stats", [](const handle& caller) {
    return ask_of<caller_entry>(caller, [](const caller_entry& entry, engine& /*home*/) {
      return converted{[methods = entry.calls.stats()] { return methods_of(methods); }};
    });
  });
  module.def("call", [](const handle& through, python_request& made) {
    return begin_on<caller_entry>(
        through, [what = std::move(made.get())](const caller_entry& entry, const operation_ptr& op) mutable {
          entry.calls.async_call(what.method, what.argument, std::move(what.options),
                                 end(op, [](rpc::payload result) { return keep(std::move(result)); }));
        });
  });
  bind_streams(module);
}

}  // namespace cofab::python
