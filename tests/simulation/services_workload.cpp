// A mesh with its collectives, and RPC with lent memory, under the same faults as the core.
#include <cofab/cofab.hpp>

#include <set>

#include "simulation/handler.hpp"
#include "simulation/simulated_gpu.hpp"
#include "support/pattern.hpp"

namespace simulation {
namespace {

namespace rpc = cofab::rpc;
using cofab::errc;

constexpr std::uint16_t rpc_port = 2;
constexpr std::size_t max_handlers = 4;

struct order {
  std::uint64_t seed;
  std::uint64_t delay_us;
  std::vector<std::byte> ballast;  // Enough of it makes the call a large one.
};

struct member {
  cofab::mesh mesh;
  rpc::server server;
  std::array<rpc::client, node_count> clients;
  std::array<bool, node_count> up{};
  std::size_t running = 0;
  std::size_t losses = 0;
  bool gathering = false;
  bool gathered_at_last = false;
};

struct finished_round {
  std::array<std::uint64_t, node_count> values;
  const member* by;
  std::size_t losses_then;
};

class services final : public workload {
 public:
  services(world& w, cluster& nodes) : w_(w), nodes_(nodes), issue_(w, nodes) {}

  void on_start(std::size_t node) override {
    const cofab::runtime& runtime = nodes_.runtime(node);
    std::vector<std::string> addresses(node_count);
    for (std::size_t rank = 0; rank < node_count; ++rank) addresses[rank] = machine::address_of(rank);
    member& self = *(members_[node] = &lives_.emplace_back());
    self.mesh = cofab::mesh(runtime, static_cast<unsigned>(node), addresses);
    watch_events(self, node);
    self.server = rpc::server(runtime, {.max_handlers = max_handlers});
    self.server.add("fill", [&self, runtime](order wanted, rpc::call call) {
      return fill(self, runtime, std::move(wanted), std::move(call));
    });
    self.server.serve(runtime.listen(machine::address_of(node, rpc_port)));
  }

  void on_stop(std::size_t node) override {
    member& self = *std::exchange(members_[node], nullptr);
    if (!nodes_.crashing()) self.mesh.async_close(issue_.plain("leave", node, [](outcome&) {}, false));
    self.mesh = {};
    self.server = {};
    self.clients = {};
  }

  void prepare() override {
    for (std::size_t node = 0; node < node_count; ++node) {
      for (std::size_t other = 0; other < node_count; ++other) call(node, other);
    }
  }

  void act(std::size_t node) override {
    const std::size_t other = (node + 1 + w_.below(node_count - 1)) % node_count;
    const std::uint64_t roll = w_.below(w_.survivable ? 85 : 100);
    if (roll < 70) return call(node, other);
    if (roll < 85) return issue_.cancel_something(node);
    if (roll < 98) return gather(node);
    members_[node]->mesh.peer(static_cast<unsigned>(other)).abort();
  }

  // Every member gathers, again after each failure, until one round has seen all of them doing so.
  bool recovered() override {
    issue_.calm = true;
    bool all = calls_ == 0;
    for (std::size_t node = 0; node < node_count; ++node) {
      member& self = *members_[node];
      gather(node);
      all = all && self.gathered_at_last && self.mesh.missing().empty();
    }
    for (unsigned a = 0; all && a < node_count; ++a) {
      for (unsigned b = 0; b < a; ++b) {
        const auto number = [](const cofab::session& end) {
          return end.peer_address().substr(end.peer_address().find(':'));
        };
        require(number(members_[a]->mesh.peer(b)) == number(members_[b]->mesh.peer(a)),
                "two members kept different sessions");
      }
    }
    return all;
  }

  void audit() override {
    for (const member& life : lives_) require(life.running == 0, "a handler was left running");
  }

 private:
  static asio::awaitable<std::uint64_t> fill(member& self, cofab::runtime runtime, order wanted, rpc::call call) {
    require(++self.running <= max_handlers, "more handlers ran at once than allowed");
    const std::shared_ptr<void> counted(nullptr, [&self](void*) { --self.running; });
    require(test::holds(wanted.ballast, wanted.seed), "a call's argument was damaged");
    co_await runtime.async_sleep(std::chrono::microseconds(wanted.delay_us));
    if (call.pieces() != 0) {
      const auto bytes = std::make_shared<std::vector<std::byte>>(test::pattern(call.piece_size(0), wanted.seed));
      const cofab::region source = register_in(runtime, current().on_gpu(), *bytes, cofab::access::local, bytes);
      co_await call.async_write(source, 0, 0);
    }
    co_return wanted.seed + 1;
  }

