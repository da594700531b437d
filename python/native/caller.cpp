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

/// A client or a channel in its engine's table. `channel` is null for a client.
struct caller_entry {
  rpc::caller calls;
  rpc::channel channel;
};

struct caller_handle : handle {
  size_limit limit;
};

struct request {
  std::string method;
  prepared_message argument;
  rpc::call_options options;
};

request make_request(const caller_handle& through, std::string method, nb::handle argument, rpc::call_options options) {
  const std::size_t header = rpc::detail::bytes_of(rpc::detail::begin_call(method, options.lent)).size();
  return {std::move(method), {argument, "the argument", header, through.limit}, std::move(options)};
}

using python_request = per_process<request>;

/// Has the call wait for what the caller's streams hold now, and not when the native thread starts it.
void order_after_streams(rpc::loan& lent) {
  std::map<int, detail::gpu_events> by_gpu;
  for (region& piece : rpc::detail::regions_of(lent)) {
    const std::optional<int> gpu = piece.gpu();
    if (!gpu) continue;
    detail::gpu_events& events = by_gpu[*gpu];
    if (events.empty()) {
      const nb::object streams = nb::module_::import_("cofab._gpu").attr("current_streams")(*gpu);
      events = record_streams(piece, nb::cast<std::vector<std::uintptr_t>>(streams));
    }
    detail::internals::view(piece) = detail::after_events(detail::internals::view(piece), events);
  }
}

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
    return ask_of<caller_entry>(
        through, [what = std::move(made.get())](const caller_entry& entry, engine& home) mutable {
          return home.adopt(entry.calls.open_stream<rpc::payload>(what.method, what.argument, std::move(what.options)));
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
  const nb::class_<caller_handle, handle> caller_type(module, "CallerHandle");
  bind_loans(module);
  nb::class_<python_request>(module, "Request")
      .def(
          "__init__",
          [](python_request* self, const caller_handle& through, std::string method, nb::handle argument,
             python_loan* lent, rpc::metadata entries, std::optional<std::chrono::microseconds> timeout,
             const std::optional<nb::bytes>& key) {
            rpc::call_options options(std::move(entries));
            if (lent) options.lent = lent->get();
            if (key) options.key.emplace(key->c_str(), key->size());
            order_after_streams(options.lent);
            if (timeout) options.deadline = steady_clock::now() + *timeout;
            new (self) python_request(make_request(through, std::move(method), argument, std::move(options)));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none());

  module.def("make_client", [](const session_handle& over) {
    return ask_of<session_ptr>(over.object, [](const session_ptr& entry, engine& home) {
      return caller_handle{home.adopt(caller_entry{rpc::client(home.runtime(), entry->peer), {}}),
                           limit_of(entry->peer)};
    });
  });
  module.def(
      "make_channel",
      [](const handle& on, const std::vector<std::string>& addresses, std::optional<std::chrono::milliseconds> max_wait,
         std::vector<std::string> safe_to_repeat, unsigned max_attempts, std::chrono::milliseconds lookup_interval) {
        const rpc::channel_options settings{max_wait, std::move(safe_to_repeat), max_attempts, {}, lookup_interval};
        return ask_runtime(on, [addresses, settings](const runtime& owner, engine& home) {
          const rpc::channel made(owner, addresses, settings);
          // A server's limit may be lower, and is known only once there is a session.
          const size_limit own{*owner.settings().max_message_size, "max_message_size"};
          return caller_handle{home.adopt(caller_entry{made, made}), own};
        });
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.def("set_addresses", [](const handle& channel, const std::vector<std::string>& addresses) {
    return ask_of<caller_entry>(
        channel, [addresses](const caller_entry& entry, engine& /*home*/) { entry.channel.set_addresses(addresses); });
  });
  module.def("close_channel", [](const handle& channel) {
    return ask_of<caller_entry>(channel, [](const caller_entry& entry, engine& /*home*/) { entry.channel.close(); });
  });
  module.def("caller_stats", [](const handle& caller) {
    return ask_of<caller_entry>(caller, [](const caller_entry& entry, engine& /*home*/) {
      return converted{[methods = entry.calls.stats()] { return methods_of(methods); }};
    });
  });
  module.def("call", [](const handle& through, python_request& made) {
    const std::size_t bytes = made.get().argument.size();
    auto call = [what = std::move(made.get())](const caller_entry& entry, const operation_ptr& op) mutable {
      entry.calls.async_call(what.method, what.argument, std::move(what.options),
                             end(op, [](rpc::payload result) { return keep(std::move(result)); }));
    };
    return brief(begin_on<caller_entry>(through, std::move(call)), bytes);
  });
  bind_streams(module);
}

}  // namespace cofab::python
