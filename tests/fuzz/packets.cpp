// A staged link survives any packets.
#include "link/packet/staged_link.hpp"
#include "rig.hpp"

using namespace fuzz;

namespace {

struct mute_path final : packet_path {
  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] socket_address peer() const noexcept override { return {}; }
  void start(packet_events& to, std::span<const std::byte> /*data*/) override { events = &to; }
  void close() noexcept override { events = nullptr; }
  [[nodiscard]] std::size_t packet_size() const noexcept override { return room.size(); }
  std::span<std::byte> begin_packet() override { return room; }
  void send_packet(std::size_t size) override {
    if (size > room.size()) std::abort();
  }
  void stay_awake() noexcept override {}

  packet_events* events = nullptr;
  std::vector<std::byte> room = std::vector<std::byte>(small_packet);
};

struct user final : link_events {
  void on_connected(std::span<const std::byte> /*data*/) override {}
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code /*code*/, std::string_view /*reason*/) override { over.reset(); }

  void on_frame(std::span<const std::byte> records) override {
    if (std::vector(records.begin(), records.end()).size() == 13) over.reset();  // A report may close the link.
  }

  link_ptr<frame_link> over;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const auto domain = std::make_shared<staged_domain>("fuzz", "fuzz");
  manual_driver runner;
  loop owner(runner);
  cofab::session_stats counts;
  const auto path = std::make_shared<mute_path>();
  user session;
  session.over = make_link<staged_link>(owner, path, domain);
  session.over->report_to(session, counts);
  session.over->start({});

  for (FuzzedDataProvider input(data, size); path->events && input.remaining_bytes() != 0;) {
    std::vector<std::byte> packet = input.ConsumeBytes<std::byte>(input.ConsumeIntegral<std::uint8_t>());
    in_turn(owner, [&] {
      if (path->events) path->events->on_packet(packet);  // Work ahead of this in the turn may have closed the link.
    });
  }
  return 0;
}
