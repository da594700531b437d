#include "session.hpp"

#include <asio/bind_cancellation_slot.hpp>
#include <asio/co_spawn.hpp>

#include <fmt/format.h>

#include "fabric/rdma_ports.hpp"
#include "memory.hpp"
#include "mesh/own_addresses.hpp"
#include "session/listener_core.hpp"
#include "session/rpc_support.hpp"
#include "support/internals.hpp"

namespace cofab::python {
namespace {

constexpr std::size_t largest_small = 8192;
constexpr std::size_t most_previewed = 1024;
constexpr std::size_t most_previewed_bytes = std::size_t{128} << 10U;

/// A message, and copies of the small ones that wait behind it. Those stay in the session until Python says that it has
/// read them, so they still hold the sender back, and an RPC server can still be given them.
struct arrivals {
  arrivals(message taken, const session& lane) : first(std::move(taken)) {
    const auto* next = detail::unread_messages(detail::internals::core(lane), detail::internals::lane(lane));
    for (; next && sizes.size() < most_previewed && previews.size() < most_previewed_bytes; next = next->next) {
      if (next->state != detail::message_block::progress::whole || next->size > largest_small) break;
      previews.insert(previews.end(), next->data, next->data + next->size);
      sizes.push_back(next->size);
    }
  }

  friend nb::object to_python(arrivals&& got) {
    nb::list all;
    all.append(to_python(keep(std::move(got.first))));
    const std::byte* next = got.previews.data();
    for (const std::size_t size : got.sizes) {
      PyObject* const view = PyMemoryView_FromObject(nb::bytearray(std::exchange(next, next + size), size).ptr());
      if (!view) throw nb::python_error();
      all.append(nb::steal(view));
    }
    return all;
  }

  message first;
  std::vector<std::byte> previews;
  std::vector<std::size_t> sizes;
};

/// As `begin_on`, for one lane. A failure that ended the session says why.
template <class Begin>
python_operation on_lane(const session_handle& of, unsigned lane, Begin begin) {
  return begin_on<session_ptr>(
      of.object, [lane, begin = std::move(begin)](const session_ptr& entry, const operation_ptr& op) mutable {
        op->explain = [entry](std::error_code code) {
          if (entry->peer.is_open()) return std::string();
          entry->state->open = false;
          if (code != asio::error::operation_aborted) entry->queued->told = true;
          const std::string reason = entry->peer.close_reason();
          return fmt::format("the session with {} has ended: {}", entry->peer.peer_address(),
                             reason.empty() ? code.message() : reason);
        };
        begin(entry->peer.lane(lane), op);
      });
}

/// Does something that nobody waits for, unless the session is gone.
template <class Act>
bool tell(const session_handle& of, Act act, engine::urgency how = engine::urgency::now) {
  engine* const home = of.object.home().get();
  auto command = [home, id = of.object.id(), act = std::move(act)]() mutable {
    if (const session_ptr* const entry = home->look_up<session_ptr>(id)) act(**entry);
  };
  return home->post(std::move(command), how);
}

/// The parts of one message. Neighbours in memory become one, which a NIC can send from where it lies.
struct gathered {
  explicit gathered(const nb::list& buffers) {
    for (const nb::handle next : buffers) {
      const kept_bytes& part = kept->emplace_back(borrow_or_copy(next));
      if (!parts.empty() && (parts.back() + parts.back().size()).data() == part.bytes.data()) {
        parts.back() = {parts.back().data(), parts.back().size() + part.bytes.size()};
      } else {
        parts.emplace_back(part.bytes.data(), part.bytes.size());
      }
    }
  }

