#include "link/packet/staged_link.hpp"

#include <bit>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

using protocol::frame_header;
using protocol::violation;

// A packet's number and the header of a frame part.
constexpr std::size_t frame_offset = protocol::packet_header_size + protocol::record_header_size + 1;

}  // namespace

staged_link::staged_link(loop& owner, std::shared_ptr<packet_path> path, std::shared_ptr<const staged_domain> on,
                         std::optional<std::uint32_t> rail_nic) noexcept
    : link(owner, on->traits()),
      path_(std::move(path)),
      domain_(std::move(on)),
      rail_nic_(rail_nic),
      progress_(*this) {}

void staged_link::close() noexcept {
  path_->close();
  progress_.unlink();
}

void staged_link::learn_peer(std::uint32_t receives, std::size_t frame_size) noexcept {
  credits_.learn_peer_receives(receives);
  peer_frame_size_ = std::min(frame_size, protocol::medium_frame_size);
}

void staged_link::fail(std::error_code code, std::string reason) {
  if (failure_) return;
  failure_ = code;
  reason_ = std::move(reason);
  owner_.defer(progress_);
}

void staged_link::progress() {
  if (failure_) return events_->on_broken(failure_, reason_);
  if (!open_packet_.empty() || backlog_.frame_is_open()) return;  // Sending it brings us back.
  const bool empty_frame_due = (heartbeat_wanted_ || credits_.return_due()) && credits_.may_send_empty();
  if (empty_frame_due && !open_frame(0).empty()) seal_frame(0);
  send_queued();
  if (std::exchange(room_wanted_, false)) events_->on_writable();
}

void staged_link::tick() {
  heartbeat_wanted_ = !std::exchange(sent_since_tick_, false);
  if (parts_.empty()) parts_ = decltype(parts_)();
  owner_.defer(progress_);
}

// Sending

std::span<std::byte> staged_link::begin_frame(std::size_t wanted) {
  const std::span<std::byte> room = credits_.may_send_records() ? open_frame(wanted) : std::span<std::byte>();
  if (room.empty()) room_wanted_ = true;
  return room;
}

// In a packet if it can go next and fits, and otherwise behind the frames that wait.
std::span<std::byte> staged_link::open_frame(std::size_t wanted) {
  if (backlog_.empty() && frame_offset + frame_header::size + wanted <= path_->packet_size())
    open_packet_ = path_->begin_packet();
  if (!open_packet_.empty()) {
    const std::span<std::byte> frame = open_packet_.subspan(frame_offset);
    return frame.first(std::min(frame.size(), protocol::wide_frame_size)).subspan(frame_header::size);
  }
  if (backlog_.full()) return {};
  return backlog_.begin_frame().first(peer_frame_size_).subspan(frame_header::size);
}

void staged_link::send_frame(std::size_t size) {
  seal_frame(size);
  path_->stay_awake();
  owner_.defer(progress_);
}

void staged_link::seal_frame(std::size_t size) {
  ++counts_->frames_sent;
  sent_since_tick_ = true;
  heartbeat_wanted_ = false;
  const frame_header header{credits_.spend()};
  if (open_packet_.empty()) {
    header.encode(backlog_.end_frame(frame_header::size + size).data());
    return send_queued();
  }
  std::byte* const packet = std::exchange(open_packet_, {}).data();
  const protocol::frame_part whole{1, {packet + frame_offset, frame_header::size + size}};
  header.encode(protocol::encode_fields(whole, 0, protocol::writer(packet).put(next_packet_++).position()));
  path_->send_packet(frame_offset + whole.payload.size());
}

void staged_link::send_queued() {
  constexpr std::size_t part_header_size = frame_offset - protocol::packet_header_size;
  while (!backlog_.empty() && !failure_) {
    const std::span<std::byte> packet = path_->begin_packet();
    if (packet.empty()) return;
    protocol::writer(packet.data()).put(next_packet_++);
    std::size_t filled = protocol::packet_header_size;
    while (!backlog_.empty() && packet.size() - filled > part_header_size) {
      const std::span<const std::byte> left = backlog_.front();
      const std::size_t size = std::min(left.size(), packet.size() - filled - part_header_size);
      protocol::encode(protocol::frame_part{static_cast<std::uint8_t>(size == left.size()), left.first(size)}, 0,
                       &packet[filled]);
      backlog_.consume(size);
      filled += part_header_size + size;
    }
    path_->send_packet(filled);
  }
}

// Receiving

void staged_link::on_packet(std::span<const std::byte> packet) {
  if (failure_) return;
  const auto handle = [this](const auto& record, std::uint8_t /*lane*/) {
    if (events_ && !failure_) on_record(record);
  };
  try {
    protocol::reader in(packet);
    std::uint32_t number = 0;
    in.get(number);
    if (!order_.arrived(number, in.rest())) return;
    protocol::parse_packet(in, handle);
    while (events_ && order_.has_next()) protocol::parse_packet(protocol::reader(order_.take_next()), handle);
  } catch (const violation& cause) {
    if (events_) fail(errc::protocol_violation, cause.reason());
  } catch (const std::bad_alloc&) {
    if (events_) fail(errc::out_of_resources, "out of memory");
  }
}

void staged_link::on_record(const protocol::frame_part& record) {
  if (parts_.size() + record.payload.size() > protocol::wide_frame_size)
    throw violation("it sent a frame larger than agreed");
  std::span<const std::byte> frame = record.payload;
  if (record.last == 0 || !parts_.empty()) {
    parts_.insert(parts_.end(), frame.begin(), frame.end());
    frame = parts_;
  }
  if (record.last == 0) return;
  protocol::reader in(frame);
  credits_.frame_arrived(frame_header::decode(in).returned);
  credits_.receive_reposted();
  if (!in.rest().empty()) path_->stay_awake();
  events_->on_frame(in.rest());
  parts_.clear();
  if (events_) owner_.defer(progress_);
}

}  // namespace cofab::detail
