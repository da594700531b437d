#include "simulation/simulated_link.hpp"

#include <atomic>
#include <cstring>

#include <cofab/error.hpp>

namespace simulation {
namespace {

namespace detail = cofab::detail;
using detail::link_events;
using detail::rma_post;
using bytes = std::vector<std::byte>;

/// One end of a connection. It outlives its link, as packets on the wire do.
struct endpoint : std::enable_shared_from_this<endpoint> {
  using step = std::function<void(endpoint&)>;

  endpoint(std::shared_ptr<machine> on, std::size_t other, std::uint16_t id)
      : home(std::move(on)), peer_index(other), number(id) {}

  /// Does something at this end, in order, when the NIC gets to it.
  void transmit(step work) { enqueue(&endpoint::outgoing, std::move(work)); }

  /// Does something at the other end, in order, once it has crossed the network.
  void to_peer(step work) const {
    if (const auto other = peer.lock()) other->enqueue(&endpoint::incoming, std::move(work));
  }

  void enqueue(std::deque<step> endpoint::* queue, step work) {
    if (dead) return;
    (this->*queue).push_back(std::move(work));
    if ((this->*queue).size() == 1) advance_at(current().now, queue);
  }

  void advance_at(time_point when, std::deque<step> endpoint::* queue) {
    current().at(when + current().latency(), [self = shared_from_this(), queue] {
      if (self->dead) return;
      const world& w = current();
      const time_point held = std::max(w.cut_until[self->home->index][self->peer_index],
                                       w.traits.needs_target_cpu ? self->home->frozen_until : time_point());
      if (held > w.now) return self->advance_at(held, queue);
      std::deque<step>& steps = (*self).*queue;
      steps.front()(*self);
      steps.pop_front();
      if (!steps.empty()) self->advance_at(w.now, queue);
    });
  }

  void report(std::function<void(link_events&)> event, bool shows_life = false) {
    home->report([self = shared_from_this(), event = std::move(event), shows_life] {
      if (shows_life) self->last_heard = current().now;
      if (self->events) event(*self->events);
    });
  }

  /// Completions of posts come late, and overtake each other.
  void complete(void (link_events::*event)(unsigned), unsigned slot, bool shows_life) {
    current().after(current().latency(), [self = shared_from_this(), event, slot, shows_life] {
      if (self->dead) return;
      self->report([event, slot](link_events& to) { (to.*event)(slot); },
                   shows_life && current().traits.needs_target_cpu);
    });
  }

  void collapse() {
    dead = true;
    report([](link_events& to) { to.on_broken(cofab::errc::peer_lost, "the connection ended"); });
  }

  /// What a NIC does about a bad key.
  void refuse_access() {
    to_peer(&endpoint::collapse);
    collapse();
  }

  std::shared_ptr<machine> home;
  std::size_t peer_index;
  std::uint16_t number;
  std::weak_ptr<endpoint> peer;
  link_events* events = nullptr;
  bool dead = false;
  std::deque<step> outgoing;
  std::deque<step> incoming;
  std::deque<std::pair<local_span, unsigned>> receives;
  time_point last_heard = current().now;
};

detail::socket_address address_of(const endpoint& end) {
  return *detail::numeric_address(detail::split_address(machine::address_of(end.peer_index, end.number)));
}

void deliver_frame(endpoint& to, const bytes& frame) {
  require(!to.receives.empty(), "credits were not conserved: a frame met no posted receive");
  const auto [buffer, slot] = to.receives.front();
  to.receives.pop_front();
  require(frame.size() <= buffer.size, "a frame was larger than its receive");
  to.home->use(buffer, &detail::usage::receive);
  std::memcpy(buffer.data, frame.data(), frame.size());
  to.report([which = slot, size = frame.size()](link_events& events) { events.on_received(which, size); }, true);
}

/// A post, cut where its spans end and at random.
struct transfer {
  struct fragment {
    local_span local;
    remote_span remote;
    std::span<std::byte> target;  // As the target resolved it when the post began.
  };

  explicit transfer(const rma_post& post) : slot(post.slot) {
    rma_post left = post;
    for (std::size_t here = 0, there = 0; here < left.local_count;) {
      require(there < left.remote_count, "a post's two sides differ in size");
      local_span& local = left.local[here];
      remote_span& remote = left.remote[there];
      std::size_t size = std::min(local.size, remote.size);
      if (size > 1 && current().one_in(3)) size = 1 + current().below(size - 1);
      parts.push_back({{local.data, size, local.descriptor}, {remote.address, size, remote.key}, {}});
      local.data += size;
      remote.address += size;
      here += (local.size -= size) == 0 ? 1 : 0;
      there += (remote.size -= size) == 0 ? 1 : 0;
    }
  }

