#include "simulation/cluster.hpp"

#include "loop/service.hpp"
#include "protocol/credits.hpp"
#include "session/runtime_core.hpp"
#include "simulation/connection.hpp"
#include "support/internals.hpp"

namespace simulation {

namespace detail = cofab::detail;

cluster::ticket::~ticket() {
  require(completed_ || cluster_.crashing_, "an operation was dropped without completing");
  if (!completed_) --cluster_.pending_;
}

void cluster::ticket::cancel(asio::cancellation_type type) {
  if (type == asio::cancellation_type::terminal) given_up_ = std::min(given_up_, cluster_.world_.now);
  signal.emit(type);
}

void cluster::ticket::complete(std::error_code result) {
  const std::shared_ptr<machine>& host = cluster_.nodes_[node_].host;
  if (cluster_.world_.now - cancel_grace > std::max(given_up_, host->frozen_until))
    fail("a cancelled operation outlasted cancel_grace:", what_);
  require(!std::exchange(completed_, true), "an operation completed twice");
  require(cluster_.serving_, "an operation completed inside the call that started or cancelled it");
  require(!cluster_.nodes_[node_].loop->winding_down(), "a handler ran while its program was ending");
  require(result != cofab::errc::protocol_violation, "an honest peer was accused of breaking the protocol");
  --cluster_.pending_;
  cluster_.world_.note(what_, number_, result ? result : std::make_error_code(std::errc{}));
}

void cluster::start(std::size_t index) {
  node& next = nodes_[index];
  next.host = std::make_shared<machine>(index);
  next.host->power_on();
  next.io = std::make_unique<asio::io_context>(1);
  next.loop = detail::loop_for(*next.io, &world_.now);
  detail::settings config;
  config.peer_timeout = config.connect_timeout = peer_timeout;
  config.cancel_grace = cancel_grace;
  config.secret = secret_;
  if (work_ && world_.one_in(12)) config.max_rails = (world_.survivable || world_.flawless ? 1 : 0) + world_.below(2);
  if (world_.has_gpus && world_.one_in(2)) config.max_staging_bytes = (2 + world_.below(6)) << 20U;
  next.runtime = detail::internals::make<cofab::runtime>(
      std::make_shared<detail::runtime_core>(next.loop, detail::shared_resources(config, next.host), 0));
  if (work_) work_->on_start(index);
}

void cluster::stop(std::size_t index, bool io_context_first) {
  crashing_ = true;
  if (io_context_first) nodes_[index].io.reset();
  if (work_) work_->on_stop(index);
  nodes_[index] = {};
  crashing_ = false;
}

void cluster::crash(std::size_t index) {
  world_.note("crash", index);
  nodes_[index].host->vanished = world_.one_in(2);
  stop(index, world_.one_in(2));
  world_.after(world_.up_to(duration(peer_timeout)), [this, index] { start(index); });
}

// It is destroyed once its sessions have closed.
void cluster::end_program(std::size_t index) {
  world_.note("end of the program", index);
  nodes_[index].loop->wind_down();
  if (work_) work_->on_ending(index);
}

void cluster::inject_fault() {
  const std::size_t index = world_.below(node_count);
  const time_point until =
      world_.now + (world_.one_in(2) ? duration(2 * peer_timeout) : world_.up_to(duration(peer_timeout)));
  if (!awake(index)) return;
  if (world_.survivable && (world_.paths == 1 || world_.one_in(4))) {
    // Far enough apart that no silence lasts a timeout.
    if (world_.now < last_freeze_ + peer_timeout) return;
    last_freeze_ = nodes_[index].host->frozen_until = world_.now + world_.up_to(duration(peer_timeout / 8));
    return world_.note("freeze", index);
  }
  switch (world_.survivable ? 3 : world_.below(5)) {
    case 0: return world_.one_in(2) ? crash(index) : end_program(index);
    case 1:
      world_.note("freeze", index);
      nodes_[index].host->frozen_until = until;
      return;
    case 2: {
      const std::size_t other = world_.below(node_count);
      world_.note("partition", (10 * index) + other);
      for (auto& cut : world_.cut_until) cut[index][other] = cut[other][index] = std::max(until, cut[index][other]);
      return;
    }
    default: return fail_path(world_.below(world_.paths), index, until);
  }
}

// One direction or both fall silent or lose large packets, and the links on the path may be reset or give up as well.
void cluster::fail_path(std::size_t path, std::size_t from, time_point until) {
  const std::size_t to = world_.below(node_count);
  if (world_.survivable && world_.now < path_failing_until_ + peer_timeout / 2) return;
  path_failing_until_ = until;
  world_.note("path failure", (100 * path) + (10 * from) + to);
  auto& cut = (world_.one_in(4) ? world_.narrow_until : world_.cut_until)[path];
  cut[from][to] = std::max(until, cut[from][to]);
  if (world_.one_in(2)) cut[to][from] = std::max(until, cut[to][from]);
  const std::uint64_t how = world_.below(3);
  for (const auto& known : world_.endpoints) {
    const auto end = known.lock();
    if (how == 0 || !end || end->dead || end->path != path || end->home->index != from || end->peer_index != to)
      continue;
    if (how == 1) {
      end->give_up();
    } else if (const auto other = end->peer.lock(); other && !other->dead) {
      end->collapse();
      other->collapse();
    }
  }
}

void cluster::serve(node& which) {
  if (which.loop->winding_down()) {
    const std::uint64_t sleeps = which.loop->sleeps();
    for (int turns = 0; which.loop->sleeps() == sleeps; which.loop->turn()) require(++turns < 10'000, "the loop spins");
    if (which.loop->open_sessions == 0) crash(which.host->index);
    return;
  }
  if (const auto due = which.loop->next_deadline(); due && *due <= world_.now) which.loop->request_turn();
  which.io->restart();
  serving_ = true;
  for (int turns = 0; which.io->poll_one() != 0; ++turns) require(turns < 10'000, "the loop spins");
  serving_ = false;
}

// Most events are the network's own, and give a node nothing to do. Looking into every io_context after each would take
// much of a run, so that is done only at the start, before time leaps, and now and then.
bool cluster::advance(time_point until) {
  bool serves_all = true;
  for (unsigned step = 1;; ++step) {
    time_point next = time_point::max();
    serves_all = std::exchange(world_.has_posted, false) || serves_all;
    for (node& each : nodes_) {
      if (!each.io) continue;
      const bool frozen = each.host->frozen_until > world_.now;
      const auto due = [&each] { return each.loop->next_deadline().value_or(time_point::max()); };
      if (!frozen && (serves_all || each.loop->turn_is_due() || due() <= world_.now)) serve(each);
      if (each.io) next = std::min(next, frozen ? each.host->frozen_until : due());
    }
    next = std::min(next, world_.next_event().value_or(time_point::max()));
    const bool leaps = next > until || next > world_.now + 1ms;
    if (leaps && !std::exchange(serves_all, true)) continue;
    serves_all = step % 16 == 0;
    if (next > until) {
      world_.now = until;
      return next != time_point::max();
    }
    world_.now = std::max(world_.now, next);
    if (world_.next_event() == world_.now) world_.run_next_event();
  }
}

void cluster::run(workload& work) {
  work_ = &work;
  if (world_.one_in(4)) secret_ = "shared";
  for (std::size_t index = 0; index < node_count; ++index) start(index);
  if (world_.survivable) {
    work.prepare();
    if (world_.fault_in_handshakes && world_.paths > 1) {
      advance(world_.now + std::chrono::microseconds(world_.below(100)));
      fail_path(0, world_.below(node_count), world_.now + 2 * peer_timeout);
    }
    advance(world_.now + peer_timeout / 4);
  }

  // Each run leaves some kinds of fault out, so that the others are not always hidden behind them.
  world_.faulty = !world_.flawless;
  world_.eagain_odds = world_.one_in(2) ? 3 + world_.below(40) : 0;
  world_.registration_failure_odds = !world_.survivable && world_.one_in(3) ? 2 + world_.below(10) : 0;
  const std::uint64_t fault_odds = world_.survivable                   ? 10
                                   : world_.faulty && world_.one_in(2) ? 20 + world_.below(100)
                                                                       : 0;
  for (std::uint64_t left = 50 + world_.below(250); left > 0; --left) {
    if (world_.one_in(fault_odds)) inject_fault();
    if (const std::size_t index = world_.below(node_count); awake(index)) work.act(index);
    if (world_.one_in(2))
      advance(world_.now + (world_.one_in(60) ? duration(peer_timeout / 2) : world_.up_to(duration(4ms))));
  }

  world_.faulty = false;
  world_.eagain_odds = 0;
  world_.note("the faults stop", 0);
  advance(world_.now + 5 * peer_timeout);
  const time_point patience = world_.now + 20 * peer_timeout;
  while (!work.recovered()) {
    require(world_.now < patience, "there was no progress after the faults stopped");
    advance(world_.now + 5ms);
  }

  world_.flawless = world_.survivable = false;
  if (const std::size_t index = world_.below(4 * node_count); index < node_count) {
    work.say_last_words(index);
    end_program(index);
    advance(world_.now + 3 * peer_timeout);
  }
  for (std::size_t index = 0; index < node_count; ++index) work.on_stop(index);
  require(!advance(world_.now + 4 * peer_timeout), "something was still running at the end");
  require(pending_ == 0, "an operation never completed");
  work.audit();
  world_.check_frozen();
  for (node& each : nodes_) {
    const cofab::runtime_stats left = each.runtime->stats();
    require(left.sessions + left.operations_in_flight + left.receive_memory == 0, "a session was left at the end");
    // A slab of each size of frame.
    constexpr std::size_t claim_slots = 128 * detail::protocol::claim_slot_size;
    require(left.pinned_bytes <= left.staging_bytes + claim_slots +
                                     16 * left.domains *
                                         (detail::protocol::rail_frame_size + detail::protocol::small_frame_size +
                                          detail::protocol::medium_frame_size + detail::protocol::wide_frame_size),
            "memory was left pinned at the end");
    each.runtime.reset();
  }
  require(world_.open_links + world_.open_registrations == 0, "a link or a registration was left at the end");
}

}  // namespace simulation
