#include "paths/path_table.hpp"

#include "support/log.hpp"

namespace cofab::detail {

void path_table::learn(transport& links, const frame_link& first, const socket_address& dialled,
                       const protocol::hello_tail& theirs, const std::optional<protocol::secret_key>& key) {
  links_ = &links;
  handshake_.emplace(theirs.token, key);
  paths_.push_back({.local = first.local().with_port(0), .remote = dialled, .routed = true, .has_worked = true});
  if (theirs.hosts.empty()) return;
  std::vector<socket_address> offered;
  offered.reserve(theirs.hosts.size());
  for (const protocol::host_bytes& host : theirs.hosts)
    offered.push_back(socket_address::from_bytes(host).with_port(theirs.port));
  std::vector<nic_address> all = links.addresses();
  std::erase_if(all, [this](const nic_address& next) { return !host_.could_use(next.nic); });
  const std::vector<path> others =
      pair_up(paths_.front(), one_for_each_interface(all, first.local()), offered, !host_.config.nics.empty());
  paths_.insert(paths_.end(), others.begin(), others.end());
}

path& path_table::of(const link& attached) {
  const socket_address local = attached.local();
  const socket_address remote = attached.peer();
  const auto found = std::ranges::find_if(
      paths_, [&](const path& known) { return known.local.same_host(local) && known.remote.same_host(remote); });
  if (found != paths_.end()) return *found;
  if (paths_.size() > protocol::most_rails * protocol::most_rails) return paths_.back();  // It stands for all the rest.
  return paths_.emplace_back(path{.local = local.unmapped(), .remote = remote.unmapped()});
}

// Without it, a path that is down is found by its silence.
void path_table::watch_carriers(transport& links) {
  try {
    watch_ = links.watch_interfaces();
    if (watch_) watch_->add(*this);
  } catch (const error& failure) {
    log(log_level::debug, "{}", failure.what());
  }
}

void path_table::on_interfaces(std::span<const interface_address> now) noexcept {
  for (path& next : paths_) {
    const bool had_carrier = next.has_carrier;
    next.has_carrier = std::ranges::any_of(
        now, [&next](const interface_address& own) { return own.has_carrier && own.address.same_host(next.local); });
    if (next.has_carrier == had_carrier) continue;
    next.not_before = {};
    host_.wake();
  }
}

void path_table::move_to_port(std::uint16_t port) noexcept {
  for (path& next : paths_) {
    next.remote = next.remote.with_port(port);
    next.not_before = {};
  }
}

void path_table::close() noexcept {
  unlink();
  watch_.reset();
}

std::size_t path_table::usable() const noexcept {
  return static_cast<std::size_t>(std::ranges::count(paths_, false, &path::refused));
}

path* path_table::next_for_rail(time_point& later) noexcept {
  path* best = nullptr;
  int most_gained = 0;
  for (path& next : paths_) {
    if (next.refused || !next.has_carrier || next.rails != 0) continue;
    const auto unused = [&](socket_address path::* end) {
      return std::ranges::none_of(
          paths_, [&](const path& other) { return other.rails != 0 && (other.*end).same_host(next.*end); });
    };
    const int gained = int{unused(&path::local)} + int{unused(&path::remote)};
    if (gained != 0 && next.not_before > host_.owner.recently()) {
      later = std::min(later, next.not_before);
    } else if (gained > most_gained ||
               (best && gained == most_gained && next.recent_failures < best->recent_failures)) {
      most_gained = gained;
      best = &next;
    }
  }
  return best;
}

path* path_table::next_for_frames(path& current) noexcept {
  const auto unusable = [](const path& next) { return next.refused || !next.has_carrier; };
  current.had_turn = true;
  if (std::ranges::all_of(paths_, [&](const path& next) { return unusable(next) || next.had_turn; })) {
    for (path& next : paths_) next.had_turn = false;
  }
  const auto rank = [&](const path& next) {
    return std::tuple(unusable(next), next.tries_for_frames, next.had_turn, &next == &current, next.recent_failures);
  };
  path& best = *std::ranges::min_element(paths_, {}, rank);
  return unusable(best) ? nullptr : &best;
}

void path_table::forget_tries_for_frames() noexcept {
  for (path& next : paths_) {
    next.tries_for_frames = 0;
    next.refused_frames = false;
  }
}

bool path_table::peer_refuses_frames() const noexcept {
  const auto settled = [](const path& next) {
    return next.refused || !next.has_carrier || (next.has_worked ? next.refused_frames : next.tries_for_frames != 0);
  };
  return std::ranges::all_of(paths_, settled) &&
         std::ranges::any_of(paths_, [](const path& next) { return next.has_worked && next.refused_frames; });
}

std::unique_ptr<dial_attempt> path_table::dial(path& over, protocol::attachment::use purpose, duration limit) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only the dialler dials
  return std::make_unique<dial_attempt>(host_, *links_, *handshake_, over, protocol::attachment{++last_epoch_, purpose},
                                        limit);
}

void path_table::note_failure(path& failed, std::string_view reason, duration longest_pause) const {
  constexpr unsigned most_doublings = 16;
  log(log_level::debug, "the path from {} to {} failed: {}", failed.local.host(), failed.remote, reason);
  ++failed.failures;
  failed.reason = reason;
  failed.needs_proof = host_.terms().several_paths;  // With one path, nothing is gained by keeping off it.
  failed.recent_failures = std::min(failed.recent_failures + 1, most_doublings);
  const duration pause = std::chrono::milliseconds((1U << failed.recent_failures) - 2);
  failed.not_before = host_.owner.now() + std::min(pause, longest_pause);
}

void path_table::tick() noexcept {
  for (path& next : paths_) {
    if (next.rails != 0 && next.not_before + host_.terms().heartbeat < host_.owner.recently())
      next.recent_failures /= 2;
  }
}

}  // namespace cofab::detail
