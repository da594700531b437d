#include "paths/rail_set.hpp"

#include "support/log.hpp"
#include "support/marks.hpp"

namespace cofab::detail {
namespace {

using protocol::role;
using namespace std::chrono_literals;

// A rail that was open may have broken for a stale key, which says nothing of its path.
constexpr duration longest_pause_after_use = 20ms;
constexpr duration longest_pause = 30s;

bool must_close(rail& next) {
  if (!next.route.has_carrier) {
    next.life.broke();
    next.why_broken = "the interface is down";
  }
  return next.severed() || next.life.now() == protocol::rail_life::state::broken || !next.pump();
}

}  // namespace

void rail_set::adopt(link_ptr<rail_link> accepted, protocol::attachment which, std::span<const std::byte> reply) {
  assert(side_ == role::acceptor && has_room());
  path& over = paths.of(*accepted);
  rails_.emplace_back(maker_.make_rail({std::move(accepted), over, side_, which}))->accept(reply);
}

rail* rail_set::find(std::uint64_t epoch) const noexcept {
  const auto found = std::ranges::find_if(rails_, [epoch](const auto& next) { return next->epoch == epoch; });
  return found == rails_.end() ? nullptr : found->get();
}

bool rail_set::any_open() const noexcept {
  return std::ranges::any_of(rails_, [](const auto& next) { return next->is_open(); });
}

// Records. One for a rail that is gone has crossed our notice.

void rail_set::on_record(const protocol::rail_open& record) {
  rail* const opened = find(record.epoch);
  if (!opened) return mark<"a rail is announced after it has closed">();
  opened->life.heard_announcement();
  opened->nics.theirs = record.nic;
  opened->on_announced(record);
  opened->route.needs_proof = opened->route.needs_proof && !opened->proves_path;
  if (side_ == role::dialler) ++host_.stats.rails_opened;
  host_.wake();
}

void rail_set::on_record(const protocol::rail_closed& record) {
  const auto ours = std::ranges::find(unconfirmed_, record.epoch, &closed_rail::epoch);
  if (ours != unconfirmed_.end()) mark<"both ends close a rail at once">();
  if (ours != unconfirmed_.end() && record.failed == 0) ours->why_broken.clear();
  if (rail* const closed = find(record.epoch)) {
    if (record.failed != 0 && !closed->severed()) note_loss(closed->route, "the peer lost it", longest_pause_after_use);
    remove(*closed);
  }
  host_.frames.write(protocol::rail_fenced{record.epoch});
  host_.wake();
}

void rail_set::on_record(const protocol::rail_fenced& record) {
  const auto ours = std::ranges::find(unconfirmed_, record.number, &closed_rail::epoch);
  if (ours == unconfirmed_.end()) protocol::refuse("it confirmed the end of a rail out of turn");
  if (!ours->why_broken.empty()) note_loss(*ours->route, ours->why_broken, longest_pause_after_use);
  unconfirmed_.erase(ours);
  host_.wake();
}

void rail_set::on_record(const protocol::rails_wanted& record) {
  theirs_wanted_ = record.number != 0;
  host_.wake();
}

void rail_set::on_record(const protocol::rail_port& record) {
  paths.move_to_port(static_cast<std::uint16_t>(record.number));
  host_.wake();
}

// Closing

std::unique_ptr<rail> rail_set::remove(rail& which) noexcept {
  const auto place = std::ranges::find_if(rails_, [&which](const auto& next) { return next.get() == &which; });
  std::unique_ptr<rail> taken = std::move(*place);
  rails_.erase(place);
  return taken;
}

// Every link is closed, and every notice written, before any job hears of it.
void rail_set::close_where(const std::function<bool(rail&)>& doomed) {
  if (rails_.empty()) return;
  const access_gate::pass touching(host_.owner.gate);  // Now, since `sever` would miss those that are taken aside.
  rail_list closed;
  for (std::size_t index = rails_.size(); index-- > 0;) {
    if (!doomed(*rails_[index])) continue;
    rail& next = *closed.emplace_back(remove(*rails_[index]));
    next.close_link();
    unconfirmed_.push_back({next.epoch, &next.route, next.why_broken});
    const bool failed = next.life.now() == protocol::rail_life::state::broken;
    host_.frames.write(protocol::rail_closed{next.epoch, failed ? std::uint8_t{1} : std::uint8_t{0}});
  }
  if (!closed.empty()) host_.wake();
}

void rail_set::close_all() {
  close_where([](const rail&) { return true; });
}

void rail_set::sever() noexcept {
  for (const auto& next : rails_) {
    if (next->life.announced()) next->sever();
  }
}

void rail_set::retire() {
  retired_ = true;
  for (const auto& next : attempts_) --next->route.rails;
  attempts_.clear();
  close_all();
}

void rail_set::end() noexcept {
  const access_gate::pass touching(host_.owner.gate);
  limit_ = 0;
  attempts_.clear();
  for (timer* const next : std::initializer_list<timer*>{&check_, &patience_, &redial_}) next->stop();
  paths.close();
  const rail_list closed = std::exchange(rails_, {});
  for (const auto& next : closed) next->close_link();
}

void rail_set::note_loss(path& route, std::string_view reason, duration most_pause) {
  ++host_.stats.rails_lost;
  paths.note_failure(route, reason, most_pause);
}

// Silence is counted in checks, so that a stall of our own loop is not blamed on a path.
void rail_set::close_stalled(unsigned most_quiet_checks) {
  close_where([&](rail& next) {
    if (next.count_quiet_check() <= most_quiet_checks) return false;
    // Jobs fall back to frames after losing parts. This rail took none, and its successor might take none either.
    if (next.is_open() && !next.holds_transfers()) {
      mark<"an open rail refuses every post">();
      waited_ = std::max(waited_, wait::too_long);
    }
    if (next.is_open()) ++recent_stalls_;
    note_loss(next.route, "it fell silent", longest_pause);
    next.life.broke();
    return true;
  });
}

// The patience grows with each stall, so that a path which is only slow is not given up for ever.
void rail_set::on_check() {
  host_.attempt([this] { close_stalled(std::max(4U, host_.checks_for_resend()) << std::min(recent_stalls_ / 2, 4U)); });
  if (in_use() && !rails_.empty()) check_.expire_after(host_.probe_interval());
}

// Opening

void rail_set::pump(bool waiting) {
  if (!allowed() || retired_) return;
  close_where(must_close);
  waiting_ = waiting;
  if (waiting) want(used_since_tick_ = true);
  if (side_ == role::dialler) dial();
  for (const auto& next : rails_) {
    if (!next->life.take_announcement()) continue;
    try {
      host_.frames.write(next->announcement());
    } catch (const error& failure) {
      mark<"a rail cannot be announced">();
      next->lose(failure.what());
      continue;
    }
    if (side_ == role::acceptor) ++host_.stats.rails_opened;
  }

  // The wait before falling back to frames does not run while a close is unconfirmed, as frames are then stuck too.
  if (any_open()) waited_ = wait::brief;
  if (any_open() || !unconfirmed_.empty()) {
    patience_.stop();
  } else if (waiting && waited_ != wait::hopeless && !patience_.pending()) {
    patience_.expire_after(waited_ == wait::brief ? duration(host_.config.connect_timeout) / 20
                                                  : duration(host_.config.peer_timeout));
  }
  if (host_.terms().several_paths && in_use() && !rails_.empty() && !check_.pending())
    check_.expire_after(host_.probe_interval());
}

void rail_set::on_patience_over() {
  waited_ = waited_ == wait::brief ? wait::too_long : wait::hopeless;
  host_.wake();
}

void rail_set::want(bool wanted) {
  if (std::exchange(ours_wanted_, wanted) != wanted && side_ == role::acceptor)
    host_.frames.write(protocol::rails_wanted{wanted ? 1U : 0U});
}

// Where RMA is one-sided there are always rails, as it must work while the peer's loop is stopped. None is dialled
// while a close is unconfirmed: the peer may be frozen, and our requests would only pile up there.
void rail_set::dial() {
  if ((in_use() || !host_.terms().traits->target_moves_data) && unconfirmed_.empty()) {
    time_point later = time_point::max();
    while (path* const next = rails_.size() + attempts_.size() < limit_ ? paths.next_for_rail(later) : nullptr) {
      using enum protocol::attachment::use;
      duration limit = host_.config.connect_timeout;
      // Another path may be waiting for this one's place.
      if (host_.terms().several_paths) limit = std::min(limit, host_.probe_interval() * (5 + next->recent_failures));
      attempts_.push_back(paths.dial(*next, next->needs_proof ? proving_rail : rail, limit));
      ++next->rails;
    }
    if (later != time_point::max()) redial_.expire_at(later);
  }
  finish_attempts();
}

void rail_set::finish_attempts() {
  std::erase_if(attempts_, [this](const std::unique_ptr<dial_attempt>& next) {
    if (!next->over()) return false;
    --next->route.rails;
    if (link_ptr<rail_link> made = next->take<rail_link>()) {
      rails_.emplace_back(maker_.make_rail({std::move(made), next->route, side_, next->which}))->pump();
    } else {
      paths.note_failure(next->route, next->failure(), longest_pause);
      redial_.expire_after({});
    }
    return true;
  });
}

void rail_set::tick() {
  if (!allowed()) return;
  for (const auto& next : rails_) next->tick();
  paths.tick();
  recent_stalls_ /= 2;
  // Later than the session would end if the peer itself were silent.
  if (!check_.pending()) close_stalled(static_cast<unsigned>(host_.config.peer_timeout / host_.terms().heartbeat) + 2);
  if (!std::exchange(used_since_tick_, waiting_)) want(false);
  if (side_ == role::dialler && !in_use() && host_.terms().traits->target_moves_data) close_all();
}

std::vector<rail_status> rail_set::status() const {
  using enum rail_status::state_type;
  std::vector<rail_status> found;
  for (const path& next : paths.all()) {
    const bool is_down = !next.has_carrier || next.recent_failures != 0;
    rail_status& entry = found.emplace_back(rail_status{
        next.local.host(), next.remote.host(),
        next.refused      ? refused
        : is_down         ? failed
        : next.rails != 0 ? connecting
                          : idle,
        next.bytes, next.failures, next.has_carrier || next.refused ? next.reason : "the interface is down"});
    std::uint32_t nic = host_.terms().rail_nic;
    for (const auto& on_it : rails_) {
      if (&on_it->route != &next) continue;
      entry.bytes += on_it->bytes_moved();
      nic = on_it->nics.ours;
      if (on_it->is_open()) entry.state = open;
    }
    entry.gpus = host_.memory->gpus().of_nic(nic);
  }
  return found;
}

}  // namespace cofab::detail
