#include "link/packet/staged_link.hpp"

namespace cofab::detail {

using protocol::frame_header;
using protocol::packet_header_size;

staged_link::staged_link(loop& owner, std::shared_ptr<packet_path> path, std::shared_ptr<const staged_domain> on,
                         std::optional<std::uint32_t> rail_nic) noexcept
    : frame_link(owner, on->traits()),
      path_(std::move(path)),
      domain_(std::move(on)),
      rail_nic_(rail_nic),
      progress_(*this) {}

void staged_link::close() noexcept {
  path_->close();
  progress_.unlink();
}

void staged_link::fail(std::error_code code, std::string reason) {
  if (failure_) return;
  failure_ = code;
  reason_ = std::move(reason);
  owner_.defer(progress_);
}

void staged_link::progress() {
  if (failure_) return events_->on_broken(failure_, reason_);
  if (!open_packet_.empty() || flow_.is_open_in_backlog()) return;  // Sending it brings us back.
  send_backlog();
  if (flow_.owes_frame() && flow_.credits.may_send_empty()) {
    if (const std::span<std::byte> buffer = open_packet(); !buffer.empty()) {
      flow_.seal(buffer.data(), 0);
      send_open_packet(frame_header::size);
    }
  }
  if (std::exchange(room_wanted_, false)) events_->on_writable();
}

// Sending

// A packet's memory is the path's, and cannot be held. So a frame that has to be kept is built in the backlog.
std::span<std::byte> staged_link::begin_frame(std::size_t wanted) {
  assert(open_packet_.empty() && wanted <= flow_.peer_frame_size() - frame_header::size);
  const bool fits = packet_header_size + frame_header::size + wanted <= path_->packet_size();
  if (fits && flow_.next_in_line() && !flow_.keeps_frames()) {
    if (const std::span<std::byte> buffer = open_packet(); !buffer.empty()) return buffer.subspan(frame_header::size);
  }
  if (flow_.credits.may_send_records() && !flow_.backlog_is_full()) return flow_.begin_in_backlog();
  room_wanted_ = true;
  return {};
}

void staged_link::send_frame(std::size_t size) {
  if (flow_.is_open_in_backlog()) {
    flow_.end_in_backlog(size);
    send_backlog();
  } else {
    flow_.seal(&open_packet_[packet_header_size], size);
    send_open_packet(frame_header::size + size);
  }
  path_->stay_awake();
  owner_.defer(progress_);
}

void staged_link::send_backlog() {
  while (flow_.has_part() && !failure_) {
    const std::span<std::byte> buffer = open_packet();
    if (buffer.empty()) return;
    send_open_packet(flow_.cut_part(buffer));
  }
}

// Returns the room behind its number, or none if the path has no packet now.
std::span<std::byte> staged_link::open_packet() {
  open_packet_ = path_->begin_packet();
  if (open_packet_.empty()) return {};
  return open_packet_.subspan(packet_header_size,
                              std::min(open_packet_.size() - packet_header_size, protocol::wide_frame_size));
}

void staged_link::send_open_packet(std::size_t size) {
  assert(packet_header_size + size <= open_packet_.size());
  protocol::writer(std::exchange(open_packet_, {}).data()).put(next_packet_++);
  ++counts_->frames_sent;
  path_->send_packet(packet_header_size + size);
}

// Receiving

void staged_link::on_packet(std::span<const std::byte> packet) {
  if (failure_) return;
  try {
    protocol::reader in(packet);
    std::uint32_t number = 0;
    in.get(number);
    if (!order_.arrived(number, in.rest())) return;
    take_in(in.rest());
    while (events_ && order_.has_next()) take_in(order_.take_next());
  } catch (const protocol::violation& cause) {
    if (events_) fail(errc::protocol_violation, cause.reason());
  } catch (const std::bad_alloc&) {
    if (events_) fail(errc::out_of_resources, "out of memory");
  }
}

void staged_link::take_in(std::span<const std::byte> body) {
  protocol::reader in(body);
  const frame_header header = frame_header::decode(in);
  const std::span<const std::byte> records = flow_.receive(header, in.rest());
  flow_.credits.receive_reposted();
  if (!in.rest().empty()) path_->stay_awake();
  events_->on_frame(records);
  if (events_) owner_.defer(progress_);
}

}  // namespace cofab::detail
