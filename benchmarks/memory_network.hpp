// A fabric that costs next to nothing: the ring of a shared-memory link, without the socket beside it. What is left is
// cofab's own work. It connects one runtime to itself.
#pragma once

#include "link/transport.hpp"
#include "memory/registry.hpp"
#include "protocol/credits.hpp"
#include "protocol/ring.hpp"

namespace cofab::bench {

class memory_link;

/// Polls the ends in turn, so that each poll costs what one does in a process that has one busy link.
class memory_poller final : public detail::poller {
 public:
  explicit memory_poller(detail::loop& on) : poller(on, std::chrono::hours(1), cost::load) { stay_awake(); }

  memory_link* next = nullptr;

 private:
  bool poll() override;
  bool may_sleep() override { return true; }
};

class memory_link final : public detail::frame_link {
 public:
  using frame_link::frame_link;

  void join(memory_link& other) noexcept {
    peer_ = &other;
    other.peer_ = this;
  }

  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] detail::socket_address peer() const noexcept override { return {}; }
  [[nodiscard]] std::uint32_t receives() const noexcept override {
    return detail::protocol::frame_credits::fewest_receives;
  }
  void tick() override {}
  [[nodiscard]] bool outlives_sender() const noexcept override { return true; }  // As shared memory does.

  void start(std::span<const std::byte> data) override {
    if (on_dial) return on_dial(data);
    peer_->accepted_.assign(data.begin(), data.end());
  }

  std::span<std::byte> begin_frame(std::size_t wanted) override {
    using step = detail::protocol::ring_writer::step;
    if (out_.room().size() >= wanted) return out_.room();
    if (out_.find_room(wanted, false) == step::wrap) out_.wrap();
    room_wanted_ = out_.find_room(wanted, false) != step::write;
    return room_wanted_ ? std::span<std::byte>() : out_.room();
  }

  void send_frame(std::size_t size) override {
    out_.publish(size);
    out_.expect(size);
  }

  std::function<void(std::span<const std::byte>)> on_dial;

 private:
  struct alignas(detail::protocol::ring_control) ring
      : std::array<std::byte, detail::protocol::ring_control::memory_size> {};

  void close() noexcept override {
    if (peer_) peer_->peer_ = nullptr;
  }

  friend class memory_poller;

  [[gnu::noinline]] void report_connection() { events_->on_connected(std::exchange(accepted_, {})); }

  bool poll() {
    if (!accepted_.empty()) report_connection();
    if (!peer_ || !peer_->read_by_peer_.poll()) return false;
    for (auto& in = peer_->read_by_peer_; in.ready(); in.release()) events_->on_frame(in.take());
    if (std::exchange(peer_->room_wanted_, false)) peer_->events_->on_writable();
    return true;
  }

  memory_link* peer_ = nullptr;
  std::vector<std::byte> accepted_;
  std::unique_ptr<ring> memory_ = std::make_unique<ring>();
  detail::protocol::ring_writer out_{memory_->data()};
  detail::protocol::ring_reader read_by_peer_{memory_->data()};
  bool room_wanted_ = false;
};

inline bool memory_poller::poll() { return next && next->peer_ && std::exchange(next, next->peer_)->poll(); }

class memory_network final : public detail::network {
 public:
  [[nodiscard]] std::vector<std::shared_ptr<detail::domain>> domains() const override {
    return {std::make_shared<domain>()};
  }
  std::unique_ptr<detail::transport> attach(detail::loop& owner, std::shared_ptr<detail::registry> memory,
                                            std::size_t /*member*/) override {
    return std::make_unique<transport>(owner, memory->traits(0));
  }

 private:
  struct domain final : detail::domain {
    std::unique_ptr<detail::registration> register_memory(std::span<const std::byte> /*memory*/,
                                                          detail::usage /*purpose*/) override {
      return std::make_unique<detail::registration>();
    }
  };

  struct request final : detail::connection_request {
    request(memory_link& from, std::span<const std::byte> given) : client(from), bytes(given) {}
    [[nodiscard]] std::span<const std::byte> data() const noexcept override { return bytes; }
    [[nodiscard]] detail::socket_address peer() const noexcept override { return {}; }
    void reject(std::span<const std::byte> /*data*/) noexcept override {}

    memory_link& client;
    std::span<const std::byte> bytes;
  };

  struct point final : detail::listening_point {
    [[nodiscard]] detail::socket_address address() const noexcept override { return {}; }
  };

  struct transport final : detail::transport {
    transport(detail::loop& on, const detail::domain_traits& like) : owner(on), traits(like), polled(on) {}

    std::unique_ptr<detail::listening_point> listen(const detail::socket_address& /*address*/,
                                                    detail::request_handler handler) override {
      on_request = std::move(handler);
      return std::make_unique<point>();
    }
    detail::link_ptr<detail::frame_link> accept(std::unique_ptr<detail::connection_request>& asked) override {
      auto made = detail::make_link<memory_link>(owner, traits);
      polled.next = made.get();
      made->join(static_cast<request&>(*asked).client);
      return made;
    }
    detail::link_ptr<detail::frame_link> dial(const detail::dial_request& /*wanted*/) override {
      auto made = detail::make_link<memory_link>(owner, traits);
      made->on_dial = [this, &client = *made](auto data) { on_request(std::make_unique<request>(client, data)); };
      return made;
    }

    detail::loop& owner;
    const detail::domain_traits& traits;
    memory_poller polled;
    detail::request_handler on_request;
  };
};

}  // namespace cofab::bench
