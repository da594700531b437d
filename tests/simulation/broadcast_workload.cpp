// A mesh that goes round a plan of broadcasts and barriers, and starts it again after each failure.
#include <cofab/mesh.hpp>

#include <deque>

#include "simulation/handler.hpp"
#include "simulation/simulated_gpu.hpp"
#include "support/pattern.hpp"

namespace simulation {
namespace {

constexpr std::size_t smallest_chained = node_count << 16U;

struct planned_call {
  bool is_barrier;
  unsigned root;
  std::size_t size;
};

/// One member's memory for one broadcast, in parts with unregistered bytes between some of them.
struct scattered {
  [[nodiscard]] std::vector<std::byte> contents() const {
    std::vector<std::byte> all;
    for (const std::span<std::byte> part : parts) all.insert(all.end(), part.begin(), part.end());
    return all;
  }

  /// From now on nothing may touch it.
  void release(world& w) {
    if (std::exchange(is_released, true)) return;
    w.completed.add(bytes);
    w.freeze(bytes);
  }

  std::vector<std::byte> bytes;
  std::vector<std::span<std::byte>> parts;
  bool is_released = false;
};

class broadcasts final : public workload {
 public:
  broadcasts(world& w, cluster& nodes) : w_(w), nodes_(nodes), issue_(w, nodes) {
    for (planned_call& next : plan_) {
      next = {w.one_in(6), static_cast<unsigned>(w.below(node_count)),
              w.one_in(2) ? smallest_chained + w.below(200'000) : w.up_to(std::uint64_t{smallest_chained})};
    }
  }

  void on_start(std::size_t node) override {
    std::vector<std::string> addresses(node_count);
    for (std::size_t rank = 0; rank < node_count; ++rank) addresses[rank] = machine::address_of(rank);
    members_[node] = &lives_.emplace_back();
    members_[node]->mesh = cofab::mesh(nodes_.runtime(node), static_cast<unsigned>(node), addresses);
  }

  void on_stop(std::size_t node) override {
    participant& self = *std::exchange(members_[node], nullptr);
    if (!nodes_.crashing()) self.mesh.async_close(issue_.plain("leave", node, [](outcome&) {}, false));
    self.mesh = {};
  }

  void on_ending(std::size_t node) override {
    if (scattered* const memory = members_[node]->in_use) memory->release(w_);
  }

  void act(std::size_t node) override {
    const std::uint64_t roll = w_.below(may_give_up() ? 100 : 1);
    if (roll < 95) return call_next(node);
    if (roll < 99) return issue_.cancel_something(node);
    members_[node]->mesh.peer(static_cast<unsigned>((node + 1 + w_.below(node_count - 1)) % node_count)).abort();
  }

  bool recovered() override {
    issue_.calm = true;
    for (std::size_t node = 0; node < node_count; ++node) call_next(node);
    return std::ranges::all_of(members_, [this](const participant* each) { return each->calm_calls >= plan_.size(); });
  }

  void audit() override {
    for (const scattered& memory : memory_) {
      require(memory.is_released, "a broadcast's handler was never let go");
      const std::byte* gap = memory.bytes.data();
      for (const std::span<const std::byte> part : memory.parts) {
        require(test::all_zero({gap, part.data()}), "a broadcast wrote between its regions");
        gap = part.data() + part.size();
      }
    }
  }

 private:
  struct participant {
    cofab::mesh mesh;
    std::size_t calls = 0;  // Since its last failure.
    std::size_t calm_calls = 0;
    std::uint64_t last_seed = 0;
    scattered* in_use = nullptr;
    bool busy = false;
  };

  [[nodiscard]] bool may_give_up() const { return !w_.flawless && !w_.survivable; }

  void call_next(std::size_t node) {
    participant& self = *members_[node];
    if (self.busy) return;
    const planned_call& next = plan_[self.calls % plan_.size()];
    if (!next.is_barrier) return broadcast(self, node, next);
    self.busy = true;
    issue_(
        "barrier", node, [&](auto token) { self.mesh.async_barrier(std::move(token)); },
        [this, &self](outcome& done) { count(self, done); }, may_give_up());
  }

  void count(participant& self, const outcome& done) const {
    self.busy = false;
    self.calls = done.code ? 0 : self.calls + 1;
    self.calm_calls = done.code || !issue_.calm ? 0 : self.calm_calls + 1;
    if (done.code) self.last_seed = 0;
  }

  void broadcast(participant& self, std::size_t node, const planned_call& what) {
    scattered& memory = memory_.emplace_back();
    const std::shared_ptr<void> held(nullptr, [this, &memory](void*) { memory.release(w_); });
    const bool is_root = node == what.root;
    const std::uint64_t seed = ++last_seed_;
    std::vector<cofab::region> regions;
    try {
      // Only a root's seed is noted, so the others start with bytes that are wrong.
      regions = scatter(nodes_.runtime(node), test::pattern(what.size, seed), memory);
    } catch (const cofab::error&) {
      return;
    }
    if (is_root) seeds_of_[node].push_back(seed);
    self.busy = true;
    self.in_use = &memory;
    const auto then = [this, &self, &memory, &what, held](outcome& done) {
      memory.release(w_);
      if (!done.code) check_contents(self, memory, what);
      require(done.code != cofab::errc::member_lost || done.words.find("rank ") != std::string::npos,
              "a broadcast's error named no member");
      require(done.code != cofab::errc::invalid_argument, "two different broadcasts were paired");
      count(self, done);
    };
    issue_(
        "broadcast", node, [&](auto token) { self.mesh.async_broadcast(what.root, regions, std::move(token)); }, then,
        may_give_up());
  }

  /// The parts on the GPU get their contents from kernels that have yet to run.
  std::vector<cofab::region> scatter(const cofab::runtime& with, std::span<const std::byte> contents, scattered& into) {
    const std::size_t count = 1 + w_.up_to(std::uint64_t{24});
    into.bytes.resize(contents.size() + count);
    std::vector<cofab::region> regions;
    std::span<std::byte> room = into.bytes;
    for (std::size_t left = count; left > 0; --left) {
      const std::size_t size = left == 1 ? contents.size() : w_.up_to(std::uint64_t{contents.size()});
      const std::span<std::byte> part = into.parts.emplace_back(room.first(size));
      const auto fill = [part, &into, bytes = std::vector(contents.begin(), contents.begin() + std::ssize(part))] {
        if (!into.is_released) std::ranges::copy(bytes, part.begin());
      };
      const bool on_gpu = size != 0 && w_.on_gpu();
      on_gpu ? launch(fill) : fill();
      regions.push_back(register_in(with, on_gpu, part));
      room = room.subspan(size + w_.below(2));
      contents = contents.subspan(size);
    }
    return regions;
  }

  void check_contents(participant& self, const scattered& memory, const planned_call& what) {
    const std::vector<std::byte> got = memory.contents();
    const std::vector<std::uint64_t>& offered = seeds_of_[what.root];
    const auto seed =
        std::find_if(offered.rbegin(), offered.rend(), [&got](auto each) { return test::holds(got, each); });
    require(seed != offered.rend(), "a broadcast succeeded without its root's bytes");
    // Fewer bytes could be those of several seeds.
    if (got.size() >= 8)
      require(std::exchange(self.last_seed, *seed) < *seed, "a broadcast gave an earlier one's bytes");
  }

  world& w_;
  cluster& nodes_;
  issuer issue_;
  std::array<planned_call, 4> plan_{};
  std::deque<scattered> memory_;
  std::deque<participant> lives_;
  std::array<participant*, node_count> members_{};
  std::array<std::vector<std::uint64_t>, node_count> seeds_of_;
  std::uint64_t last_seed_ = 0;
};

}  // namespace

std::unique_ptr<workload> broadcast_workload(world& w, cluster& nodes) {
  return std::make_unique<broadcasts>(w, nodes);
}

}  // namespace simulation