  /// Where revocation needs a fence, keys are checked once, at the start, and the rest of the post goes on regardless.
  bool admit(endpoint& target, std::size_t index, bool writing) {
    const bool once = current().traits.revocation_needs_fence;
    if (once && index != 0) return true;
    for (fragment& part : std::span(parts).subspan(index, once ? parts.size() : 1)) {
      const auto memory = target.home->resolve(part.remote, writing);
      if (!memory) target.refuse_access();
      if (!memory) return false;
      part.target = *memory;
    }
    return true;
  }

  std::vector<fragment> parts;
  unsigned slot;
};

void write_fragment(endpoint& from, const std::shared_ptr<transfer>& post, std::size_t index) {
  const local_span& source = post->parts[index].local;
  from.home->use(source, nullptr);
  const bool reports = index + 1 == post->parts.size() && post->slot != rma_post::silent;
  const bool falsely = current().traits.write_needs_fence;
  if (reports && falsely) from.complete(&link_events::on_transferred, post->slot, false);
  from.to_peer([=, data = bytes(source.data, source.data + source.size)](endpoint& target) {
    if (!post->admit(target, index, true)) return;
    current().touch(post->parts[index].target, true);
    std::memcpy(post->parts[index].target.data(), data.data(), data.size());
    if (!reports || falsely) return;
    target.transmit([post](endpoint& self) {
      self.to_peer([post](endpoint& origin) { origin.complete(&link_events::on_transferred, post->slot, true); });
    });
  });
}

void reply_fragment(endpoint& target, const std::shared_ptr<transfer>& post, std::size_t index) {
  if (!current().traits.revocation_needs_fence && !post->admit(target, index, false)) return;
  const std::span<std::byte> source = post->parts[index].target;
  current().touch(source, true);
  target.to_peer([=, data = bytes(source.begin(), source.end())](endpoint& origin) {
    origin.home->use(post->parts[index].local, &detail::usage::read_sink);
    std::memcpy(post->parts[index].local.data, data.data(), data.size());
    if (index + 1 == post->parts.size()) origin.complete(&link_events::on_transferred, post->slot, true);
  });
}

void start_transfer(endpoint& from, const std::shared_ptr<transfer>& post, bool reading) {
  const auto each_fragment = [post](endpoint& end, auto move) {
    for (std::size_t index = 0; index < post->parts.size(); ++index)
      end.transmit([=](endpoint& self) { move(self, post, index); });
  };
  if (!reading) return each_fragment(from, &write_fragment);
  from.transmit([=](endpoint& self) {
    self.to_peer([=](endpoint& target) {
      if (post->admit(target, 0, false)) each_fragment(target, &reply_fragment);
    });
  });
}

void apply_atomic(endpoint& target, const detail::atomic_post& post, std::array<std::uint64_t, 2> operands) {
  const auto memory = target.home->resolve(post.target, true);
  if (!memory) return target.refuse_access();
  current().touch(*memory, true);
  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(memory->data()));
  const std::uint64_t before = word;
  word = !post.compare ? before + operands[0] : before == operands[1] ? operands[0] : before;
  target.to_peer([=](endpoint& origin) {
    origin.home->use(post.words, &detail::usage::receive);
    std::memcpy(post.words.data + 16, &before, sizeof before);
    origin.complete(&link_events::on_transferred, post.slot, true);
  });
}

class request final : public detail::connection_request {
 public:
  request(std::shared_ptr<endpoint> ours, bytes data) : end(std::move(ours)), data_(std::move(data)) {}
  ~request() override { request::reject({}); }

  [[nodiscard]] std::span<const std::byte> data() const noexcept override { return data_; }
  [[nodiscard]] detail::socket_address peer() const noexcept override { return address_of(*end); }
  void reject(std::span<const std::byte> data) noexcept override {
    if (!end) return;
    std::exchange(end, nullptr)->to_peer([reply = bytes(data.begin(), data.end())](endpoint& client) {
      client.report([reply](link_events& to) { to.on_rejected(reply); });
    });
  }

  std::shared_ptr<endpoint> end;

 private:
  bytes data_;
};

class simulated_link final : public detail::link {
 public:
  simulated_link(std::shared_ptr<endpoint> end, std::optional<std::uint16_t> port_to_dial)
      : end_(std::move(end)), port_(port_to_dial) {
    ++current().open_links;
  }

