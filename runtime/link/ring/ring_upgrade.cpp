#include "link/ring/ring_upgrade.hpp"

#include "link/ring/ring_link.hpp"
#include "support/log.hpp"

namespace cofab::detail {

namespace feature = protocol::feature;

ring_upgrade::ring_upgrade(loop& owner, const settings& config, registry& memory, const socket_address& peer,
                           protocol::hello_tail& ours) noexcept
    : owner_(owner), config_(config), memory_(memory), peer_(peer), ours_(ours) {
  if (config.ring_only()) ours.features |= feature::ring_only;
}

// A NIC's atomics and those of a ring's owner would not exclude each other.
void ring_upgrade::attempt(auto step) {
  try {
    if (config_.same_host && !memory_.native_atomics()) step();
  } catch (const error& failure) {
    failure_ = failure.code();
    log(log_level::info, "no shared memory with {}: {}", peer_.text(), failure.what());
  }
}

void ring_upgrade::invite() {
  attempt([this] {
    ours_.invitation = invitation_.emplace().terms();
    ours_.features |= feature::ring;
  });
}

link_ptr<frame_link> ring_upgrade::answer(const protocol::hello_tail& theirs) {
  link_ptr<frame_link> ring;
  attempt([&] {
    unique_fd socket = theirs.has(feature::ring) ? call_neighbour(theirs.invitation) : unique_fd();
    if (!socket) return;
    const int to_neighbour = socket.get();
    const unique_fd file = ring_memory::create_file();
    link_ptr<frame_link> made =
        make_link<ring_link>(owner_, config_.spin, std::move(socket), file, protocol::role::acceptor, memory_, peer_);
    pass_ring(to_neighbour, file, theirs.invitation);
    ring = std::move(made);
  });
  ours_.features |= ring ? feature::ring : failure_ ? feature::ring_busy : 0;
  return ring;
}

link_ptr<frame_link> ring_upgrade::collect(const protocol::hello_tail& theirs) {
  link_ptr<frame_link> ring;
  attempt([&] {
    if (!invitation_ || !theirs.has(feature::ring)) return;
    passed_ring passed = invitation_->collect();
    ring = make_link<ring_link>(owner_, config_.spin, std::move(passed.socket), passed.file, protocol::role::dialler,
                                memory_, peer_);
  });
  invitation_.reset();
  if (ring || !(config_.ring_only() || theirs.has(feature::ring_only))) return ring;
  if (failure_) throw error(failure_, "shared memory could not be set up");
  if (theirs.has(feature::ring_busy)) raise(errc::peer_busy, "the peer could not set up shared memory");
  raise(errc::incompatible_peer, "the provider shm reaches only peers on this host that have same_host on");
}

}  // namespace cofab::detail
