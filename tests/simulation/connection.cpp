#include "simulation/connection.hpp"

#include "protocol/attachment.hpp"

namespace simulation {
namespace {

detail::socket_address address_of(const endpoint& end) {
  return machine::socket_of(end.peer_index, end.path, end.number);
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
      client.report([reply](queue_pair_events& to) { to.on_rejected(reply); });
    });
  }

  std::shared_ptr<endpoint> end;

 private:
  bytes data_;
};

void knock(endpoint& client, std::uint16_t port, const bytes& data) {
  const auto server = machine::numbered(client.peer_index);
  if (!server) return;
  const auto end = std::make_shared<endpoint>(server, client.home->index, client.path, client.number);
  current().endpoints.push_back(end);
  end->is_attachment = client.is_attachment;
  end->peer = client.weak_from_this();
  client.peer = end;
  server->report([end, port, data] {
    auto asking = std::make_unique<request>(end, data);
    end->last_heard = current().now;
    if (const auto found = end->home->listeners.find(port); found != end->home->listeners.end())
      found->second(std::move(asking));
  });
}

}  // namespace

std::uint32_t nic_of(const detail::connection_request& incoming) {
  return static_cast<const request&>(incoming).end->nic();
}

connection::connection(std::shared_ptr<machine> from, const detail::socket_address& to)
    : end(std::make_shared<endpoint>(std::move(from), std::to_integer<std::size_t>(to.host_bytes()[15]) - 1,
                                     std::to_integer<std::size_t>(to.host_bytes()[14]), ++current().connections)),
      port_(to.port()) {
  current().endpoints.push_back(end);
  ++current().open_links;
}

connection::connection(std::unique_ptr<detail::connection_request> incoming)
    : end(std::exchange(static_cast<request&>(*incoming).end, nullptr)) {
  ++current().open_links;
}

connection::~connection() {
  world& w = current();
  require(end->is_attachment ||
              w.now <= std::max(end->last_heard, end->home->frozen_until) + peer_timeout + peer_timeout / 4,
          "a session outlived its silent peer by more than peer_timeout and a heartbeat");
  --w.open_links;
  end->home->place_writes(end.get());
  end->events = nullptr;
  end->dead = true;  // What has not left is dropped without a word.
  const auto other = end->peer.lock();
  if (!other || end->home->vanished) return;
  if (w.one_in(3) && w.cut_until[end->path][end->home->index][end->peer_index] <= w.now) {
    if (!other->dead) other->collapse();  // A reset, which destroys what is on its way.
  } else {
    end->to_peer(&endpoint::collapse);
  }
}

detail::socket_address connection::peer() const { return address_of(*end); }

void connection::start(queue_pair_events& events, std::span<const std::byte> given) const {
  const bytes data(given.begin(), given.end());
  end->events = &events;
  if (port_) end->is_attachment = detail::protocol::attach_handshake::session_named(data).has_value();
  if (end->dead) return end->collapse();
  if (port_) return end->transmit([data, port = *port_](endpoint& client) { knock(client, port, data); });
  end->to_peer([data](endpoint& client) { client.report([data](queue_pair_events& to) { to.on_connected(data); }); });
  // The client's first frame can be reported before this is.
  current().after(4 * current().latency(),
                  [self = end] { self->report([](queue_pair_events& to) { to.on_connected({}); }); });
}

bool connection::refuses() {
  world& w = current();
  if (w.one_in(w.eagain_odds))  // For a while, that is no fault.
    refuse_until = w.faulty && !w.survivable && w.one_in(300) ? time_point::max() : w.now + w.up_to(duration(5ms));
  return end->refuses_all || w.now <= refuse_until;
}

}  // namespace simulation