  std::shared_ptr<std::vector<kept_bytes>> kept = std::make_shared<std::vector<kept_bytes>>();
  std::vector<asio::const_buffer> parts;
};

/// The handler of a send that nobody awaits.
auto unawaited(const session_entry& entry, std::shared_ptr<void> kept = nullptr) {
  ++entry.queued->unsent;
  return [state = entry.state, queued = entry.queued, kept = std::move(kept)](std::error_code code) {
    if (!code) {
      --queued->unsent;
      if (queued->unconfirmed != 0) ++queued->unconfirmed;
    } else if (!queued->failure) {
      queued->failure = code;
      state->open = false;
    }
  };
}

// Returns the size of the message if it was copied and queued, and otherwise -1.
Py_ssize_t queue_small(const session_handle& of, unsigned lane, nb::handle data) {
  Py_buffer view;
  if (!of.state->open || PyObject_GetBuffer(data.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return -1;
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> exported(&view, &PyBuffer_Release);
  const auto size = static_cast<std::size_t>(view.len);
  if (size > std::min(largest_small, of.message_limit) ||
      (view.format && std::string_view(view.format).find('O') != std::string_view::npos))
    return -1;
  auto send = [lane, copy = std::string(static_cast<const char*>(view.buf), size)](const session_entry& entry) mutable {
    const session peer = entry.peer.lane(lane);
    if (!peer.try_send(copy)) peer.async_send(std::move(copy), unawaited(entry));
  };
  return tell(of, std::move(send), engine::urgency::patient) ? view.len : -1;
}

python_operation receive(const session_handle& from, unsigned lane) {
  python_operation made =
      on_lane(from, lane, [lane, id = from.object.id()](const session& peer, const operation_ptr& op) {
        auto deliver = end(op, [peer, lane, id, &home = op->home()](message first) {
          arrivals got(std::move(first), peer);
          if (const session_ptr* const entry = home.look_up<session_ptr>(id);
              entry && got.sizes.empty() && !home.is_lent())
            (*entry)->watch(home, lane);
          return got;
        });
        if (!detail::has_whole_message(detail::internals::core(peer), lane))
          return peer.async_receive(std::move(deliver));
        deliver(std::error_code(), peer.try_receive().value());
      });
  made.get()->rely_on({from.state, &from.state->watched.at(lane)});
  return brief(std::move(made));
}

void bind_messages(nb::class_<session_handle>& type) {
  type.def("queue_small", &queue_small, nb::arg(), nb::arg().none());
  // For Dask, which deals with a lost connection by itself.
  type.def("queue", [](const session_handle& self, const nb::list& buffers) {
    tell(self, [whole = gathered(buffers)](const session_entry& entry) mutable {
      entry.queued->told = true;
      entry.peer.async_send_gather(whole.parts, unawaited(entry, std::move(whole.kept)));
    });
  });
  type.def("send", [](const session_handle& self, unsigned lane, const nb::list& buffers) {
    return on_lane(self, lane, [whole = gathered(buffers)](const session& peer, const operation_ptr& op) mutable {
      op->hold(std::move(whole.kept));
      peer.async_send_gather(whole.parts, end(op));
    });
  });
  type.def("send_region", [](const session_handle& self, unsigned lane, python_region& from) {
    return on_lane(self, lane, [memory = from.readable()](const session& peer, const operation_ptr& op) {
      peer.async_send(memory, end(op));
    });
  });
  type.def("receive", &receive);
  type.def("wait_readable", [](const session_handle& self, unsigned lane) {
    return brief(
        on_lane(self, lane, [](const session& peer, const operation_ptr& op) { peer.async_wait_readable(end(op)); }));
  });
  type.def("skip", [](const session_handle& self, unsigned lane, std::size_t count) {
    tell(
        self,
        [lane, count](const session_entry& entry) {
          const session peer = entry.peer.lane(lane);
          for (std::size_t left = count; left != 0 && peer.try_receive();) --left;
        },
        engine::urgency::soon);
  });
  // Gives the message's size, which is past the region's if the message stays.
  type.def("receive_into", [](const session_handle& self, unsigned lane, python_region& into) {
    auto fill = [memory = into.writable()](const session& peer, const operation_ptr& op) {
      peer.async_receive_into(memory,
                              asio::bind_cancellation_slot(op->slot(), [op](std::error_code code, std::size_t size) {
                                end(op)(code == errc::message_too_large ? std::error_code() : code, size);
                              }));
    };
    return brief(on_lane(self, lane, std::move(fill)), into.readable().size());
  });
}

/// The entries of a batch between one local region and one remote region.
struct region_pair {
  /// From a tuple of the local region and its offsets, the remote one and its offsets, and the sizes.
  region_pair(bool writes, nb::handle given)
      : here(writes ? nb::cast<python_region&>(given[0]).readable() : nb::cast<python_region&>(given[0]).writable(),
             given[1], given[4]),
        remote(nb::cast<const remote_region&>(given[2])),
        there(integers(given[3])) {
    here.require_count(there.size(), "remote ones");
  }

  void add_to(std::vector<transfer>& batch) const {
    std::vector<transfer> own = here.map([this](region piece, std::size_t index) {
      return transfer(std::move(piece), remote.slice(there[index], here.size_of(index)));
    });
    if (batch.empty()) return batch.swap(own);
    std::ranges::move(own, std::back_inserter(batch));
  }

  local_pieces here;
  remote_region remote;
  std::vector<std::size_t> there;
};

void bind_remote_access(nb::class_<session_handle>& type) {
  type.def("write", [](const session_handle& self, unsigned lane, python_region& from, const remote_region& to) {
    auto write = [memory = from.readable(), to](const session& peer, const operation_ptr& op) {
      peer.async_write(memory, to, end(op));
    };
    return brief(on_lane(self, lane, std::move(write)), from.readable().size());
  });
  type.def("read", [](const session_handle& self, unsigned lane, const remote_region& from, python_region& to) {
    auto read = [from, memory = to.writable()](const session& peer, const operation_ptr& op) {
      peer.async_read(from, memory, end(op));
    };
    return brief(on_lane(self, lane, std::move(read)), to.readable().size());
  });
  type.def("move_batch", [](const session_handle& self, unsigned lane, bool writes, const nb::list& given) {
    std::vector<region_pair> pairs;
    for (const nb::handle next : given) pairs.emplace_back(writes, next);
    return on_lane(self, lane, [writes, pairs = std::move(pairs)](const session& peer, const operation_ptr& op) {
      std::vector<transfer> batch;
      for (const region_pair& next : pairs) next.add_to(batch);
      writes ? peer.async_write_batch(std::move(batch), end(op)) : peer.async_read_batch(std::move(batch), end(op));
    });
  });
  type.def("fetch_add", [](const session_handle& self, const remote_region& word, std::uint64_t amount) {
    return brief(on_lane(
        self, 0, [=](const session& peer, const operation_ptr& op) { peer.async_fetch_add(word, amount, end(op)); }));
  });
  type.def("compare_swap",
           [](const session_handle& self, const remote_region& word, std::uint64_t expected, std::uint64_t desired) {
             return brief(on_lane(self, 0, [=](const session& peer, const operation_ptr& op) {
               peer.async_compare_swap(word, expected, desired, end(op));
             }));
           });
}

nb::list rails_of(std::vector<rail_status> rails) {
  constexpr std::array states{"idle", "connecting", "open", "failed", "refused"};
  nb::list all;
  for (rail_status& rail : rails) {
    nb::dict fields;
    fields["local_address"] = rail.local_address;
    fields["peer_address"] = rail.peer_address;
    fields["state"] = states.at(static_cast<std::size_t>(rail.state));
    fields["bytes"] = rail.bytes;
    fields["failures"] = rail.failures;
    fields["reason"] = to_python(std::move(rail.reason));
    nb::list gpus;
    for (gpu_path& path : rail.gpus) {
      nb::dict of_gpu;
      of_gpu["gpu"] = path.gpu;
      of_gpu["direct"] = path.direct;
      of_gpu["reason"] = to_python(std::move(path.reason));
      gpus.append(of_gpu);
    }
    fields["gpus"] = gpus;
    all.append(fields);
  }
  return all;
}

void bind_life(nb::class_<session_handle>& type) {
  type.def_ro("handle", &session_handle::object);
  type.def_ro("message_limit", &session_handle::message_limit);
  type.def_ro("provider", &session_handle::provider);
  type.def_ro("peer_address", &session_handle::peer_address);
  type.def("is_open", [](const session_handle& self) { return self.state->open.load(); });
  type.def("close", [](const session_handle& self) {
    self.state->open = false;
    return on_lane(self, 0, [id = self.object.id()](const session& peer, const operation_ptr& op) {
      peer.async_close(asio::bind_cancellation_slot(
          op->slot(), [op, queued = op->home().find<session_ptr>(id)->queued](std::error_code code) {
            queued->told = true;
            end(op)(code ? code : queued->failure);
          }));
    });
  });
  type.def("wait_closed", [](const session_handle& self) {
    return on_lane(self, 0, [state = self.state](const session& peer, const operation_ptr& op) {
      peer.async_wait_closed(end(op, [state] { state->open = false; }));
    });
  });
  type.def("abort", [](const session_handle& self) {
    self.state->open = false;
    return ask_of<session_ptr>(self.object, [](const session_ptr& entry, engine& /*home*/) {
      entry->queued->told = true;
      entry->peer.abort();
    });
  });
  type.def("stats", [](const session_handle& self) {
    return ask_of<session_ptr>(self.object, [](const session_ptr& entry, engine& /*home*/) {
      return converted{[stats = entry->peer.stats()] { return statistics_by_name(stats); }};
    });
  });
  type.def("rails", [](const session_handle& self) {
    return ask_of<session_ptr>(self.object, [](const session_ptr& entry, engine& /*home*/) {
      return converted{[rails = entry->peer.rails()] { return rails_of(rails); }};
    });
  });
}

auto adopting(const operation_ptr& op) {
  return end(op, [&home = op->home()](session made) { return adopt_session(home, std::move(made)); });
}

void bind_connecting(nb::module_& module) {
  module.def("connect", [](const handle& on, const std::string& address) {
    return on_engine(on, [address](const operation_ptr& op) {
      const runtime& owner = op->home().runtime();
      // Only as an awaitable does a failure name its cause.
      asio::co_spawn(owner.get_executor(), owner.async_connect(address), adopting(op));
    });
  });
  module.def("listen", [](const handle& on, const std::string& address, bool reuse_port) {
    return listening(on, address, {reuse_port}, [](const listener& made, engine& home) {
      return listener_handle{home.adopt(made), made.address()};
    });
  });
  // With port 0, and those first that other hosts are likeliest to reach.
  module.def("rdma_addresses", [] {
    std::vector<std::string> found;
    for (const detail::interface_address& next :
         detail::launcher::rank_addresses(detail::interface_addresses(), false)) {
      if (!detail::fabric::rdma_device_of(next.address).empty()) found.push_back(next.address.with_port(0).text());
    }
    return found;
  });
  nb::class_<listener_handle>(module, "Listener")
      .def_ro("address", &listener_handle::address)
      .def("accept",
           [](const listener_handle& self) {
             return begin_on<listener>(self.object, [](const listener& from, const operation_ptr& op) {
               op->explain = [](std::error_code code) {
                 return code == asio::error::operation_aborted || code == errc::closed ? "the listener is closed" : "";
               };
               from.async_accept(adopting(op));
             });
           })
      .def("close", [](const listener_handle& self) {
        return ask_of<listener>(self.object, [](const listener& from, engine& /*home*/) { from.close(); });
      });
}

}  // namespace

unawaited_sends::~unawaited_sends() {
  if (told || unsent + unconfirmed == 0) return;
  const std::string address = peer.peer_address();
  const std::string what =
      unsent == 0 ? fmt::format("up to {} messages for {} were not delivered", unconfirmed, address)
                  : fmt::format("{} messages for {} were not delivered{}", unsent, address,
                                unconfirmed == 0 ? "" : fmt::format(", and {} more may not have been", unconfirmed));
  const std::string why = failure == asio::error::eof ? "the peer closed first" : peer.close_reason();
  home.note_loss(error(failure ? failure : make_error_code(errc::closed), fmt::format("{}: {}", what, why)));
}

session_entry::session_entry(engine& home, session adopted)
    : peer(std::move(adopted)), queued(std::make_shared<unawaited_sends>(home, peer)) {
  state->open = peer.is_open();
  peer.async_wait_closed(asio::bind_cancellation_slot(
      stop_watching_end_.slot(), [seen = state](std::error_code /*cause*/) { seen->open = false; }));
}

session_entry::~session_entry() {
  state->open = false;
  stop_watching_end_.emit(asio::cancellation_type::terminal);
  for (asio::cancellation_signal& next : stop_watching_lane_) next.emit(asio::cancellation_type::terminal);
  if (!queued->home.closing() || queued->told) return;
  queued->unconfirmed = detail::unconfirmed_messages(detail::internals::core(peer));
  if (queued->unconfirmed == 0) return;
  peer.async_wait_closed([sends = queued](std::error_code cause) {
    if (!cause) sends->unconfirmed = 0;
    if (!sends->failure) sends->failure = cause;
  });
}

void session_entry::watch(engine& home, unsigned lane) {
  if (state->watched[lane].exchange(true)) return;
  auto on_message = [&home, seen = state, lane](std::error_code /*or its end*/) {
    seen->watched[lane] = false;
    home.run_commands();
  };
  peer.lane(lane).async_wait_readable(asio::bind_cancellation_slot(stop_watching_lane_[lane].slot(), on_message));
}

session_handle adopt_session(engine& home, session peer) {
  const auto entry = std::make_shared<session_entry>(home, peer);
  const std::size_t limit = detail::message_limit(detail::internals::core(peer));
  return {home.adopt(entry), entry->state, limit, peer.provider(), peer.peer_address()};
}

listener listen_on(const runtime& owner, std::vector<detail::socket_address> choices, listen_options how) {
  listener made;
  detail::internals::core(made) =
      detail::listener_core::open({&detail::internals::core(owner), 1}, std::move(choices), {}, how).front();
  return made;
}

void bind_sessions(nb::module_& module) {
  nb::class_<session_handle> type(module, "Session");
  bind_messages(type);
  bind_remote_access(type);
  bind_life(type);
  bind_connecting(module);
}

}  // namespace cofab::python
