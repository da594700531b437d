// Every operation of a session, with cancellation, deadlines, revocation and dropped handles at random points.
#include <cofab/within.hpp>

#include <cstring>
#include <set>

#include "simulation/cluster.hpp"
#include "simulation/fleeting_memory.hpp"
#include "simulation/handler.hpp"
#include "simulation/ledger.hpp"
#include "simulation/simulated_gpu.hpp"

namespace simulation {
namespace {

using cofab::errc;
using cofab::region;
using cofab::session;

constexpr unsigned checked_lanes = 2;
constexpr unsigned notice_lane = 2;
constexpr std::size_t several_portions = 3'300'000;

/// A region that is handed out in slices, each used by one operation only. Its memory outlives the run.
struct arena {
  std::span<std::byte> memory;
  std::size_t node = 0;
  region handle;
  region successor;  // The same memory, registered again after its revocation. No peer is told of it.
  cofab::remote_region descriptor;
  std::size_t used = 8;  // The first word is for atomics.
  bool on_gpu = false;
  bool released = false;
  bool closed_to_peers = false;
  bool program_ended = false;
  std::vector<std::span<std::byte>> targets;  // Of peers' reads and writes.
  std::uint64_t adds_begun = 0;
  std::set<std::uint64_t> adds_seen;
};

/// The local and the remote bytes of each entry.
using span_pairs = std::vector<std::pair<std::span<std::byte>, std::span<std::byte>>>;

struct side {
  std::size_t node = 0;
  session handle;
  bool close_succeeded = false;  // Or it must have: its program ended with no fault.
  bool draining = false;
  std::size_t receiving = 0;
  std::array<ledger, checked_lanes> sent;
  side* other = nullptr;
};

/// Operations of which the first to complete cancels the others, whose results are dropped, as under `||`.
struct race {
  bool has_winner = false;
  std::vector<std::weak_ptr<cluster::ticket>> runners;

  bool wins() {
    if (std::exchange(has_winner, true)) return false;
    for (const auto& next : runners) {
      if (const auto other = next.lock()) other->cancel(asio::cancellation_type::terminal);
    }
    return true;
  }
};

class core final : public workload {
 public:
  core(world& w, cluster& nodes) : w_(w), nodes_(nodes), issue_(w, nodes), fleeting_(w, nodes, issue_) {}

  void on_start(std::size_t node) override {
    listeners_[node] = nodes_.runtime(node).listen(machine::address_of(node));
    accept(node);
  }

  void on_stop(std::size_t node) override {
    std::exchange(listeners_[node], {}).close();
    fleeting_.on_stop(node);
    // Operations keep alive even the sessions whose handles were dropped.
    if (!nodes_.crashing()) issue_.cancel_everything(node);
    for (side* end : held_by(node)) {
      if (!nodes_.crashing()) close(*end);
      end->handle = {};
    }
    for (arena& each : arenas_) {
      if (each.node == node) each.handle = each.successor = {};
    }
  }

  void on_ending(std::size_t node) override {
    for (arena& each : arenas_) {
      if (each.node != node) continue;
      each.program_ended = true;
      w_.revoked.add(each.memory);
      close_to_peers(each);
    }
  }

  void say_last_words(std::size_t node) override {
    must_succeed_.clear();
    for (side* end : held_by(node)) {
      if (!end->handle.is_open() || !end->other->handle.is_open()) continue;
      end->close_succeeded = true;
      for (std::uint64_t left = w_.up_to(std::uint64_t{60}); left > 0; --left) {
        const std::span<std::byte> bytes = take_memory(8 + w_.up_to(std::uint64_t{8000}));
        test::fill(bytes, ++last_seed_);
        if (end->handle.try_send(bytes)) end->sent[0].add(bytes.size(), last_seed_).result = std::error_code();
      }
    }
  }

  void prepare() override {
    issue_.calm = true;
    for (std::size_t node = 0; node < node_count; ++node) connect(node, (node + 1) % node_count);
    issue_.calm = false;
  }

