#include "simulation/simulated_link.hpp"

namespace simulation {
namespace {

class simulated_path final : public detail::packet_path, queue_pair_events {
 public:
  explicit simulated_path(std::unique_ptr<connection> over)
      : connection_(std::move(over)), room_(small_packet + extra_room()) {}

  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] detail::socket_address peer() const noexcept override { return connection_->peer(); }
  [[nodiscard]] detail::socket_address local() const noexcept override { return connection_->local(); }
  void stay_awake() noexcept override {}
  void close() noexcept override { connection_.reset(); }

  void start(detail::packet_events& events, std::span<const std::byte> data) override {
    events_ = &events;
    connection_->start(*this, data);
  }

  [[nodiscard]] std::size_t packet_size() const noexcept override { return room_.size(); }

  std::span<std::byte> begin_packet() override {
    if (!connection_->refuses()) return room_;
    if (connection_->refuse_until == time_point::max() || std::exchange(room_promised_, true)) return {};
    current().at(connection_->refuse_until + 1ns, [end = connection_->end] {
      end->report([](queue_pair_events& self) {
        of(self).room_promised_ = false;
        of(self).events_->on_room();
      });
    });
    return {};
  }

  // Each takes its own time to leave, so a packet may overtake any number of others.
  void send_packet(std::size_t size) override {
    const auto packet = std::make_shared<const bytes>(room_.data(), room_.data() + size);
    const auto arrive = [packet](endpoint& to) {
      to.report([packet](queue_pair_events& self) { of(self).events_->on_packet(*packet); }, true);
    };
    current().after(4 * current().latency(), [end = connection_->end, arrive, size] {
      if (!end->dead) end->to_peer(arrive, size);
    });
  }

 private:
  // The smallest packets cut frames in the most places, and take the longest to simulate.
  static std::size_t extra_room() {
    constexpr std::uint64_t most = largest_packet - small_packet;
    return current().one_in(6) ? current().up_to(most) : current().below(most >> current().below(4));
  }

  static simulated_path& of(queue_pair_events& self) { return static_cast<simulated_path&>(self); }

  void on_connected(std::span<const std::byte> data) override { events_->on_connected(data); }
  void on_rejected(std::span<const std::byte> data) override { events_->on_rejected(data); }
  void on_broken(std::error_code code, std::string_view reason) override { events_->on_broken(code, reason); }
  void on_received(unsigned /*slot*/, std::size_t /*size*/) override {}
  void on_sent(unsigned /*slot*/) override {}
  void on_transferred(unsigned /*slot*/) override {}

  std::unique_ptr<connection> connection_;
  detail::packet_events* events_ = nullptr;
  bytes room_;
  bool room_promised_ = false;
};

}  // namespace

std::shared_ptr<detail::packet_path> path_over(std::unique_ptr<connection> made) {
  return std::make_shared<simulated_path>(std::move(made));
}

}  // namespace simulation