  ~simulated_link() override {
    world& w = current();
    require(w.now <= std::max(end_->last_heard, end_->home->frozen_until) + peer_timeout + peer_timeout / 4,
            "a session outlived its silent peer by more than peer_timeout and a heartbeat");
    --w.open_links;
    end_->events = nullptr;
    end_->dead = true;  // What has not left is dropped without a word.
    const auto other = end_->peer.lock();
    if (!other || end_->home->vanished) return;
    if (w.one_in(3) && w.cut_until[end_->home->index][end_->peer_index] <= w.now) {
      if (!other->dead) other->collapse();  // A reset, which destroys what is on its way.
    } else {
      end_->to_peer(&endpoint::collapse);
    }
  }

  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] detail::socket_address peer() const noexcept override { return address_of(*end_); }
  void stay_awake() noexcept override {}

  void start(std::span<const std::byte> given) override {
    const bytes data(given.begin(), given.end());
    end_->events = events_;
    if (end_->dead) return end_->collapse();
    if (port_) return end_->transmit([data, port = *port_](endpoint& client) { knock(client, port, data); });
    end_->to_peer([data](endpoint& client) { client.report([data](link_events& to) { to.on_connected(data); }); });
    // The client's first frame can be reported before this is.
    current().after(4 * current().latency(),
                    [end = end_] { end->report([](link_events& to) { to.on_connected({}); }); });
  }

  bool post_receive(local_span frame, unsigned slot, bool /*more*/) override {
    if (refuses()) return false;
    end_->receives.emplace_back(frame, slot);
    return true;
  }

  bool post_send(local_span frame, unsigned slot) override {
    if (refuses()) return false;
    end_->transmit([frame, slot](endpoint& self) {
      self.home->use(frame, nullptr);
      self.to_peer([data = bytes(frame.data, frame.data + frame.size)](endpoint& to) { deliver_frame(to, data); });
      self.complete(&link_events::on_sent, slot, false);
    });
    return true;
  }

  bool inject(std::span<const std::byte> frame) override {
    require(frame.size() <= current().traits.inject_size, "an injected frame was too long");
    if (refuses()) return false;
    end_->transmit([data = bytes(frame.begin(), frame.end())](endpoint& self) {
      self.to_peer([data](endpoint& to) { deliver_frame(to, data); });
    });
    return true;
  }

  bool post_rma(const rma_post& post) override {
    const detail::domain_traits& limits = current().traits;
    require(post.local_count <= limits.local_spans && post.remote_count <= limits.remote_spans &&
                (limits.ordered || post.slot != rma_post::silent),
            "a post exceeded the provider's limits");
    if (refuses()) return false;
    auto begin = [end = end_, cut = std::make_shared<transfer>(post), reading = post.reading] {
      start_transfer(*end, cut, reading);
    };
    limits.ordered ? begin() : current().after(8 * current().latency(), begin);
    return true;
  }

  bool post_atomic(const detail::atomic_post& post) override {
    if (refuses()) return false;
    end_->transmit([post](endpoint& self) {
      std::array<std::uint64_t, 2> operands{};
      std::memcpy(operands.data(), post.words.data, sizeof operands);
      self.to_peer([=](endpoint& target) { apply_atomic(target, post, operands); });
    });
    return true;
  }

 private:
  static void knock(endpoint& client, std::uint16_t port, const bytes& data) {
    const auto server = machine::numbered(client.peer_index);
    if (!server) return;
    const auto end = std::make_shared<endpoint>(server, client.home->index, client.number);
    end->peer = client.weak_from_this();
    client.peer = end;
    server->report([end, port, data] {
      auto asking = std::make_unique<request>(end, data);
      end->last_heard = current().now;
      if (const auto found = end->home->listeners.find(port); found != end->home->listeners.end())
        found->second(std::move(asking));
    });
  }

  bool refuses() {
    world& w = current();
    if (w.faulty && w.one_in(w.eagain_odds))
      refuse_until_ = w.one_in(300) ? time_point::max() : w.now + w.up_to(duration(5ms));
    return w.now <= refuse_until_;
  }

  std::shared_ptr<endpoint> end_;
  std::optional<std::uint16_t> port_;
  time_point refuse_until_;
};

}  // namespace

std::unique_ptr<detail::link> dial_link(std::shared_ptr<machine> from, std::size_t node, std::uint16_t port) {
  return std::make_unique<simulated_link>(std::make_shared<endpoint>(std::move(from), node, ++current().connections),
                                          port);
}

std::unique_ptr<detail::link> accept_link(std::unique_ptr<detail::connection_request> incoming) {
  return std::make_unique<simulated_link>(std::exchange(static_cast<request&>(*incoming).end, nullptr), std::nullopt);
}

}  // namespace simulation
