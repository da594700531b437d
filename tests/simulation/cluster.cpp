#include "simulation/cluster.hpp"

#include "loop/service.hpp"
#include "protocol/credits.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"

namespace simulation {

namespace detail = cofab::detail;

cluster::ticket::~ticket() {
  require(completed_ || cluster_.crashing_, "an operation was dropped without completing");
  if (!completed_) --cluster_.pending_;
}

void cluster::ticket::complete(std::error_code result) {
  require(!std::exchange(completed_, true), "an operation completed twice");
  require(cluster_.serving_, "an operation completed inside the call that started or cancelled it");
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
  config.cancel_grace = 2ms;
  config.secret = secret_;
  if (world_.one_in(4)) config.newest_version = 1;
  next.runtime = detail::internals::make<cofab::runtime>(
      std::make_shared<detail::runtime_core>(next.loop, detail::shared_resources(config, next.host), 0));
  work_->on_start(index);
}

void cluster::crash(std::size_t index) {
  node& victim = nodes_[index];
  world_.note("crash", index);
  victim.host->vanished = world_.one_in(2);
  crashing_ = true;
  if (world_.one_in(2)) victim.io.reset();
  work_->on_stop(index);
  victim = {};
  crashing_ = false;
  world_.after(world_.up_to(duration(peer_timeout)), [this, index] { start(index); });
}

void cluster::inject_fault() {
  const std::size_t index = world_.below(node_count);
  const time_point until =
      world_.now + (world_.one_in(2) ? duration(2 * peer_timeout) : world_.up_to(duration(peer_timeout)));
  if (!awake(index)) return;
  switch (world_.below(3)) {
    case 0: return crash(index);
    case 1:
      world_.note("freeze", index);
      nodes_[index].host->frozen_until = until;
      return;
    default:
      const std::size_t other = world_.below(node_count);
      world_.note("partition", (10 * index) + other);
      world_.cut_until[index][other] = world_.cut_until[other][index] = std::max(until, world_.cut_until[index][other]);
  }
}

void cluster::serve(node& which) {
  if (const auto due = which.loop->next_deadline(); due && *due <= world_.now) which.loop->request_turn();
  which.io->restart();
  serving_ = true;
  for (int turns = 0; which.io->poll_one() != 0; ++turns) require(turns < 10'000, "the loop spins");
  serving_ = false;
}

bool cluster::advance(time_point until) {
  for (;;) {
    std::optional<time_point> next;
    const auto consider = [&next](std::optional<time_point> when) {
      if (when && (!next || *when < *next)) next = when;
    };
    for (node& each : nodes_) {
      if (!each.io) continue;
      const bool frozen = each.host->frozen_until > world_.now;
      if (!frozen) serve(each);
      consider(frozen ? each.host->frozen_until : each.loop->next_deadline());
    }
    consider(world_.next_event());
    if (!next || *next > until) {
      world_.now = until;
      return next.has_value();
    }
    world_.now = std::max(world_.now, *next);
    if (world_.next_event() == world_.now) world_.run_next_event();
  }
}

void cluster::run(workload& work) {
  work_ = &work;
  if (world_.one_in(4)) secret_ = "shared";
  for (std::size_t index = 0; index < node_count; ++index) start(index);

  // Each run leaves some kinds of fault out, so that the others are not always hidden behind them.
  world_.faulty = !world_.flawless;
  world_.eagain_odds = world_.one_in(2) ? 3 + world_.below(40) : 0;
  world_.registration_failure_odds = world_.one_in(3) ? 2 + world_.below(10) : 0;
  const std::uint64_t fault_odds = world_.faulty && world_.one_in(2) ? 20 + world_.below(100) : 0;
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

  world_.flawless = false;
  for (std::size_t index = 0; index < node_count; ++index) work.on_stop(index);
  require(!advance(world_.now + 4 * peer_timeout), "something was still running at the end");
  require(pending_ == 0, "an operation never completed");
  work.audit();
  world_.check_frozen();
  for (node& each : nodes_) {
    const cofab::runtime_stats left = each.runtime->stats();
    require(left.sessions + left.operations_in_flight + left.receive_memory == 0, "a session was left at the end");
    // A slab of each size of frame.
    require(left.pinned_bytes <= 16 * (detail::protocol::small_frame_size + detail::protocol::medium_frame_size +
                                       detail::protocol::wide_frame_size),
            "memory was left pinned at the end");
    each.runtime.reset();
  }
  require(world_.open_links + world_.open_registrations == 0, "a link or a registration was left at the end");
}

}  // namespace simulation