  void act(std::size_t node) override {
    const std::vector<side*> held = held_by(node);
    if (!w_.flawless && w_.one_in(150)) {
      listeners_[node].close();
      listeners_[node] = nodes_.runtime(node).listen(machine::address_of(node));
    }
    if (std::ranges::none_of(held, [](side* end) { return end->handle.is_open(); }) ||
        (!w_.survivable && w_.one_in(60)))
      return connect(node, w_.below(node_count));
    side& end = *held[held.size() - 1 - std::min<std::size_t>(w_.up_to(std::uint64_t{4}), held.size() - 1)];
    const auto lane = static_cast<unsigned>(w_.below(checked_lanes));
    const std::uint64_t roll = w_.below(w_.flawless ? 86 : w_.survivable ? 96 : 100);
    if (roll < 28) return send(end, lane, w_.has_gpus && w_.one_in(30) ? w_.below(several_portions) : any_size());
    if (roll < 32 && !w_.flawless) return receive_in_a_race(end, lane);
    if (roll < 52) return receive(end, lane);
    if (roll < 56) return poll(end, lane);
    if (roll < 58 && w_.faulty && w_.paths > 1) return give_up_on_held_write(end);
    if (roll < 62 && !w_.flawless) return fleeting_.reach(end.handle, node, end.other->node);
    if (roll < 80) return move_memory(end, w_.one_in(3));
    if (roll < 86) return add(end);
    if (roll < 93) return issue_.cancel_something(node);
    if (roll < 96) return retire_arena(node);
    if (roll < 98) return close(end);
    if (roll < 99) end.handle.abort();
    end.handle = {};
  }

  bool recovered() override {
    issue_.calm = true;
    if (!std::exchange(probing_, true)) {
      for (std::size_t node = 0; node < node_count; ++node) connect(node, (node + 1) % node_count);
    }
    bool settled = probes_ == node_count;
    for (auto& [number, ends] : connections_) {
      for (side& end : ends) {
        if (!end.handle) continue;
        if (!std::exchange(end.draining, true)) {
          for (unsigned lane = 0; lane <= notice_lane; ++lane) receive(end, lane);
        }
        for (const ledger& incoming : end.other->sent) settled = settled && incoming.settled();
      }
    }
    return settled && moving_ == 0 && fleeting_.idle();
  }

  void audit() override {
    for (const auto& [number, ends] : connections_) {
      for (const side& end : ends) {
        for (const ledger& outgoing : end.sent) outgoing.audit(end.close_succeeded);
      }
    }
    for (const arena& each : arenas_) {
      require(each.released, "a region's owner was never released");
      const std::uint64_t total = *reinterpret_cast<const std::uint64_t*>(each.memory.data());
      require(total >= each.adds_seen.size() && total <= each.adds_begun, "an atomic was lost or applied twice");
    }
  }

 private:
  std::vector<side*> held_by(std::size_t node) {
    std::vector<side*> found;
    for (auto& [number, ends] : connections_) {
      for (side& end : ends) {
        if (end.handle && end.node == node) found.push_back(&end);
      }
    }
    return found;
  }

  side& adopt(std::size_t node, session made, std::size_t which) {
    const std::string address = made.peer_address();
    auto& ends = connections_[std::stoul(address.substr(address.find(':') + 1))];
    ends[which].node = node;
    ends[which].handle = std::move(made);
    ends[which].other = &ends[1 - which];
    ends[1 - which].other = &ends[which];
    ends[1 - which].node = static_cast<std::size_t>(address.at(address.find(':') - 1) - '1');
    return ends[which];
  }

  void accept(std::size_t node) {
    listeners_[node].async_accept(issue_.plain("accept", node, [this, node](outcome& done) {
      if (!listeners_[node]) return;
      require(!done.code || done.code == asio::error::operation_aborted, "an accept failed");
      if (!done.code) adopt(node, std::move(done.session), 1);
      accept(node);
    }));
  }

