// A real session on a connected link is fed any frames at all, between operations of its own and their cancellations.
// It may end, but it must not crash, leak, leave an operation without its completion, or change what is read-only.
#include <cofab/session.hpp>

#include <deque>

#include "link/connected/connected_link.hpp"
#include "memory/region_state.hpp"
#include "protocol/descriptor.hpp"
#include "rig.hpp"
#include "support/internals.hpp"

namespace {

using namespace fuzz;

/// Takes every post, and completes them when asked.
struct open_pair final : queue_pair {
  [[nodiscard]] std::uint32_t nic() const noexcept override { return 0; }
  [[nodiscard]] socket_address peer() const noexcept override { return {}; }
  [[nodiscard]] socket_address local() const noexcept override { return {}; }
  void start(queue_pair_events& to, std::span<const std::byte> /*data*/) override { events = &to; }
  void close() noexcept override {}
  bool post_receive(local_span frame, unsigned slot, bool /*more*/) override {
    return receives.emplace_back(frame, slot), true;
  }
  bool post_send(local_span /*frame*/, unsigned slot) override { return sends.push_back(slot), true; }
  bool inject(std::span<const std::byte> /*frame*/) override { return true; }
  bool post_rma(const rma_post& /*post*/) override { return true; }
  bool post_atomic(const atomic_post& /*post*/, local_span /*words*/) override { return true; }
  void stay_awake() noexcept override {}

  void deliver(std::span<const std::byte> frame) {
    if (receives.empty()) return;
    const auto [buffer, slot] = receives.front();
    receives.pop_front();
    std::ranges::copy(frame, buffer.data);
    events->on_received(slot, frame.size());
  }

