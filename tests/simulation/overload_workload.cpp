// Bursts of calls and streams through channels, some with keys, to servers that are too small for them, and that drain,
// restart, and leave and join the channels' lists. The cluster freezes clients in the middle.
#include <cofab/cofab.hpp>

#include "simulation/handler.hpp"

namespace simulation {
namespace {

namespace rpc = cofab::rpc;
using cofab::errc;

constexpr std::size_t handlers_in_all = 6;
constexpr std::size_t handlers_per_session = 2;
constexpr std::size_t memory_in_all = 300'000;
constexpr std::size_t large_size = 140'000;

struct job {
  std::uint64_t number = 0;
  duration delay{};
  time_point deadline;
  std::size_t items = 0;
  std::string ballast;
};

constexpr rpc::method<job, std::uint64_t> run_once("once");
constexpr rpc::method<job, std::uint64_t> run_again("again", rpc::repeat::safe);
constexpr rpc::method<job, std::uint64_t, std::string> run_stream("stream");

std::string item_of(std::uint64_t number, std::size_t index) {
  return std::string((number + index) % 3 == 0 ? large_size : 100, static_cast<char>(number + index));
}

std::error_code code_of(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::system_error& cause) {
    return cause.code();
  }
  return {};
}

struct call_handler : handler {
  void operator()(const std::exception_ptr& failure, std::uint64_t result) const {
    finish({.code = code_of(failure), .number = result});
  }
  /// The outcome's number is 1 for the item that was expected, and 0 at the end.
  void operator()(const std::exception_ptr& failure, const std::optional<std::string>& item) const {
    require(!item || *item == expected, "a stream's items came out of order");
    finish({.code = code_of(failure), .number = item ? 1U : 0U});
  }

  std::string expected;
};

/// One server's life.
struct load {
  std::size_t running = 0;
  std::size_t argument_bytes = 0;
  std::map<std::string, std::size_t> by_session;
};

class overload final : public workload {
 public:
  overload(world& w, cluster& nodes) : w_(w), nodes_(nodes), issue_(w, nodes) {}

  void on_start(std::size_t node) override {
    serve(node);
    channels_[node] = rpc::channel(nodes_.runtime(node), others_than(node, node));
  }

  void on_stop(std::size_t node) override {
    servers_[node] = {};
    channels_[node] = {};
  }

  void prepare() override {
    for (std::size_t node = 0; node < node_count; ++node) call(node);
  }

  void act(std::size_t node) override {
    const std::uint64_t roll = w_.below(w_.survivable ? 98 : 100);
    if (roll < 4) {
      for (int count = 0; count < 25; ++count) call(node);
    } else if (roll < 67) {
      call(node);
    } else if (roll < 70) {
      channels_[node].set_addresses(others_than(node, w_.below(node_count)));
    } else if (roll < 78) {
      open_stream(node);
    } else if (roll < 98) {
      issue_.cancel_something(node);
    } else {
      servers_[node].async_drain(issue_.plain("drain", node, [](outcome&) {}, false));
      serve(node);
    }
  }

  bool recovered() override {
    return pending_ == 0 && std::ranges::all_of(servers_, [](const rpc::server& next) {
             const rpc::server_stats now = next.stats();
             return now.handlers + now.waiting + now.memory == 0;
           });
  }

  void audit() override {
    for (const load& life : lives_) require(life.running == 0, "a handler was left running");
  }

 private:
  static std::vector<std::string> others_than(std::size_t node, std::size_t left_out) {
    std::vector<std::string> others;
    for (std::size_t other = 0; other < node_count; ++other) {
      if (other != node && other != left_out) others.push_back(machine::address_of(other));
    }
    return others;
  }

  void serve(std::size_t node) {
    const cofab::runtime& runtime = nodes_.runtime(node);
    const rpc::server made(runtime, {handlers_in_all, handlers_per_session, memory_in_all});
    const auto handler = [this, &life = lives_.emplace_back(), runtime](bool repeats) {
      return [this, &life, runtime, repeats](rpc::call call, const job& wanted) {
        return run(life, runtime, std::move(call), wanted, repeats);
      };
    };
    made.add(run_once, handler(false));
    made.add(run_again, handler(true));
    made.add(run_stream, handler(false));
    made.serve(runtime.listen(machine::address_of(node)));
    servers_[node] = made;
  }