  void connect(std::size_t node, std::size_t to) {
    const bool probe = probing_;
    issue_(
        "connect", node,
        [&](auto token) { nodes_.runtime(node).async_connect(machine::address_of(to), std::move(token)); },
        [this, node, probe](outcome& done) {
          require(!probe || !done.code, "a new session failed after the faults stopped");
          if (done.code || !listeners_[node]) return;
          side& end = adopt(node, std::move(done.session), 0);
          if (!probe) return;
          must_succeed_.insert(&end);
          send(end, 0, 140'000);
          move_memory(end, false);
          move_memory(end, true);
          ++probes_;
        });
  }

  std::size_t any_size() { return w_.one_in(12) ? 100'000 + w_.below(60'000) : w_.up_to(std::uint64_t{40'000}); }

  void check_result(const side& end, std::error_code code) const {
    require(code != asio::error::eof || !end.handle.is_open(), "an open session gave eof");
    if (code && must_succeed_.contains(&end)) fail("an operation failed after the faults stopped:", code.message());
  }

  void send(side& end, unsigned lane, std::size_t size) {
    const std::span<std::byte> bytes = take_memory(size);
    test::fill(bytes, ++last_seed_);
    ledger::entry& entry = end.sent[lane].add(size, last_seed_);
    if (w_.one_in(4) && end.handle.lane(lane).try_send(bytes)) {
      entry.result = std::error_code();
      return;
    }
    // A very short message could be mistaken for its neighbour, so it is never withdrawn.
    entry.may_be_withdrawn = size >= 8;
    const auto start = [&](auto token) {
      const session on = end.handle.lane(lane);
      if (const region registered = w_.one_in(w_.has_gpus ? 2 : 6) ? as_region(end.node, bytes) : region()) {
        if (registered.gpu()) fill_late(bytes, entry.seed);
        return on.async_send(registered, std::move(token));
      }
      if (w_.one_in(8)) return on.async_send(std::vector(bytes.begin(), bytes.end()), std::move(token));
      if (!w_.one_in(5)) return on.async_send(bytes, std::move(token));
      std::vector<asio::const_buffer> parts;
      for (asio::const_buffer left(bytes.data(), size); left.size() != 0; left += parts.back().size())
        parts.emplace_back(left.data(), parts.size() < 8 ? w_.below(left.size() + 1) : left.size());
      on.async_send_gather(parts, std::move(token));
    };
    issue_(
        "send", end.node, start,
        [this, &end, &entry, bytes, lane](outcome& done) {
          check_result(end, done.code);
          entry.result = done.code;
          std::memset(bytes.data(), 0xee, bytes.size());
          w_.completed.add(bytes);
          const std::size_t window = lane == 0 ? 512 << 10 : 32 << 10;
          const bool reading = end.other->handle.is_open() && !end.other->draining;
          // Each receive that has completed may be yet to tell the ledger.
          require(!reading || end.sent[lane].unread(window / 4) <= 2 * window, "unread messages were not bounded");
        },
        entry.may_be_withdrawn);
  }

  void fill_late(std::span<std::byte> bytes, std::uint64_t seed) {
    std::ranges::fill(bytes, std::byte{});
    launch([this, bytes, seed] {
      if (!w_.completed.overlaps(bytes)) test::fill(bytes, seed);
    });
  }

  /// Null if it cannot be registered.
  region as_region(std::size_t node, std::span<std::byte> bytes) {
    try {
      return register_in(nodes_.runtime(node), w_.on_gpu(), bytes);
    } catch (const cofab::error&) {
      return {};
    }
  }

  void on_message(side& end, unsigned lane, std::span<const std::byte> got) {
    if (lane != notice_lane) return end.other->sent[lane].on_received(got);
    const auto promised = notices_.extract(std::string(reinterpret_cast<const char*>(got.data()), got.size()));
    require(!promised.empty() && promised.mapped()(), "a notice arrived twice, or before its bytes");
  }

  void receive_in_a_race(side& end, unsigned lane) {
    const auto between = std::make_shared<race>();
    for (const unsigned each : {lane, static_cast<unsigned>(w_.below(checked_lanes))}) {
      receive(end, each, between);
      between->runners.push_back(issue_.newest(end.node));
    }
    nodes_.runtime(end.node).async_sleep(w_.up_to(duration(5ms)),
                                         issue_.plain("tick", end.node, [between](outcome&) { between->wins(); }));
  }

  void receive(side& end, unsigned lane, const std::shared_ptr<race>& in_race = {}) {
    if (!end.draining && w_.one_in(6)) lane = notice_lane;
    const std::size_t ample = w_.has_gpus && (w_.flawless || w_.one_in(3)) ? several_portions : 160'000;
    const std::size_t room = w_.flawless || w_.one_in(2) ? ample : any_size();
    const region into = !end.draining && w_.one_in(4) ? as_region(end.node, take_memory(room)) : region();
    const auto start = [&](auto token) {
      if (into) return end.handle.lane(lane).async_receive_into(into, std::move(token));
      end.handle.lane(lane).async_receive(std::move(token));
    };
    issue_("receive", end.node, start,
           [this, &end, lane, in_race, memory = behind(into.bytes()), count = counted(end.receiving)](outcome& done) {
             w_.completed.add(memory);
             w_.freeze(memory);
             if (in_race && !in_race->wins()) return require(!!done.code, "the loser of a race took a message");
             if (done.code == errc::message_too_large)
               return require(done.number > memory.size(), "a message that fits was refused");
             if (!done.code) on_message(end, lane, memory.data() ? memory.first(done.number) : done.message.bytes());
             if (done.code && !done.cancelled() && lane != notice_lane) end.other->sent[lane].on_end(done.code);
             if (!done.code && end.draining && end.handle) receive(end, lane);
           });
  }

  void poll(side& end, unsigned lane) {
    if (w_.one_in(2)) {
      return issue_(
          "wait", end.node, [&](auto token) { end.handle.lane(lane).async_wait_readable(std::move(token)); },
          [](outcome&) {});
    }
    // A receive that has completed and not yet run would reach the ledger after this.
    if (end.receiving != 0) return;
    if (const auto got = end.handle.lane(lane).try_receive()) on_message(end, lane, got->bytes());
  }

  std::span<std::byte> take_memory(std::size_t size) {
    return {memory_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(size)).get(), size};
  }

  arena* arena_of(std::size_t node, std::size_t room) {
    for (arena& each : arenas_) {
      // A stale descriptor is used now and then, as a careless program would.
      const bool usable = each.handle && !w_.revoked.overlaps(each.memory) && !revoking_.contains(&each);
      if (each.node == node && each.used + room <= arena_size_ && (usable || (w_.faulty && w_.one_in(30))))
        return &each;
    }
    if (!nodes_.awake(node)) return nullptr;
    arena& made = arenas_.emplace_back();
    made.memory = take_memory(arena_size_);
    made.on_gpu = w_.on_gpu();
    made.node = node;
    std::ranges::fill(made.memory.first(8), std::byte{});
    const std::shared_ptr<void> owner(nullptr, [this, &made](void*) {
      made.released = true;
      w_.released.add(made.memory);
      close_to_peers(made);
    });
    try {
      made.handle =
          register_in(nodes_.runtime(node), made.on_gpu, made.memory, cofab::access::remote_read_write, owner);
    } catch (const cofab::error& failure) {
      require(w_.faulty && failure.code() == errc::registration_failed, "a registration failed for no reason");
      made.used = arena_size_;
      return nullptr;
    }
    made.descriptor = cofab::remote_region::decode(made.handle.remote().encode());
    return &made;
  }

  void retire_arena(std::size_t node) {
    const auto found =
        std::ranges::find_if(arenas_, [node](const arena& each) { return each.node == node && each.handle; });
    if (found == arenas_.end()) return;
    arena& chosen = *found;
    if (w_.one_in(2)) {
      revoking_.insert(&chosen);
      issue_(
          "revoke", node, [&](auto token) { chosen.handle.async_revoke(std::move(token)); },
          [this, &chosen](outcome& done) {
            require(!done.code, "a revocation failed");
            w_.revoked.add(chosen.memory);
            close_to_peers(chosen);
            if (w_.survivable)
              chosen.successor =
                  nodes_.runtime(chosen.node).register_memory(chosen.memory, cofab::access::remote_read_write);
          });
    }
    if (!revoking_.contains(&chosen) || w_.one_in(2)) chosen.handle = {};
  }

  void close_to_peers(arena& which) {
    which.closed_to_peers = true;
    for (const std::span<std::byte> target : std::exchange(which.targets, {})) w_.freeze(target);
  }

  void move_memory(side& end, bool reading) {
    const std::size_t entries = w_.one_in(3) ? 1 + w_.up_to(std::uint64_t{150}) : 1;
    const std::size_t most =
        std::max<std::size_t>(entries == 1 && w_.one_in(10) ? (arena_size_ / 2) - 10'000 : any_size() / entries, 1);
    const std::size_t room = 2 * entries * (most + 1);
    arena* const here = arena_of(end.node, room);
    arena* const there = arena_of(end.other->node, room);
    if (!here || !there || !here->handle) return;

    std::vector<cofab::transfer> batch;
    span_pairs pairs;
    const std::uint64_t seed = ++last_seed_;
    for (std::size_t index = 0; index < entries; ++index) {
      const std::size_t size = w_.below(most + 1);
      const std::size_t local = std::exchange(here->used, here->used + size + w_.below(2));
      const std::size_t remote = std::exchange(there->used, there->used + size + w_.below(2));
      batch.emplace_back(here->handle.slice(local, size), there->descriptor.slice(remote, size));
      const auto& [ours, theirs] =
          pairs.emplace_back(here->memory.subspan(local, size), there->memory.subspan(remote, size));
      test::fill(reading ? theirs : ours, seed);
      test::fill(reading ? ours : theirs, 0);
      there->targets.push_back(theirs);
      if (there->closed_to_peers) close_to_peers(*there);
    }
    const auto arrived = [pairs, reading, seed] {
      return std::ranges::all_of(
          pairs, [&](const auto& pair) { return test::holds(reading ? pair.first : pair.second, seed); });
    };
    const std::string* notice = !reading && w_.one_in(3) ? &notice_texts_.emplace_back(std::to_string(seed)) : nullptr;
    if (notice) notices_[*notice] = arrived;
    // A message that is started behind the write, and may arrive only once that has ended.
    const auto ended = !reading && !notice && w_.one_in(3) ? std::make_shared<bool>(false) : nullptr;
    const auto start = [&](auto token) {
      if (reading) return end.handle.async_read_batch(std::move(batch), std::move(token));
      if (notice)
        return end.handle.lane(notice_lane).async_write_and_notify(std::move(batch), *notice, std::move(token));
      end.handle.lane(ended ? notice_lane : 0).async_write_batch(std::move(batch), std::move(token));
    };
    issue_(reading ? "read" : "write", end.node, start,
           [this, &end, there, pairs, arrived, reading, ended, count = counted(moving_)](outcome& done) {
             if (ended) *ended = true;
             check_result(end, done.code);
             require(done.code || arrived(), "a read or write succeeded without its bytes arriving");
             require(done.code != errc::access_denied || !there->handle || revoking_.contains(there) ||
                         there->program_ended,
                     "a good access was refused");
             if (!reading) done.code ? follow_up(end, *there, pairs) : settle(pairs);
             for (const auto& pair : pairs) {
               w_.completed.add(pair.first);
               w_.freeze(pair.first);
             }
           });
    if (ended) send_notice(end, [ended] { return *ended; });
  }

  /// `holds` is called when it arrives.
  void send_notice(side& end, std::function<bool()> holds) {
    const std::string& notice = notice_texts_.emplace_back(std::to_string(++last_seed_));
    notices_[notice] = std::move(holds);
    end.handle.lane(notice_lane).async_send(notice, issue_.plain("notice", end.node, [](outcome&) {}));
  }

  // The path is held too briefly for the frames to leave it, so the news of a closed rail may be as late as its bytes.
  void give_up_on_held_write(side& end) {
    time_point& held = w_.cut_until[w_.below(w_.paths)][end.node][end.other->node];
    held = std::max(held, w_.now + (5 * cancel_grace));
    move_memory(end, false);
    issue_.cancel_newest(end.node);
  }

  void settle(const span_pairs& written) {
    for (const auto& [ours, theirs] : written) {
      w_.settled.add(theirs);
      w_.freeze(theirs);
    }
  }

  // Nothing of a write that was given up may land after a later message, or on top of a later write.
  void follow_up(side& end, arena& there, const span_pairs& given_up) {
    if (!end.handle.is_open()) return;
    if (w_.one_in(2)) return send_notice(end, [this, given_up] { return settle(given_up), true; });
    const std::uint64_t seed = ++last_seed_;
    const std::span<std::byte> target = given_up.back().second;
    const region source = as_region(end.node, take_memory(target.size()));
    if (!source) return;
    test::fill(behind(source.bytes()), seed);
    const auto place =
        there.descriptor.slice(static_cast<std::size_t>(target.data() - there.memory.data()), target.size());
    end.handle.async_write(source, place, issue_.plain("later write", end.node, [this, target, seed](outcome& done) {
      if (done.code) return;
      require(test::holds(target, seed), "a write that was given up landed on top of a later one");
      settle({{{}, target}});
    }));
  }

  /// Counts a handler until it is gone, whether or not it ran.
  static std::shared_ptr<void> counted(std::size_t& count) {
    ++count;
    return {nullptr, [&count](void*) { --count; }};
  }

  void add(side& end) {
    arena* const there = arena_of(end.other->node, 0);
    if (!there || there->on_gpu) return;
    ++there->adds_begun;
    issue_(
        "add", end.node, [&](auto token) { end.handle.async_fetch_add(there->descriptor, 1, std::move(token)); },
        [there, count = counted(moving_)](outcome& done) {
          require(done.code || there->adds_seen.insert(done.number).second, "two atomics saw the same value");
        });
  }

  void close(side& end) {
    if (w_.one_in(3)) {
      issue_(
          "wait for the end", end.node, [&](auto token) { end.handle.async_wait_closed(std::move(token)); },
          [&end](outcome& done) {
            require(done.cancelled() || !end.handle.is_open(), "an open session was said to have ended");
          });
    }
    issue_(
        "close", end.node, [&](auto token) { end.handle.async_close(std::move(token)); },
        [&end](outcome& done) { end.close_succeeded = end.close_succeeded || !done.code; });
  }

  world& w_;
  cluster& nodes_;
  issuer issue_;
  fleeting_memory fleeting_;
  std::size_t arena_size_ = w_.has_gpus ? several_portions : 600'000;
  std::vector<std::unique_ptr<std::byte[]>> memory_;
  std::array<cofab::listener, node_count> listeners_;
  std::map<std::size_t, std::array<side, 2>> connections_;
  std::deque<arena> arenas_;
  std::set<const arena*> revoking_;
  std::set<const side*> must_succeed_;
  std::deque<std::string> notice_texts_;
  std::map<std::string, std::function<bool()>> notices_;
  std::uint64_t last_seed_ = 0;
  std::size_t moving_ = 0;
  std::size_t probes_ = 0;
  bool probing_ = false;
};

}  // namespace

std::unique_ptr<workload> core_workload(world& w, cluster& nodes) { return std::make_unique<core>(w, nodes); }

}  // namespace simulation
