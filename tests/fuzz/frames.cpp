// A real session is fed any frames at all, between operations of its own. It may end, but it must not crash, leak, or
// leave an operation without its completion.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>

#include "session/session_core.hpp"

namespace {

using namespace cofab::detail;
using cofab::detail::link;

struct manual_driver final : driver {
  void schedule_turn() override { due = true; }
  void wake_at(std::optional<time_point> /*when*/) override {}
  std::unique_ptr<descriptor_watch> watch(int /*fd*/, readiness /*awaited*/, poller& /*target*/) override {
    return nullptr;
  }
  void post(std::function<void()> job) override { job(); }
  bool due = false;
};

/// Takes every post, and completes them when asked.
struct open_link final : link {
  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] socket_address peer() const noexcept override { return {}; }
  void start(std::span<const std::byte> /*data*/) override {}
  bool post_receive(local_span frame, unsigned slot, bool /*more*/) override {
    return receives.emplace_back(frame, slot), true;
  }
  bool post_send(local_span /*frame*/, unsigned slot) override { return sends.push_back(slot), true; }
  bool inject(std::span<const std::byte> /*frame*/) override { return true; }
  bool post_rma(const rma_post& post) override {
    return post.slot == rma_post::silent || (writes.push_back(post.slot), true);
  }
  bool post_atomic(const atomic_post& /*post*/) override { return true; }
  void stay_awake() noexcept override {}
  [[nodiscard]] link_events& events() const { return *events_; }

  std::deque<std::pair<local_span, unsigned>> receives;
  std::vector<unsigned> sends;
  std::vector<unsigned> writes;
};

struct plain_domain final : domain {
  std::unique_ptr<registration> register_memory(std::span<const std::byte> /*memory*/, usage /*purpose*/) override {
    return std::make_unique<registration>();
  }
};

struct no_network final : network {
  [[nodiscard]] std::vector<std::shared_ptr<domain>> domains() const override {
    return {std::make_shared<plain_domain>()};
  }
  std::unique_ptr<transport> attach(loop& /*owner*/, std::size_t /*member*/) override { return nullptr; }
};

struct opener final : session_opener {
  void on_opened() override { open = true; }
  void on_not_opened(std::error_code /*code*/, std::span<const std::byte> /*rejection*/) override {}
  bool open = false;
};

std::size_t pending = 0;

template <class Operation, class... Args>
void begin(Args&&... args) {
  Operation& op = *std::make_unique<Operation>(std::forward<Args>(args)...).release();
  op.finish = [](operation& done, bool /*invoke*/) {
    --pending;
    std::unique_ptr<Operation>(static_cast<Operation*>(&done)).reset();
  };
  ++pending;
  op.start();
}

void deliver(open_link& wire, std::span<const std::byte> frame) {
  if (wire.receives.empty()) return;
  const auto [buffer, slot] = wire.receives.front();
  wire.receives.pop_front();
  std::ranges::copy(frame, buffer.data);
  wire.events().on_received(slot, frame.size());
}

// A frame of one record with small numbers in it: most random bytes would stop at the first check.
std::vector<std::byte> plausible_frame(FuzzedDataProvider& input) {
  constexpr std::array<std::uint16_t, 16> lengths{0, 40, 5, 16, 16, 25, 11, 8, 8, 8, 8, 8, 8, 8, 33, 9};
  const auto type = input.ConsumeIntegralInRange<std::uint8_t>(2, 15);
  std::vector<std::byte> frame(64);
  protocol::writer out(frame.data());
  out.put(input.ConsumeIntegralInRange<std::uint32_t>(0, 1), type, input.ConsumeIntegralInRange<std::uint8_t>(0, 1),
          lengths[type]);
  for (int field = 0; field < 5; ++field)
    out.put(std::uint64_t{input.ConsumeIntegral<std::uint8_t>()} << (field == 1 && input.ConsumeBool() ? 9U : 0U));
  frame.resize(8U + lengths[type]);
  return frame;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const std::vector<std::byte> payload(200'000);
  FuzzedDataProvider input(data, size);
  manual_driver runner;
  time_point clock{};
  const auto on = std::make_shared<loop>(runner, &clock);
  const auto settle = [&] {
    while (std::exchange(runner.due, false)) on->turn();
  };
  settings config;
  config.max_message_size = 1 << 20;
  const auto runtime = std::make_shared<runtime_core>(on, shared_resources(config, std::make_shared<no_network>()), 0);
  auto owned = std::make_unique<open_link>();
  open_link& wire = *owned;
  opener told;
  const handle held =
      session_core::open(runtime, runtime->take_seat(), std::move(owned), session_core::role::acceptor, {}, told);
  auto& session = held.as<session_core>();
  settle();
  wire.events().on_connected({});
  if (input.ConsumeBool()) {
    std::array<std::byte, 48> frame{};
    protocol::encode(
        protocol::hello{1, 1 << 20, 0, input.ConsumeIntegralInRange(256U, 65'536U), 4, 1 << 19, 1024, 10'000}, 0,
        &frame[4]);
    deliver(wire, frame);
  }

  while (input.remaining_bytes() > 0 && !session.ended()) {
    const auto action = input.ConsumeIntegralInRange(0, told.open ? 9 : 0);
    const unsigned lane = input.ConsumeBool() ? 1 : 0;
    if (action == 0) deliver(wire, input.ConsumeBytes<std::byte>(input.ConsumeIntegral<std::uint8_t>()));
    if (action >= 1 && action <= 3) deliver(wire, plausible_frame(input));
    if (action == 4) begin<receive_operation>(held, lane);
    if (action == 5)
      begin<send_operation>(held, lane,
                            std::span(payload).first(input.ConsumeIntegralInRange<std::size_t>(0, payload.size())));
    if (action == 6) begin<close_operation>(held, lane);
    if (action == 7) {
      for (const unsigned slot : std::exchange(wire.sends, {})) wire.events().on_sent(slot);
      for (const unsigned slot : std::exchange(wire.writes, {})) wire.events().on_transferred(slot);
    }
    if (action == 8) session.request_fence();
    if (action == 9) {
      clock += std::chrono::seconds(3);
      on->request_turn();
    }
    settle();
  }
  session.abort();
  settle();
  if (pending != 0) std::abort();
  return 0;
}
