// A staged link survives any packets, and they change no memory but what was exposed or read into.
#include "rig.hpp"
#include "staging/staged_link.hpp"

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

/// Keeps a read and a write posted. Each buffer is an allocation of its own, for the sanitizer to guard.
struct user final : link_events {
  void on_connected(std::span<const std::byte> /*data*/) override {}
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code /*code*/, std::string_view /*reason*/) override { over.reset(); }

  void on_frame(std::span<const std::byte> records) override {
    if (std::vector(records.begin(), records.end()).size() == 13) over.reset();  // A report may close the link.
  }

  void on_transferred(unsigned slot, std::uint64_t /*fetched*/) override {
    std::vector<std::byte>& memory = buffers.at(slot);
    over->post_rma({.local = {{{memory.data(), 8, nullptr}, {memory.data() + 8, memory.size() - 8, nullptr}}},
                    .remote = {{{0, memory.size(), 0}}},
                    .local_count = 2,
                    .remote_count = 1,
                    .slot = slot,
                    .reading = slot == 1});
  }

  std::vector<std::vector<std::byte>> buffers{2, std::vector<std::byte>(32)};
  link_ptr over;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const auto keys = std::make_shared<staged_domain>("fuzz", "fuzz");
  std::vector<std::byte> writable(64);
  const std::vector<std::byte> read_only(600);
  const std::array exposed{keys->register_memory(writable, {.remote_write = true}),
                           keys->register_memory(read_only, {.remote_read = true})};
  manual_driver runner;
  loop owner(runner);
  cofab::session_stats counts;
  const auto path = std::make_shared<mute_path>();
  user session;
  session.over = make_link<staged_link>(owner, path, keys);
  session.over->report_to(session, counts);
  session.over->start({});
  for (unsigned slot = 0; slot < 2; ++slot) session.on_transferred(slot, 0);

  for (FuzzedDataProvider input(data, size); path->events && input.remaining_bytes() != 0;) {
    const auto choice = input.ConsumeIntegral<std::uint8_t>();
    std::vector<std::byte> packet = input.ConsumeBytes<std::byte>(input.ConsumeIntegral<std::uint8_t>());
    // Keys are random, so the input may ask for a real one and its address in the first record.
    if (const registration& real = *exposed[choice % 2]; packet.size() >= 24 && (choice & 2U) != 0)
      protocol::writer(&packet[8]).put(real.key, real.base + std::to_integer<std::uint64_t>(packet[16]));
    in_turn(owner, [&] {
      if (path->events) path->events->on_packet(packet);  // Work ahead of this in the turn may have closed the link.
    });
  }
  if (std::ranges::any_of(read_only, [](std::byte next) { return next != std::byte{}; })) std::abort();
  return 0;
}
