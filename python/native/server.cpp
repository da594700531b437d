// The serving side of RPC: servers, and the calls that they pass to Python's handlers.
#include "bindings.hpp"
#include "memory.hpp"
#include "rpc.hpp"
#include "rpc/wire.hpp"
#include "session.hpp"

namespace cofab::python {
namespace {

namespace wire = rpc::detail::wire;

constexpr std::size_t copy_step = std::size_t{256} << 10U;

struct call_handle : handle {
  size_limit of_session;
  size_limit of_server;
};

/// A call that a Python handler is to answer.
struct arrival {
  call_handle object;
  std::string method;
  kept_bytes argument;
  rpc::metadata metadata;
  std::optional<steady_clock::time_point> deadline;
  std::size_t pieces;
  std::string peer_address;

  friend nb::object to_python(arrival&& call) {
    nb::dict entries;
    for (auto& [key, value] : call.metadata) entries[to_python(std::string(key))] = to_python(std::move(value));
    const std::uint64_t id = call.object.id();
    // Python's monotonic clock is the steady one.
    const nb::object deadline = call.deadline ? nb::cast(in_seconds(call.deadline->time_since_epoch())) : nb::none();
    return nb::make_tuple(id, std::move(call.object), call.method, to_python(std::move(call.argument)), entries,
                          deadline, call.pieces, call.peer_address);
  }
};

/// What a server has to tell Python, which takes it in batches.
class server_news {
 public:
  void add(arrival call) {
    arrivals_.push_back(std::move(call));
    deliver();
  }
  void add_cancellation(std::uint64_t id) {
    cancelled_.push_back(id);
    deliver();
  }
  void wait(const operation_ptr& op) {
    waiting_ = op;
    op->slot().assign([this, target = op.get()](asio::cancellation_type /*type*/) {
      waiting_.reset();
      target->fail(std::error_code(asio::error::operation_aborted));
    });
    deliver();
  }
  /// Nobody will listen any more, so calls that wait here or come later are dropped.
  void close() {
    closed_ = true;
    deliver();
  }

 private:
  void deliver() {
    if (closed_) arrivals_.clear();
    if (closed_ && waiting_) std::exchange(waiting_, nullptr)->fail(errc::closed);
    if (!waiting_ || (arrivals_.empty() && cancelled_.empty())) return;
    std::exchange(waiting_, nullptr)->succeed_with([this] {
      return converted{[calls = std::exchange(arrivals_, {}), stopped = std::exchange(cancelled_, {})]() mutable {
        return nb::make_tuple(to_python(std::move(calls)), stopped);
      }};
    });
  }

  std::vector<arrival> arrivals_;
  std::vector<std::uint64_t> cancelled_;
  operation_ptr waiting_;
  bool closed_ = false;
};

struct server_entry {
  server_entry(const runtime& on, const rpc::server_options& settings)
      : server(on, settings),
        limit{settings.max_memory.value_or(*on.settings().max_received_bytes),
              settings.max_memory ? "the server's max_memory" : "the server's max_received_bytes"} {}
  server_entry(const server_entry&) = delete;
  server_entry& operator=(const server_entry&) = delete;
  ~server_entry() { news->close(); }

  rpc::server server;
  size_limit limit;
  std::shared_ptr<server_news> news = std::make_shared<server_news>();
};
using server_ptr = std::shared_ptr<server_entry>;

struct answer {
  std::optional<prepared_message> result;
  std::exception_ptr failure;
};

/// A call in its engine's table. Its native handler goes on when it is dropped, answered or not.
struct call_entry {
  call_entry(rpc::call served, std::shared_ptr<answer> to) noexcept : call(std::move(served)), reply(std::move(to)) {}
  call_entry(const call_entry&) = delete;
  call_entry& operator=(const call_entry&) = delete;
  ~call_entry() {
    if (resume) resume();
  }