  void watch_events(member& self, std::size_t node) {
    self.mesh.async_next_event([this, &self, node](std::error_code code, const cofab::mesh_event& event) {
      if (code) return;
      w_.note(event.up ? "up" : "down", (10 * node) + event.rank);
      require(std::exchange(self.up[event.rank], event.up) != event.up, "a member's events did not alternate");
      if (self.mesh) watch_events(self, node);
    });
  }

  void gather(std::size_t node) {
    member& self = *members_[node];
    if (std::exchange(self.gathering, true)) return;
    const std::uint64_t value = (++last_seed_ << 8U) | (issue_.calm ? 0x80 : 0) | node;
    service_handler then;
    static_cast<handler&>(then) =
        issue_.plain("gather", node, [this, &self, value, values = then.values](outcome& done) {
          self.gathering = false;
          self.losses += done.code ? 1 : 0;
          if (done.code) return;
          std::array<std::uint64_t, node_count> round{};
          require(values->size() == node_count, "an all-gather lacked a member");
          for (std::size_t rank = 0; rank < node_count; ++rank) std::memcpy(&round[rank], (*values)[rank].data(), 8);
          require(round[value & 0x7fU] == value, "an all-gather gave a member another value than its own");
          // A value may serve in a second round only once whoever finished the first has been told to start afresh.
          for (const std::uint64_t part : round) {
            const finished_round& first =
                rounds_.emplace(part, finished_round{round, &self, self.losses}).first->second;
            require(first.values == round || !first.by->mesh || first.by->losses > first.losses_then,
                    "two members disagreed on an all-gather");
          }
          self.gathered_at_last |= std::ranges::all_of(round, [](std::uint64_t part) { return (part & 0x80U) != 0; });
        });
    self.mesh.async_all_gather(asio::buffer(&value, sizeof value), std::move(then));
  }

  void call(std::size_t node, std::size_t other) {
    member& self = *members_[node];
    if (!self.clients[other] || !self.clients[other].peer().is_open()) {
      require(!self.clients[other] || !w_.survivable, "a session ended although a path was left");
      return nodes_.runtime(node).async_connect(
          machine::address_of(other, rpc_port),
          issue_.plain("connect", node, [this, &self, node, other](outcome& done) {
            if (!done.code && self.mesh) self.clients[other] = rpc::client(nodes_.runtime(node), done.session);
          }));
    }
    const std::uint64_t seed = ++last_seed_;
    const order wanted{seed, w_.up_to(std::uint64_t{10'000}),
                       test::pattern(w_.one_in(12) ? 132'000 + w_.below(10'000) : 0, seed)};
    const std::size_t size = w_.one_in(2) ? 0 : 1 + w_.up_to(std::uint64_t{200'000});
    const std::span<std::byte> page(memory_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(size)).get(),
                                    size);
    cofab::region lent;
    try {
      if (size != 0) lent = register_in(nodes_.runtime(node), w_.on_gpu(), page, cofab::access::remote_write);
    } catch (const cofab::error&) {
      return;
    }
    ++calls_;
    const std::shared_ptr<void> counted(nullptr, [this](void*) { --calls_; });
    // The handler holds the region, so that only the call's own promise protects the page.
    service_handler then;
    static_cast<handler&>(then) = issue_.plain("call", node, [this, seed, page, lent, counted](outcome& done) {
      require(done.code || (done.number == seed + 1 && test::holds(page, seed)), "a call got another call's answer");
      w_.revoked.add(page);
      w_.freeze(page);
      w_.after(peer_timeout, [lent] {});
    });
    const rpc::loan loan = lent ? rpc::loan(lent) : rpc::loan();
    const duration limit = w_.one_in(4) ? w_.up_to(duration(20ms)) : duration(1h);
    then.limited = true;
    self.clients[other].async_call<std::uint64_t>("fill", wanted, loan, cofab::within(limit, std::move(then)));
  }

  world& w_;
  cluster& nodes_;
  issuer issue_;
  std::vector<std::unique_ptr<std::byte[]>> memory_;
  std::deque<member> lives_;
  std::array<member*, node_count> members_{};
  std::map<std::uint64_t, finished_round> rounds_;
  std::uint64_t last_seed_ = 0;
  std::size_t calls_ = 0;
};

}  // namespace

std::unique_ptr<workload> services_workload(world& w, cluster& nodes) { return std::make_unique<services>(w, nodes); }

}  // namespace simulation
