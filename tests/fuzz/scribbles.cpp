// A ring link survives whatever its peer writes into their shared memory, at any point between its own steps: it hands
// over and hands out only bytes that are inside that memory.
#include <sys/socket.h>

#include "link/ring/ring_link.hpp"
#include "rig.hpp"

namespace {

using namespace fuzz;

struct user final : link_events {
  void on_connected(std::span<const std::byte> /*data*/) override {}
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code /*code*/, std::string_view /*reason*/) override { over.reset(); }

  void on_frame(std::span<const std::byte> records) override {
    if (!records.empty()) check(records, 1);
    if (records.size() == 13) over.reset();  // A report may close the link.
  }

  /// The sanitizer does not guard a mapping's ends, so this does. The outgoing ring is the first.
  void check(std::span<const std::byte> bytes, std::size_t ring) const {
    const std::byte* const start = mapped_at + (ring * protocol::ring_control::memory_size);
    const std::size_t size = ring == 0 ? over->bytes_held() : protocol::ring_control::memory_size;
    if (bytes.data() < start + sizeof(protocol::ring_control) || bytes.data() + bytes.size() > start + size)
      std::abort();
  }

  link_ptr<frame_link> over;
  const std::byte* mapped_at = nullptr;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  rig host;
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) != 0) std::abort();
  const unique_fd peer_socket(sockets[1]);
  const unique_fd file = ring_memory::create_file();
  const ring_memory peer(file, protocol::role::acceptor, *host.runtime->memory());
  cofab::session_stats counts;
  user session;
  session.over = make_link<ring_link>(*host.on, duration(), unique_fd(sockets[0]), file, protocol::role::dialler,
                                      *host.runtime->memory(), socket_address());
  session.over->report_to(session, counts);
  session.over->start({});
  session.mapped_at = session.over->begin_frame(1).data() - sizeof(protocol::ring_control) - 8;
  session.over->send_frame(1);

  protocol::ring_writer honest(peer.outgoing());
  for (FuzzedDataProvider input(data, size); session.over && input.remaining_bytes() != 0;) {
    const auto choice = input.ConsumeIntegralInRange(0, 5);
    const auto amount = input.ConsumeIntegralInRange<std::size_t>(1, 16'380);
    // What looks like an entry's word or a reader's place, where one could be.
    const auto value = (std::uint64_t{input.ConsumeIntegralInRange<std::uint8_t>(0, 3)} << 32U) |
                       (input.ConsumeIntegral<std::uint32_t>() >> (amount % 32));
    if (choice == 0) std::memcpy(peer.incoming() + (amount % 2 * 128), &value, sizeof value);
    if (choice == 1) std::memcpy(peer.outgoing() + (amount / 2 * 64), &value, sizeof value);
    if (choice == 2) {
      honest.use(protocol::ring_control::memory_size);
      if (honest.find_room(amount, false) == protocol::ring_writer::step::write) honest.publish(amount);
    }
    if (choice == 3) session.over->tick();
    if (const std::span<std::byte> room = choice > 3 ? session.over->begin_frame(amount) : std::span<std::byte>();
        !room.empty()) {
      if (room.size() < amount) std::abort();
      session.check(room, 0);
      session.over->send_frame(choice == 4 ? amount : room.size());
    }
    // A peer can keep a ring busy for ever, so each step gets one turn.
    host.on->turn();
  }
  return 0;
}