  queue_pair_events* events = nullptr;
  std::deque<std::pair<local_span, unsigned>> receives;
  std::vector<unsigned> sends;
};

struct opener final : session_opener {
  void on_opened() override { open = true; }
  void on_not_opened(std::error_code /*code*/, std::span<const std::byte> /*rejection*/) override {}
  bool open = false;
};

std::vector<operation*> pending;

template <class Operation, class... Args>
void begin(Args&&... args) {
  Operation& op = *std::make_unique<Operation>(std::forward<Args>(args)...).release();
  op.finish = [](operation& done, bool /*invoke*/) {
    std::erase(pending, &done);
    std::unique_ptr<Operation>(static_cast<Operation*>(&done)).reset();
  };
  pending.push_back(&op);
  op.start();
}

// A frame of one record with small numbers, or a real region's id, in it: most random bytes would stop at the first
// check.
std::vector<std::byte> plausible_frame(FuzzedDataProvider& input, std::uint64_t region) {
  constexpr std::array<std::uint16_t, 21> lengths{0, 40, 5, 16, 24, 25, 11, 8, 8,  8, 8,
                                                  8, 8,  8, 33, 9,  8,  20, 8, 24, 4};
  const auto type = input.ConsumeIntegralInRange<std::uint8_t>(2, 20);
  const bool names_region = type == protocol::atomic_request::type || type == protocol::write_bytes::type ||
                            type == protocol::read_bytes::type;
  std::vector<std::byte> frame(64);
  protocol::writer out(frame.data());
  out.put(input.ConsumeIntegralInRange<std::uint32_t>(0, 1), type, input.ConsumeIntegralInRange<std::uint8_t>(0, 1),
          lengths[type]);
  if (names_region) out.put(region);
  for (int field = 0; field < 5; ++field)
    out.put(std::uint64_t{input.ConsumeIntegral<std::uint8_t>()} << (field == 1 && input.ConsumeBool() ? 9U : 0U));
  frame.resize(8U + lengths[type]);
  return frame;
}

// One record of those by which GPU memory is reached, as either end would send it.
std::vector<std::byte> portion_frame(FuzzedDataProvider& input, std::uint64_t region) {
  const auto small = [&input](std::uint64_t most) { return input.ConsumeIntegralInRange<std::uint64_t>(0, most); };
  const auto flag = static_cast<std::uint8_t>(small(input.ConsumeBool() ? 1 : 5));
  const std::uint64_t id = small(3);
  std::array<std::byte, protocol::portion_piece::encoded_size> piece{};
  protocol::writer(piece.data()).put(region, small(255), static_cast<std::uint32_t>(small(255)));
  const std::vector place = protocol::encode_descriptor({1, 2, 8, true, true, false, 0, {{0, 0, 0}}}, 0, small(8));
  const auto framed = [](const auto& record) {
    std::vector<std::byte> frame(protocol::frame_header::size + protocol::encoded_size(record));
    protocol::encode(record, 0, &frame[protocol::frame_header::size]);
    return frame;
  };
  switch (small(4)) {
    case 0: return framed(protocol::portion_ask{id, 0, flag, piece});
    case 1: return framed(protocol::portion_lent{id, place});
    case 2: return framed(protocol::portion_end{id, flag});
    case 3: return framed(protocol::portion_answer{id, flag});
    default: return framed(protocol::part_landed{id, small(1U << 20U)});
  }
}

/// Its memory is the host's, so that the sanitizer checks its copies, and it makes them at once.
struct instant_gpu final : gpu {  // NOLINT(*-virtual-class-destructor): it is a static
  instant_gpu() : gpu(0, {}) {}
  std::shared_ptr<std::byte> allocate(std::size_t /*size*/) override { std::abort(); }
  gpu_export export_memory(std::span<std::byte> /*memory*/) override { std::abort(); }
  std::shared_ptr<gpu_event> record(void* /*stream*/) override { return std::make_shared<gpu_event>(*this); }
  void await(gpu_task& /*task*/) noexcept override {}
  void submit(std::shared_ptr<gpu_task> task) override {
    if (!task->begin()) return;
    for (const auto& [device, host, size] : task->pieces)
      task->what == gpu_task::kind::load ? std::memcpy(host, device, size) : std::memcpy(device, host, size);
    task->finish({});
  }
};

cofab::region region_of(runtime_core& runtime, std::size_t size, cofab::access rights, bool on_gpu) {
  static instant_gpu only;
  const auto memory = std::make_shared<std::vector<std::byte>>(size);
  cofab::region made;
  internals::view(made) = {runtime.register_region(*memory, rights, true, memory, {on_gpu ? &only : nullptr}), *memory};
  return made;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const std::vector<std::byte> payload(200'000);
  FuzzedDataProvider input(data, size);
  rig host;
  const bool exposed_on_gpu = input.ConsumeBool();
  const bool local_on_gpu = input.ConsumeBool();
  const bool remote_on_gpu = input.ConsumeBool();
  const std::array exposed{region_of(*host.runtime, 200, cofab::access::remote_read_write, exposed_on_gpu),
                           region_of(*host.runtime, 200, cofab::access::remote_read, exposed_on_gpu)};
  const cofab::region local = region_of(*host.runtime, 70'000, cofab::access::local, local_on_gpu);
  const cofab::remote_region remote =
      internals::remote(std::make_shared<protocol::descriptor>(
                            protocol::descriptor{1, 1, local.size(), true, true, false, 0, {{0, 0, 0}}, remote_on_gpu}),
                        0, local.size());

  auto owned = std::make_unique<open_pair>();
  open_pair& wire = *owned;
  const auto pools = std::make_shared<frame_pools>(host.runtime->memory(), 0);
  auto over = make_link<connected_link>(*host.on, pools);
  over->take_frames(pools->small);
  over->attach(std::move(owned), true);
  opener told;
  const handle held =
      session_core::open(host.runtime, host.runtime->take_quota(), std::move(over), protocol::role::acceptor, {}, told);
  auto& session = held.as<session_core>();
  const auto ended = [&session] { return session.life().is(protocol::lifecycle::state::ended); };
  const auto step = [&host](std::function<void()> work) {
    in_turn(*host.on, std::move(work));
    host.settle();
  };
  host.settle();
  step([&] { wire.events->on_connected({}); });
  if (input.ConsumeBool()) {
    std::array<std::byte, 128> room{};
    const std::vector features = protocol::hello_tail{input.ConsumeIntegral<std::uint8_t>()}.encode();
    const std::span frame = std::span(room).first(48 + features.size());
    protocol::encode(
        protocol::hello{1, 1 << 20, 0, input.ConsumeIntegralInRange(256U, 65'536U), 4, 1 << 19, 1024, 10'000, features},
        0, &frame[4]);
    step([&] { wire.deliver(frame); });
  }

  const auto act = [&] {
    const unsigned lane = input.ConsumeBool() ? 1 : 0;
    const auto any_size = [&input](std::size_t most) {
      return input.ConsumeIntegralInRange<std::size_t>(0, input.ConsumeBool() ? most : 8);
    };
    switch (input.ConsumeIntegralInRange(0, told.open ? 16 : 0)) {
      case 0: return wire.deliver(input.ConsumeBytes<std::byte>(input.ConsumeIntegral<std::uint8_t>()));
      case 1: return begin<receive_operation>(held, lane);
      case 2: return begin<region_receive>(held, lane, local.slice(0, any_size(local.size())));
      case 3: return begin<send_operation>(held, lane, std::span(payload).first(any_size(payload.size())));
      case 4: return begin<close_operation>(held, lane == 0);
      case 5:
        return begin<single_transfer>(held, 0U, static_cast<direction>(lane), local.slice(0, any_size(local.size())),
                                      remote);
      case 6: return begin<atomic_operation>(held, remote, atomic_kind::fetch_add, 1U, 0U);
      case 7:
        for (const unsigned slot : std::exchange(wire.sends, {})) {
          if (!ended()) wire.events->on_sent(slot);
        }
        return;
      case 8: return session.context().wake();
      case 9: host.clock += std::chrono::seconds(3); return host.runner.schedule_turn();
      case 10: {
        operation* const op =
            pending.empty() ? nullptr : pending[input.ConsumeIntegralInRange<std::size_t>(0, pending.size() - 1)];
        if (op && op->cancel)
          op->cancel(*op, input.PickValueInArray({cancellation::terminal, cancellation::partial, cancellation::total}));
        return;
      }
      case 11: return begin<region_send>(held, lane, local.slice(0, any_size(local.size())));
      case 12:
      case 13: return wire.deliver(portion_frame(input, internals::descriptor(exposed[lane].remote())->region));
      default: return wire.deliver(plausible_frame(input, internals::descriptor(exposed[lane].remote())->region));
    }
  };
  while (input.remaining_bytes() > 0 && !ended()) step(act);
  session.abort();
  host.settle();
  if (!pending.empty() || std::ranges::any_of(exposed[1].bytes(), [](std::byte each) { return each != std::byte{}; }))
    std::abort();
  return 0;
}
