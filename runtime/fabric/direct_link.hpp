#pragma once

#include "fabric/rail_endpoint.hpp"
#include "link/packet/socket_path.hpp"
#include "link/rail_link.hpp"
#include "loop/background_step.hpp"
#include "loop/backstop.hpp"
#include "memory/registry.hpp"

namespace cofab::detail::fabric {

/// A rail on a connectionless provider. Its RMA is on an endpoint that it has to itself, so closing it stops that and
/// nothing else. Its few records go over the side socket, and may overtake its writes.
class direct_link final : public rail_link, side_socket::events, poller {
 public:
  /// The endpoint is opened on `opener`, which must outlast `start`. Throws cofab::error.
  direct_link(loop& owner, duration spin, std::shared_ptr<rail_device> device, std::shared_ptr<registry> memory,
              const side_route& route, std::jthread& opener);

  /// Makes this the accepting side.
  void answer(std::unique_ptr<connection_request> request) noexcept { request_ = std::move(request); }

  [[nodiscard]] std::uint32_t nic() const noexcept override { return route_.nic; }
  [[nodiscard]] socket_address peer() const noexcept override { return route_.peer; }
  [[nodiscard]] socket_address local() const noexcept override { return route_.local; }
  void start(std::span<const std::byte> data) override;

  bool send_records(std::span<const std::byte> records) override;
  void tick() override {}
  bool post_rma(const rma_post& post) override;

 private:
  /// Every post asks for a completion, as the provider may finish them in any order.
  struct posted {
    fi_context2 scratch{};  // The provider's, and first, as FI_CONTEXT2 requires.
    unsigned slot = rma_post::silent;
    bool done = false;
  };

  /// Shared with the thread that opens it.
  struct holder {
    std::shared_ptr<rail_device> device;
    budget::ticket share;
    std::shared_ptr<registry> memory;
    budget::ticket pinned;
    std::optional<rail_endpoint> opened;
  };

  void close() noexcept override;
  void on_opened(const std::exception_ptr& failure, std::vector<std::byte> data);
  void meet(const protocol::introduction& other);
  void on_records(protocol::reader records) override;
  void on_ended(int code) override;
  bool poll() override;
  bool may_sleep() override;
  void look_again() { wake(); }
  void fail(std::error_code code, std::string reason);
  [[nodiscard]] posted& place(std::uint64_t number) noexcept { return posts_[number % posts_.size()]; }

  std::shared_ptr<rail_device> device_;
  side_route route_;
  std::jthread& opener_;
  std::unique_ptr<connection_request> request_;
  std::shared_ptr<holder> held_;
  rail_endpoint* open_ = nullptr;
  background_step opening_;
  std::optional<side_socket> socket_;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  std::array<posted, max_transfer_posts> posts_;
  std::uint64_t posted_ = 0;
  std::uint64_t reported_ = 0;
  bool post_wanted_ = false;
  std::error_code failure_;
  std::string reason_;
  backstop<direct_link, &direct_link::look_again> backstop_;
};

}  // namespace cofab::detail::fabric
