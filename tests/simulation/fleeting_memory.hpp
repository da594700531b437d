// Memory that goes while a peer is reading or writing it: regions without an owner, and blocks of a pool.
#pragma once

#include <cofab/pool.hpp>

#include "simulation/handler.hpp"
#include "simulation/simulated_gpu.hpp"
#include "support/pattern.hpp"

namespace simulation {

class fleeting_memory {
 public:
  fleeting_memory(world& w, cluster& nodes, issuer& issue) : w_(w), nodes_(nodes), issue_(issue) {}

  void on_stop(std::size_t node) { pools_[node] = {}; }
  [[nodiscard]] bool idle() const { return moving_ == 0; }

  /// Starts a transfer from `node` on memory of `owner`'s, which lets go of that a moment later.
  void reach(const cofab::session& over, std::size_t node, std::size_t owner) {
    if (!nodes_.awake(owner)) return;
    try {
      const std::size_t size = 1 + w_.up_to(std::uint64_t{block_size - 1});
      const cofab::remote_region target = w_.one_in(2) ? unowned(owner, size) : block(owner);
      if (target) transfer(over, node, target, size);
    } catch (const cofab::error& failure) {
      require(w_.faulty && failure.code() == cofab::errc::registration_failed, "a registration failed for no reason");
    }
  }

 private:
  static constexpr std::size_t block_size = 70'000;

  [[nodiscard]] duration moment() const { return w_.up_to(w_.one_in(2) ? duration(500us) : duration(10ms)); }

  std::span<std::byte> take_memory(std::size_t size) { return memory_.emplace_back(size); }

  // It is dropped from outside the loop, which may be frozen, and its place is exposed again as an allocator would have
  // it. No peer is told of that successor.
  cofab::remote_region unowned(std::size_t owner, std::size_t size) {
    const std::span<std::byte> memory = take_memory(size);
    cofab::region exposed = register_in(nodes_.runtime(owner), w_.on_gpu(), memory, cofab::access::remote_read_write);
    const cofab::remote_region descriptor = exposed.remote();
    w_.after(moment(), [this, owner, memory, last = std::move(exposed)]() mutable {
      last = {};
      w_.released.add(memory);
      w_.freeze(memory);
      if (!w_.survivable || !nodes_.awake(owner)) return;
      w_.after(peer_timeout / 4,
               [successor = nodes_.runtime(owner).register_memory(memory, cofab::access::remote_read_write)] {});
    });
    return descriptor;
  }

  // One block is exposed, and the others are only held: nothing may be in them, now or later.
  cofab::remote_region block(std::size_t owner) {
    cofab::pool& blocks = pools_[owner];
    if (!blocks) blocks = cofab::pool(nodes_.runtime(owner), block_size, 2, cofab::access::remote_read_write);
    const cofab::region taken = blocks.try_acquire();
    if (!taken) return {};
    require(test::all_zero(taken.bytes()), "a block held its last user's bytes");
    const bool exposes = w_.one_in(2);
    w_.after(moment(), [taken, exposes] {
      require(exposes || test::all_zero(taken.bytes()), "a block was written through its last user's descriptor");
    });
    return exposes ? taken.remote() : cofab::remote_region();
  }

  void transfer(const cofab::session& over, std::size_t node, const cofab::remote_region& target, std::size_t size) {
    const cofab::region local = nodes_.runtime(node).register_memory(take_memory(size));
    test::fill(local.bytes(), size);
    ++moving_;
    const std::shared_ptr<void> counted(nullptr, [this](void*) { --moving_; });
    handler then = issue_.plain("transfer to fleeting memory", node, [counted](outcome&) {});
    w_.one_in(3) ? over.async_read(target, local, std::move(then)) : over.async_write(local, target, std::move(then));
  }

  world& w_;
  cluster& nodes_;
  issuer& issue_;
  std::deque<std::vector<std::byte>> memory_;
  std::array<cofab::pool, node_count> pools_;
  std::size_t moving_ = 0;
};

}  // namespace simulation