  asio::awaitable<std::uint64_t> run(load& life, cofab::runtime runtime, rpc::call call, const job& wanted,
                                     bool repeats) {
    std::size_t& own = life.by_session[call.peer().peer_address()];
    const std::size_t bytes = wanted.ballast.size();
    require(++life.running <= handlers_in_all && ++own <= handlers_per_session, "a session took more than its share");
    require((life.argument_bytes += bytes) <= memory_in_all, "arguments took more than max_memory");
    const std::shared_ptr<void> counted(nullptr, [&life, &own, bytes](void*) {
      --life.running;
      --own;
      life.argument_bytes -= bytes;
    });
    require(++runs_[wanted.number] <= (repeats ? 3 : 1), "a call ran too often");
    if (const auto deadline = call.deadline())
      require(*deadline >= wanted.deadline && *deadline >= w_.now, "a handler's deadline was early, or had passed");
    co_await runtime.async_sleep(wanted.delay);
    for (std::size_t index = 0; index < wanted.items; ++index) {
      const std::string item = item_of(wanted.number, index);
      co_await call.async_yield(std::string_view(item));
    }
    co_return wanted.number + 1;
  }

  job next_job() {
    return {++last_number_, w_.up_to(duration(5ms)), w_.now + (w_.one_in(3) ? w_.up_to(duration(20ms)) : duration(1h)),
            0, std::string(w_.one_in(12) ? large_size : w_.up_to(std::uint64_t{2000}), 'x')};
  }

  call_handler expect(const char* what, std::size_t node, std::function<void(outcome&)> then) {
    ++pending_;
    const std::shared_ptr<void> counted(nullptr, [this](void*) { --pending_; });
    call_handler made;
    static_cast<handler&>(made) =
        issue_.plain(what, node, [counted, then = std::move(then)](outcome& done) { then(done); });
    made.limited = true;
    return made;
  }

  void call(std::size_t node) {
    const job wanted = next_job();
    const bool repeats = w_.one_in(2);
    call_handler then = expect("call", node, [number = wanted.number](outcome& done) {
      require(done.code || done.number == number + 1, "a call got another call's answer");
      require(done.code != errc::server_draining, "a channel did not send a refused call elsewhere");
    });
    rpc::call_options options;
    if (w_.one_in(3)) options.key = std::to_string(w_.below(8));
    channels_[node].async_call(repeats ? run_again : run_once, wanted, options,
                               cofab::within(wanted.deadline, std::move(then)));
  }

  void open_stream(std::size_t node) {
    job wanted = next_job();
    wanted.items = w_.below(6);
    rpc::call_options options;
    options.deadline = wanted.deadline;
    read(node, channels_[node].open_stream(run_stream, wanted, options), wanted.number, 0, wanted.items);
  }

  // A wait that is cancelled drops the reader, and so stops the stream.
  void read(std::size_t node, const rpc::reader<std::string, std::uint64_t>& from, std::uint64_t number,
            std::size_t index, std::size_t items) {
    call_handler then = expect("next", node, [=, this](outcome& done) {
      if (done.number != 0) return read(node, from, number, index + 1, items);
      require(done.code || (index == items && from.result() == number + 1), "a stream ended early");
    });
    then.expected = item_of(number, index);
    from.async_next(std::move(then));
  }

  world& w_;
  cluster& nodes_;
  issuer issue_;
  std::deque<load> lives_;
  std::array<rpc::server, node_count> servers_;
  std::array<rpc::channel, node_count> channels_;
  std::map<std::uint64_t, unsigned> runs_;
  std::uint64_t last_number_ = 0;
  std::size_t pending_ = 0;
};

}  // namespace

std::unique_ptr<workload> overload_workload(world& w, cluster& nodes) { return std::make_unique<overload>(w, nodes); }

}  // namespace simulation
