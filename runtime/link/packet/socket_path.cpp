#include "link/packet/socket_path.hpp"

#include "link/interfaces.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

class isolated_path final : public socket_path {
 public:
  isolated_path(loop& owner, const socket_address& peer) : socket_path(owner, {0, {}, peer}) {}

  [[nodiscard]] std::size_t packet_size() const noexcept override { return 0; }
  std::span<std::byte> begin_packet() override { return {}; }
  void send_packet(std::size_t /*size*/) override {}
  void stay_awake() noexcept override {}

 private:
  [[nodiscard]] protocol::introduction introduce() const override { return {}; }
  void meet(const protocol::introduction& /*other*/) override {}
  void wake_fabric() noexcept override {}
  void poll_fabric() override {}
  void leave_fabric() noexcept override {}
};

}  // namespace

std::shared_ptr<socket_path> make_isolated_path(loop& owner, const socket_address& peer) {
  return std::make_shared<isolated_path>(owner, peer);
}

socket_path::socket_path(loop& owner, const side_route& route)
    : owner_(owner), nic_(route.nic), local_(route.local), peer_(route.peer), report_(owner, *this) {}

void socket_path::answer(side_request& request) {
  const protocol::introduction& other = request.introduction;
  if (const std::string ours = introduce().fabric; other.fabric != ours) {
    raise(errc::address_not_available, "it is on {:?} and this side on {:?}", other.fabric, ours);
  }
  meet(other);
  accepted_ = std::move(request.socket);
  answering_ = true;
}

void socket_path::start(packet_events& events, std::span<const std::byte> data) {
  events_ = &events;
  protocol::introduction ours = introduce();
  ours.data.assign(data.begin(), data.end());
  side_socket::events& self = *this;
  try {
    if (!answering_)
      return socket_.emplace(owner_, self, side_socket::open(peer_.family(), local_)).dial(peer_, ours.encode());
    side_socket& socket = socket_.emplace(owner_, self, std::move(accepted_));
    socket.begin_reading();
    socket.send(protocol::introduce{ours.encode()});
  } catch (const error& failure) {
    return fail(failure.code(), failure.what());
  }
  connected_ = true;
  wake_fabric();
  report_.expire_after({});
}

void socket_path::close() noexcept {
  if (std::exchange(closed_, true)) return;
  events_ = nullptr;
  report_.stop();
  leave_fabric();
  if (socket_) socket_->close();
  accepted_ = {};
}

void socket_path::fail(std::error_code code, std::string reason) {
  if (failure_ || closed_) return;
  failure_ = code;
  reason_ = std::move(reason);
  report_.expire_after({});
}

void socket_path::report() {
  if (failure_) poll_fabric();  // Whatever has arrived is reported first.
  if (!events_) return;
  failure_ ? events_->on_broken(failure_, reason_) : events_->on_connected({});
}

void socket_path::on_records(protocol::reader records) {
  protocol::parse_side_records(records, [this]<class Record>(const Record& record, std::uint8_t /*lane*/) {
    if (closed_ || failure_) return;
    constexpr bool answers = std::same_as<Record, protocol::introduce> || std::same_as<Record, protocol::reject>;
    if (answers == connected_) throw protocol::violation("it spoke out of turn");
    if constexpr (std::same_as<Record, protocol::introduce>) {
      on_introduced(protocol::introduction::decode(record.payload));
    } else if constexpr (std::same_as<Record, protocol::reject>) {
      events_->on_rejected(record.payload);
    } else {
      if constexpr (std::same_as<Record, protocol::wake>) {
        bell_.woken();
      } else if (bell_.heard(record)) {
        socket_->send(protocol::wake{});
      }
      wake_fabric();  // What the peer is waiting for may need our progress.
    }
  });
}

void socket_path::on_introduced(const protocol::introduction& other) {
  try {
    meet(other);
  } catch (const error& failure) {
    return fail(failure.code(), failure.what());
  }
  connected_ = true;
  wake_fabric();
  events_->on_connected(other.data);
}

void socket_path::on_ended(int code) {
  if (connected_ && code == EPROTO) return fail(errc::protocol_violation, "the peer broke the protocol of its socket");
  if (connected_) return fail(errc::peer_lost, connection_ended);
  if (code == 0 || code == EPROTO || code == ECONNRESET || code == EPIPE) {
    return fail(errc::incompatible_peer, "it hung up, or did not answer as cofab on a connectionless provider does");
  }
  fail(classify_errno(code), fmt::format("connecting failed: {}", std::generic_category().message(code)));
}

// The dialler speaks first, so nothing honest arrives before the acceptor has been vetted.
void socket_path::deliver(std::span<const std::byte> packet) {
  bell_.packet_received();
  if (connected_ && events_) events_->on_packet(packet);
}

void socket_path::report_room() {
  if (events_) events_->on_room();
}

void socket_path::note_sent() noexcept {
  if (bell_.packet_sent() && socket_) socket_->send(protocol::wake{});
}

void socket_path::ask_to_be_woken() noexcept {
  if (!connected_ || !socket_) return;
  if (const auto notice = bell_.before_sleep()) socket_->send(*notice);
}

}  // namespace cofab::detail