  rpc::call call;
  std::shared_ptr<answer> reply;
  std::function<void()> resume;
};
using call_ptr = std::shared_ptr<call_entry>;

// Python gets a copy, since a handler may keep its argument for good, and the original counts against the server's
// limits. A large one is copied in steps, and the sessions have their turns in between.
asio::awaitable<kept_bytes> copy_in_steps(std::span<const std::byte> rest) {
  const auto copy = std::make_shared<std::vector<std::byte>>();
  copy->reserve(rest.size());
  for (; rest.size() > copy_step; rest = rest.subspan(copy_step)) {
    copy->insert(copy->end(), rest.data(), rest.data() + copy_step);
    co_await asio::post(co_await asio::this_coro::executor, asio::use_awaitable);
  }
  copy->insert(copy->end(), rest.begin(), rest.end());
  co_return kept_bytes{*copy, copy};
}

// A cancelled call keeps its place among `max_handlers` until its Python handler has really ended.
asio::awaitable<prepared_message> pass_to_python(engine* home, std::shared_ptr<server_news> news, size_limit limit,
                                                 std::string method, rpc::call call,
                                                 std::span<const std::byte> argument) {
  kept_bytes copy = co_await copy_in_steps(argument);
  const auto reply = std::make_shared<answer>();
  auto hand_over = [&](auto waiter) {
    asio::cancellation_slot slot = asio::get_associated_cancellation_slot(waiter);
    const auto entry = std::make_shared<call_entry>(call, reply);
    entry->resume = [kept = std::make_shared<decltype(waiter)>(std::move(waiter))] { asio::post(std::move(*kept)); };
    call_handle object{home->adopt(entry), limit_of(call.peer()), limit};
    if (slot.is_connected())
      slot.assign([news, id = object.id()](asio::cancellation_type /*type*/) { news->add_cancellation(id); });
    news->add({std::move(object), method, std::move(copy), call.metadata(), call.deadline(), call.pieces(),
               call.peer().peer_address()});
  };
  co_await asio::async_initiate<const asio::use_awaitable_t<>&, void()>(hand_over, asio::use_awaitable);
  if (reply->failure) std::rethrow_exception(reply->failure);
  if (!reply->result) throw std::runtime_error("the Python handler ended without an answer");
  co_return std::move(*reply->result);
}

void conclude(const handle& call, answer given) {
  engine* const home = call.home().get();
  const bool is_brief = !given.result || given.result->size() <= largest_brief;
  auto reply = [home, id = call.id(), given = std::move(given)]() mutable {
    if (const call_ptr* const entry = home->look_up<call_ptr>(id)) *(*entry)->reply = std::move(given);
    home->drop(id);
  };
  home->post(std::move(reply), is_brief ? engine::urgency::soon : engine::urgency::now);
}

void bind_calls(nb::module_& module) {
  const nb::class_<call_handle, handle> call_type(module, "CallHandle");
  module.def("answer", [](const call_handle& call, nb::handle result) {
    // A small reply is sent however little memory the server may use.
    const size_limit of_server{std::max(call.of_server.bytes, wire::largest_small), call.of_server.option};
    answer given;
    try {
      given.result.emplace(result, "the result", wire::header_size, call.of_session.or_lower(of_server));
    } catch (const error& refusal) {
      given.failure = std::make_exception_ptr(rpc::status(refusal.code(), refusal.what()));
    }
    conclude(call, std::move(given));
  });
  module.def("refuse_as_too_large", [](const handle& call, const std::string& text) {
    conclude(call, {{}, std::make_exception_ptr(rpc::status(errc::message_too_large, text))});
  });
  // The caller gets this text.
  module.def(
      "refuse",
      [](const handle& call, const nb::bytes& encoded, std::optional<int> number) {
        const std::string text(encoded.c_str(), encoded.size());
        conclude(
            call,
            {{}, std::make_exception_ptr(number ? rpc::status(*number, text) : rpc::status(errc::call_failed, text))});
      },
      nb::arg(), nb::arg(), nb::arg().none());
  // The log gets this text, and the caller a reference to that line.
  module.def("fail", [](const handle& call, const nb::bytes& encoded, int error_number) {
    const std::string text(encoded.c_str(), encoded.size());
    const std::error_code code(error_number, std::generic_category());
    conclude(
        call,
        {{}, code ? std::make_exception_ptr(error(code, text)) : std::make_exception_ptr(std::runtime_error(text))});
  });
  module.def("yield_item", [](const call_handle& call, nb::handle item) {
    call.of_session.or_lower(call.of_server).check("the item", wire::header_size, exported_bytes(item).bytes().size());
    return begin_on<call_ptr>(call, [kept = snapshot(item)](const call_ptr& entry, const operation_ptr& op) mutable {
      op->hold(std::move(kept.owner));
      entry->call.async_yield(std::span<const std::byte>(kept.bytes), end(op));
    });
  });
  module.def("draining", [](const handle& call) {
    return ask_of<call_ptr>(call, [](const call_ptr& entry, engine& /*home*/) { return entry->call.draining(); });
  });
  module.def("wait_draining", [](const handle& call) {
    return begin_on<call_ptr>(
        call, [](const call_ptr& entry, const operation_ptr& op) { entry->call.async_wait_draining(end(op)); });
  });
  module.def("piece_sizes", [](const handle& call) {
    return ask_of<call_ptr>(call, [](const call_ptr& entry, engine& /*home*/) {
      std::vector<std::size_t> sizes;
      while (sizes.size() < entry->call.pieces()) sizes.push_back(entry->call.piece_size(sizes.size()));
      return sizes;
    });
  });
  module.def("move_lent", [](const handle& call, bool writes, python_region& local, nb::handle local_offsets,
                             nb::handle pieces, nb::handle sizes, std::size_t offset) {
    local_pieces here(writes ? local.readable() : local.writable(), local_offsets, sizes);
    std::vector<std::size_t> numbers = integers(pieces);
    here.require_count(numbers.size(), "pieces");
    return begin_on<call_ptr>(call, [writes, offset, here = std::move(here), numbers = std::move(numbers)](
                                        const call_ptr& entry, const operation_ptr& op) {
      std::vector<rpc::transfer> batch = here.map(
          [&](region piece, std::size_t index) { return rpc::transfer(std::move(piece), numbers[index], offset); });
      writes ? entry->call.async_write_batch(std::move(batch), end(op))
             : entry->call.async_read_batch(std::move(batch), end(op));
    });
  });
}

}  // namespace

void bind_servers(nb::module_& module) {
  module.def(
      "make_server",
      [](const handle& on, std::size_t max_handlers, std::optional<std::size_t> per_session,
         std::optional<std::size_t> max_memory) {
        return ask_runtime(on, [=](const runtime& owner, engine& home) {
          return home.adopt(
              std::make_shared<server_entry>(owner, rpc::server_options{max_handlers, per_session, max_memory}));
        });
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("add_method", [](const handle& server, const std::string& name) {
    return ask_of<server_ptr>(server, [name](const server_ptr& entry, engine& home) {
      entry->server.add(name, [&home, news = entry->news, limit = entry->limit, name](
                                  rpc::call call, std::span<const std::byte> argument) {
        return pass_to_python(&home, news, limit, name, std::move(call), argument);
      });
    });
  });
  module.def("serve", [](const handle& server, const listener_handle& from) {
    server.require_same_runtime(from.object);
    return ask_of<server_ptr>(server, [id = from.object.id()](const server_ptr& entry, engine& home) {
      entry->server.serve(home.find<listener>(id));
    });
  });
  module.def("serve", [](const handle& server, const session_handle& client) {
    server.require_same_runtime(client.object);
    return ask_of<server_ptr>(server, [id = client.object.id()](const server_ptr& entry, engine& home) {
      entry->server.serve(home.find<session_ptr>(id)->peer);
    });
  });
  module.def("server_news", [](const handle& server) {
    return brief(
        begin_on<server_ptr>(server, [](const server_ptr& entry, const operation_ptr& op) { entry->news->wait(op); }));
  });
  module.def("drain", [](const handle& server) {
    return begin_on<server_ptr>(
        server, [](const server_ptr& entry, const operation_ptr& op) { entry->server.async_drain(end(op)); });
  });
  module.def("close_server", [](const handle& server) {
    return ask_of<server_ptr>(server, [](const server_ptr& entry, engine& /*home*/) {
      entry->server.close();
      entry->news->close();
    });
  });
  module.def("server_stats", [](const handle& server) {
    return ask_of<server_ptr>(server, [](const server_ptr& entry, engine& /*home*/) {
      return converted{[stats = entry->server.stats()] {
        nb::dict all = statistics_by_name(stats);
        all["methods"] = methods_of(stats.methods);
        return all;
      }};
    });
  });
  bind_calls(module);
}

}  // namespace cofab::python
