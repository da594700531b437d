// What both kinds of simulated link stand on: connecting, closing, and a network that is slow and gets cut.
#pragma once

#include <cofab/error.hpp>

#include "simulation/machine.hpp"

namespace simulation {

namespace detail = cofab::detail;
using detail::queue_pair_events;
using bytes = std::vector<std::byte>;

/// One end of a connection. It outlives its link, as packets on the wire do.
struct endpoint : std::enable_shared_from_this<endpoint> {
  struct step {
    std::function<void(endpoint&)> work;
    std::size_t size = 0;
    time_point not_before{};
  };

  endpoint(std::shared_ptr<machine> on, std::size_t other, std::size_t over, std::uint16_t id)
      : home(std::move(on)), peer_index(other), path(over), number(id) {}

  [[nodiscard]] std::uint32_t nic() const noexcept { return home->nic_of(path); }

  /// Does something at this end, in order, when the NIC gets to it.
  void transmit(std::function<void(endpoint&)> work) { enqueue(&endpoint::outgoing, {std::move(work)}); }

  /// Does something at the other end, in order, once `size` bytes have crossed the network.
  void to_peer(std::function<void(endpoint&)> work, std::size_t size = 0) const {
    const time_point arrival = current().now + current().fixed_crossing.value_or(duration());
    if (const auto other = peer.lock()) other->enqueue(&endpoint::incoming, {std::move(work), size, arrival});
  }

  void enqueue(std::deque<step> endpoint::* queue, step work) {
    if (dead) return;
    (this->*queue).push_back(std::move(work));
    if ((this->*queue).size() == 1) advance_at(current().now, queue);
  }

  void advance_at(time_point when, std::deque<step> endpoint::* queue) {
    current().at(when + current().latency(), [self = shared_from_this(), queue] {
      const world& w = current();
      if (w.traits.target_moves_data && self->home->frozen_until <= w.now) self->home->let_loop_obey();
      if (self->dead) return;
      std::deque<step>& steps = (*self).*queue;
      const time_point held = std::max(queue == &endpoint::incoming ? self->arrival_of(steps.front()) : time_point(),
                                       w.traits.target_moves_data ? self->home->frozen_until : time_point());
      if (held > w.now) return self->advance_at(held, queue);
      steps.front().work(*self);
      steps.pop_front();
      if (!steps.empty()) self->advance_at(w.now, queue);
    });
  }

  // A cut holds what has already left, so closing the sender's end does not take it back.
  [[nodiscard]] time_point arrival_of(const step& next) const {
    const auto until = [this](const auto& faults) { return faults[path][peer_index][home->index]; };
    const bool is_large = next.size > largest_on_narrow_path;
    return std::max(
        {next.not_before, until(current().cut_until), is_large ? until(current().narrow_until) : time_point()});
  }

  void report(std::function<void(queue_pair_events&)> event, bool shows_life = false) {
    home->report([self = shared_from_this(), event = std::move(event), shows_life] {
      if (shows_life) self->last_heard = current().now;
      if (self->events) event(*self->events);
    });
  }

  /// Completions of posts come late, and overtake each other.
  void complete(void (queue_pair_events::*event)(unsigned), unsigned slot) {
    current().after(current().latency(), [self = shared_from_this(), event, slot] {
      if (self->dead) return;
      self->report([event, slot](queue_pair_events& to) { (to.*event)(slot); });
    });
  }

  void collapse() {
    dead = true;
    report([](queue_pair_events& to) { to.on_broken(cofab::errc::peer_lost, "the connection ended"); });
  }

  /// What a NIC does when its retries run out. The peer is not told, and what has left may still arrive.
  void give_up() {
    dead = true;
    report([](queue_pair_events& to) { to.on_broken(cofab::errc::unreachable, "the path failed"); });
  }

  /// What a NIC does about a bad key.
  void refuse_access() {
    to_peer(&endpoint::collapse);
    collapse();
  }

  std::shared_ptr<machine> home;
  std::size_t peer_index;
  std::size_t path;
  std::uint16_t number;
  bool is_attachment = false;
  std::weak_ptr<endpoint> peer;
  queue_pair_events* events = nullptr;
  bool dead = false;
  bool refuses_all = false;
  std::deque<step> outgoing;
  std::deque<step> incoming;
  std::deque<std::pair<local_span, unsigned>> receives;
  time_point last_heard = current().now;
};

/// A link's hold on its end. Destroying it closes that. A peer's port is a number that both ends share.
class connection {
 public:
  /// Dials, and accepts.
  connection(std::shared_ptr<machine> from, const detail::socket_address& to);
  explicit connection(std::unique_ptr<detail::connection_request> incoming);
  connection(const connection&) = delete;
  connection& operator=(const connection&) = delete;
  ~connection();

  [[nodiscard]] detail::socket_address peer() const;
  [[nodiscard]] detail::socket_address local() const { return machine::socket_of(end->home->index, end->path, 0); }
  void start(queue_pair_events& events, std::span<const std::byte> given) const;
  /// Whether a post gets EAGAIN, as all do until `refuse_until`.
  bool refuses();

  const std::shared_ptr<endpoint> end;
  time_point refuse_until;

 private:
  std::optional<std::uint16_t> port_;
};

/// The domain that a request has come in on.
std::uint32_t nic_of(const detail::connection_request& incoming);

}  // namespace simulation
