// A fabric that costs next to nothing: a post is a memcpy, and its completion is reported in the next turn. What is
// left is cofab's own work. It connects one runtime to itself.
#pragma once

#include <cstring>

#include "link/transport.hpp"
#include "loop/loop.hpp"

namespace cofab::bench {

class memory_link final : public detail::link, detail::poller {
 public:
  explicit memory_link(detail::loop& owner) : poller(owner, {}) {}
  ~memory_link() override {
    if (peer_) peer_->peer_ = nullptr;
  }

  void join(memory_link& other) noexcept {
    peer_ = &other;
    other.peer_ = this;
  }

  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] detail::socket_address peer() const noexcept override { return {}; }
  void stay_awake() noexcept override {}

  void start(std::span<const std::byte> data) override {
    if (on_dial) return on_dial(data);
    peer_->accepted_.assign(data.begin(), data.end());
    peer_->report({kind::connected, 0, 0});
    report({kind::connected, 0, 0});
  }

  bool post_receive(detail::local_span frame, unsigned slot, bool /*more*/) override {
    receives_[posted_++ % receives_.size()] = {frame.data, slot};
    return true;
  }

  bool inject(std::span<const std::byte> frame) override {
    const auto [into, slot] = peer_->receives_[peer_->used_++ % receives_.size()];
    std::memcpy(into, frame.data(), frame.size());
    peer_->report({kind::received, slot, frame.size()});
    return true;
  }

  bool post_send(detail::local_span frame, unsigned slot) override {
    report({kind::sent, slot, 0});
    return inject({frame.data, frame.size});
  }

  bool post_rma(const detail::rma_post& post) override {
    auto* const there = reinterpret_cast<std::byte*>(post.remote[0].address);
    std::memcpy(post.reading ? post.local[0].data : there, post.reading ? there : post.local[0].data,
                post.local[0].size);
    if (post.slot != detail::rma_post::silent) report({kind::transferred, post.slot, 0});
    return true;
  }

  bool post_atomic(const detail::atomic_post& /*post*/) override { std::terminate(); }  // Its domain offers none.

  std::function<void(std::span<const std::byte>)> on_dial;

 private:
  enum class kind : std::uint8_t { connected, received, sent, transferred };
  struct event {
    kind what;
    unsigned slot;
    std::size_t size;
  };

  void report(event next) {
    waiting_.push_back(next);
    wake();
  }

  bool poll() override {
    for (const event& next : waiting_) {
      if (next.what == kind::connected) events_->on_connected(accepted_);
      if (next.what == kind::received) events_->on_received(next.slot, next.size);
      if (next.what == kind::sent) events_->on_sent(next.slot);
      if (next.what == kind::transferred) events_->on_transferred(next.slot);
    }
    waiting_.clear();
    return false;
  }
  bool may_sleep() override { return true; }

  memory_link* peer_ = nullptr;
  std::vector<std::byte> accepted_;
  std::vector<event> waiting_;
  std::array<std::pair<std::byte*, unsigned>, 16> receives_{};
  std::size_t posted_ = 0;
  std::size_t used_ = 0;
};

class memory_network final : public detail::network {
 public:
  [[nodiscard]] std::vector<std::shared_ptr<detail::domain>> domains() const override {
    return {std::make_shared<domain>()};
  }
  std::unique_ptr<detail::transport> attach(detail::loop& owner, std::size_t /*member*/) override {
    return std::make_unique<transport>(owner);
  }

 private:
  struct domain final : detail::domain {
    domain() { traits_.inject_size = 128; }
    std::unique_ptr<detail::registration> register_memory(std::span<const std::byte> memory,
                                                          detail::usage /*purpose*/) override {
      auto made = std::make_unique<detail::registration>();
      made->base = reinterpret_cast<std::uintptr_t>(memory.data());
      return made;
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
    explicit transport(detail::loop& on) : owner(on) {}

    std::unique_ptr<detail::listening_point> listen(const detail::socket_address& /*address*/,
                                                    detail::request_handler handler) override {
      on_request = std::move(handler);
      return std::make_unique<point>();
    }
    std::unique_ptr<detail::link> accept(std::unique_ptr<detail::connection_request>& asked) override {
      auto made = std::make_unique<memory_link>(owner);
      made->join(static_cast<request&>(*asked).client);
      return made;
    }
    std::unique_ptr<detail::link> dial(const detail::socket_address& /*peer*/, bool /*isolated*/) override {
      auto made = std::make_unique<memory_link>(owner);
      made->on_dial = [this, &client = *made](auto data) { on_request(std::make_unique<request>(client, data)); };
      return made;
    }

    detail::loop& owner;
    detail::request_handler on_request;
  };
};

}  // namespace cofab::bench
