#include <cofab/mesh.hpp>

#include <asio/bind_cancellation_slot.hpp>

#include "bindings.hpp"
#include "memory.hpp"
#include "mesh/job_joining.hpp"
#include "mesh/mesh_core.hpp"
#include "session.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace cofab::python {
namespace {

struct mesh_handle {
  handle object;
  unsigned rank;
  std::vector<std::string> addresses;
};

mesh_handle adopt_mesh(engine& home, const mesh& made) { return {home.adopt(made), made.rank(), made.addresses()}; }

/// A barrier or an all-gather that also gives the words of its failure, which name the member.
struct explained_round : detail::collective_operation {
  using gathered = std::vector<std::vector<std::byte>>;
  using signature = void(std::error_code, std::string, gathered);

  explained_round(detail::handle of, detail::round_kind which, std::vector<std::byte> own) noexcept
      : collective_operation(std::move(of)) {
    kind = which;
    value = std::move(own);
  }
  std::tuple<std::error_code, std::string, gathered> take() noexcept {
    return {result, std::move(cause), std::move(values)};
  }
};

python_operation collective(const mesh_handle& on, detail::round_kind kind, std::vector<std::byte> value) {
  return begin_on<mesh>(on.object, [kind, value = std::move(value)](const mesh& members, const operation_ptr& op) {
    auto then = asio::bind_cancellation_slot(
        op->slot(), [op](std::error_code code, const std::string& cause, explained_round::gathered values) {
          op->explain = [cause](std::error_code /*code*/) { return cause; };
          end(op)(code, converted{[values = std::move(values)] {
                    nb::list all;
                    for (const auto& next : values) all.append(nb::bytes(next.data(), next.size()));
                    return all;
                  }});
        });
    const detail::handle& core = detail::internals::core(members);
    detail::initiate<explained_round, decltype(then)>(core.checked("mesh").owner(), then, core, kind, value);
  });
}

// A read-only region is left for the broadcast to refuse, so that the other members hear of it and do not wait.
python_operation broadcast(const mesh_handle& on, unsigned root, const nb::list& given) {
  std::vector<region> regions;
  std::optional<std::size_t> read_only;
  for (const nb::handle next : given) {
    const held_region& held = nb::cast<python_region&>(next).get();
    if (held.readonly && !read_only) read_only = regions.size();
    regions.push_back(held.memory);
  }
  return begin_on<mesh>(
      on.object, [root, read_only, regions = std::move(regions)](const mesh& members, const operation_ptr& op) mutable {
        // As a code, the cancellation by a closing runtime gets that runtime's error.
        auto then = asio::bind_cancellation_slot(op->slot(), [op](const std::exception_ptr& failure) {
          failure && op->home().closing() ? op->fail(detail::cancelled()) : end(op)(failure);
        });
        const detail::handle& core = detail::internals::core(members);
        detail::initiate<detail::broadcast_operation, decltype(then)>(core.checked("mesh").owner(), then, core, root,
                                                                      std::move(regions), read_only);
      });
}

void bind_joining(nb::module_& module) {
  module.def("launched", &mesh::launched);
  module.def(
      "make_mesh",
      [](const handle& on, unsigned rank, const std::vector<std::string>& addresses, const listener_handle* own) {
        const auto join = [rank, addresses](const listener& at, engine& home) {
          return adopt_mesh(home, mesh(home.runtime(), rank, addresses, at));
        };
        if (own) {
          on.require_same_runtime(own->object);
          return ask_of<listener>(own->object, join);
        }
        if (rank < addresses.size()) return listening(on, detail::trimmed(addresses[rank]), {}, join);
        // The library refuses this one, in its own words.
        return ask_runtime(on, [rank, addresses](const runtime& owner, engine& home) {
          return adopt_mesh(home, mesh(owner, rank, addresses));
        });
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  using detail::job_joining;
  module.def("listen_for_job", [](const handle& on, const std::string& host) {
    return on_engine(on, [host](const operation_ptr& op) {
      op->succeed_after([host](const runtime& /*owner*/) { return job_joining::prepare(host); },
                        [](const job_joining::preparation& prepared, engine& home) {
                          return home.adopt(job_joining(home.runtime(), prepared));
                        });
    });
  });
  module.def("join_job", [](const handle& listening) {
    return begin_on<job_joining>(listening, [id = listening.id()](const job_joining& joining, const operation_ptr& op) {
      op->succeed_after([exchange = joining.exchange()](const runtime& /*owner*/) { return exchange(); },
                        [id](std::vector<std::string> words, engine& home) {
                          return adopt_mesh(home, home.find<job_joining>(id).finish(std::move(words)));
                        });
    });
  });
}

}  // namespace

void bind_mesh(nb::module_& module) {
  nb::class_<mesh_handle> type(module, "Mesh");
  type.def_ro("rank", &mesh_handle::rank);
  type.def_ro("addresses", &mesh_handle::addresses);
  type.def("missing", [](const mesh_handle& self) {
    return ask_of<mesh>(self.object, [](const mesh& members, engine& /*home*/) { return members.missing(); });
  });
  type.def("wait_ready", [](const mesh_handle& self) {
    return begin_on<mesh>(self.object,
                          [](const mesh& members, const operation_ptr& op) { members.async_wait_ready(end(op)); });
  });
  type.def("wait_peer", [](const mesh_handle& self, unsigned rank) {
    return begin_on<mesh>(self.object, [rank](const mesh& members, const operation_ptr& op) {
      members.async_wait_peer(
          rank, end(op, [&home = op->home()](session peer) { return adopt_session(home, std::move(peer)); }));
    });
  });
  module.def("same_session", [](const session_handle& one, const session_handle& other) {
    return ask_of<session_ptr>(one.object, [id = other.object.id()](const session_ptr& entry, engine& home) {
      return entry->peer == home.find<session_ptr>(id)->peer;
    });
  });
  type.def("next_event", [](const mesh_handle& self) {
    return begin_on<mesh>(self.object, [](const mesh& members, const operation_ptr& op) {
      members.async_next_event(end(op, [](mesh_event event) {
        return converted{[event] {
          return nb::make_tuple(event.rank, event.up, event.restarted, event.incarnation,
                                event.reason ? event.reason.message() : "");
        }};
      }));
    });
  });
  type.def("barrier", [](const mesh_handle& self) { return collective(self, detail::round_kind::barrier, {}); });
  type.def("all_gather", [](const mesh_handle& self, nb::handle value) {
    const exported_bytes source(value);
    if (source.bytes().size() > mesh::max_value_size) {
      detail::raise(errc::message_too_large,
                    "an all-gather takes at most {} bytes, and was given {}: send it to each peer",
                    mesh::max_value_size, source.bytes().size());
    }
    return collective(self, detail::round_kind::all_gather, {source.bytes().begin(), source.bytes().end()});
  });
  type.def("broadcast", &broadcast);
  type.def("leave_sequence", [](const mesh_handle& self) {
    return ask_of<mesh>(self.object, [](const mesh& members, engine& /*home*/) {
      detail::internals::core(members).as<detail::mesh_core>().rounds().give_up();
    });
  });
  type.def("close", [](const mesh_handle& self) {
    return begin_on<mesh>(self.object,
                          [](const mesh& members, const operation_ptr& op) { members.async_close(end(op)); });
  });
  type.def("abort", [](const mesh_handle& self) {
    return ask_of<mesh>(self.object, [](const mesh& members, engine& /*home*/) { members.abort(); });
  });
  bind_joining(module);
}

}  // namespace cofab::python
