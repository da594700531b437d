#include "staging/staged_link.hpp"

#include <bit>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

using protocol::frame_header;
using protocol::violation;

constexpr std::size_t most_copied_in_a_turn = std::size_t{512} << 10U;
constexpr std::size_t most_replies = max_transfer_posts * rma_post::max_spans;

// A packet's number and the header of a frame part.
constexpr std::size_t frame_offset = protocol::packet_header_size + protocol::record_header_size + 1;
// Only a connected link has other sizes of receive.
constexpr std::uint8_t header_version = 1;

}  // namespace

class staged_link::packet_writer {
 public:
  packet_writer(std::span<std::byte> room, std::uint32_t number) noexcept : room_(room) {
    protocol::writer(room.data()).put(number);
  }

  /// Whether any record fits, with a byte of payload.
  [[nodiscard]] bool has_room() const noexcept { return room_.size() - size_ > longest_header; }

  /// How much of a payload fits.
  template <class Record>
  [[nodiscard]] std::size_t fit(std::size_t payload) const noexcept {
    return std::min(payload, room_.size() - size_ - protocol::encoded_size(Record{}));
  }

  template <class Record>
  void put(const Record& record) noexcept {
    protocol::encode(record, 0, room_.data() + size_);
    size_ += protocol::encoded_size(record);
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  static constexpr std::size_t longest_header = 28;

  std::span<std::byte> room_;
  std::size_t size_ = protocol::packet_header_size;
};

bool staged_link::job::advance_local(std::size_t size) noexcept {
  post.local[local].data += size;
  post.local[local].size -= size;
  if (post.local[local].size == 0) ++local;
  return local == post.local_count;
}

bool staged_link::job::advance_remote(std::size_t size) noexcept {
  post.remote[remote].address += size;
  post.remote[remote].size -= size;
  if (post.remote[remote].size == 0) ++remote;
  return remote == post.remote_count;
}

staged_link::staged_link(loop& owner, std::shared_ptr<packet_path> path, std::shared_ptr<const staged_domain> keys,
                         std::optional<std::uint32_t> rail_nic) noexcept
    : link(owner, keys->traits()),
      path_(std::move(path)),
      keys_(std::move(keys)),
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

// What a NIC does about a bad key.
void staged_link::refuse_access() { fail(errc::peer_lost, "the peer named memory that it has no access to"); }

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

// In a packet if it can go next and fits, and otherwise behind the posts that wait.
std::span<std::byte> staged_link::open_frame(std::size_t wanted) {
  if (posts_.empty() && frame_offset + frame_header::size + wanted <= path_->packet_size())
    open_packet_ = path_->begin_packet();
  if (!open_packet_.empty()) {
    const bool wide = credits_.next_size() == protocol::receive_size::wide;
    const std::span<std::byte> frame = open_packet_.subspan(frame_offset);
    return frame.first(std::min(frame.size(), wide ? protocol::wide_frame_size : peer_frame_size_))
        .subspan(frame_header::size);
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
    header.encode(header_version, backlog_.end_frame(frame_header::size + size).data());
    posts_.add(job::kind::frame, {});
    return send_queued();
  }
  std::byte* const packet = std::exchange(open_packet_, {}).data();
  const protocol::frame_part whole{1, {packet + frame_offset, frame_header::size + size}};
  header.encode(header_version,
                protocol::encode_fields(whole, 0, protocol::writer(packet).put(next_packet_++).position()));
  path_->send_packet(frame_offset + whole.payload.size());
}

// Left for the end of the turn, so that small transfers share packets.
bool staged_link::post_rma(const rma_post& post) {
  if (!open_packet_.empty()) {  // What is yet to be written in that frame would overtake it.
    room_wanted_ = true;
    return false;
  }
  if (post.reading) reads_.add(job::kind::read, post);
  posts_.add(post.reading ? job::kind::read : job::kind::write, post);
  path_->stay_awake();
  owner_.defer(progress_);
  return true;
}

void staged_link::send_queued() {
  for (std::size_t copied = 0; (!posts_.empty() || !replies_.empty() || landed_ != 0) && !failure_;) {
    if (copied >= most_copied_in_a_turn) return owner_.defer(progress_);
    const std::span<std::byte> room = path_->begin_packet();
    if (room.empty()) return;
    packet_writer out(room, next_packet_++);
    if (landed_ != 0) out.put(protocol::writes_landed{std::exchange(landed_, 0)});
    // They take turns to go first, so that the peer's reads cannot starve our frames.
    const bool replies_first = next_packet_ % 2 == 0;
    fill(out, replies_first ? replies_ : posts_);
    fill(out, replies_first ? posts_ : replies_);
    path_->send_packet(out.size());
    copied += out.size();
  }
}

void staged_link::fill(packet_writer& out, job_queue& from) {
  while (!from.empty() && out.has_room() && !failure_) {
    job& next = from.front();
    if (next.what == job::kind::frame   ? put_frame(out)
        : next.what == job::kind::write ? put_write(out, next)
        : next.what == job::kind::read  ? put_read(out, next)
                                        : put_reply(out, next)) {
      from.drop_front();
    }
  }
}

// Each of these adds one record, and returns whether it was the job's last.

bool staged_link::put_frame(packet_writer& out) {
  const std::span<const std::byte> left = backlog_.front();
  const std::size_t size = out.fit<protocol::frame_part>(left.size());
  const bool last = size == left.size();
  out.put(protocol::frame_part{static_cast<std::uint8_t>(last), left.first(size)});
  backlog_.consume(size);
  return last;
}

bool staged_link::put_write(packet_writer& out, job& write) {
  const local_span from = write.post.local[write.local];
  const remote_span to = write.post.remote[write.remote];
  const std::size_t size = out.fit<protocol::write_part>(std::min(from.size, to.size));
  write.advance_remote(size);
  const bool last = write.advance_local(size);
  const unsigned slot = last ? write.post.slot : rma_post::silent;
  out.put(protocol::write_part{to.key, to.address, static_cast<std::uint8_t>(slot), {from.data, size}});
  if (slot != rma_post::silent) writing_ |= std::uint64_t{1} << slot;
  return last;
}

bool staged_link::put_read(packet_writer& out, job& read) {
  const remote_span from = read.post.remote[read.remote];
  out.put(protocol::read_request{from.key, from.address, from.size});
  asked_ += from.size;
  return read.advance_remote(from.size);
}

bool staged_link::put_reply(packet_writer& out, job& reply) {
  const std::byte* const memory = keys_->resolve(reply.post.remote[0], false);
  if (!memory) {
    refuse_access();
    return false;
  }
  const std::size_t size = out.fit<protocol::read_part>(reply.post.remote[0].size);
  out.put(protocol::read_part{{memory, size}});
  path_->stay_awake();
  if (!reply.advance_remote(size)) return false;
  --reply_count_;
  return true;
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
  credits_.frame_arrived(frame_header::decode(header_version, in).returned);
  credits_.receive_reposted(protocol::receive_size::wide);
  if (!in.rest().empty()) path_->stay_awake();
  events_->on_frame(in.rest());
  parts_.clear();
  if (events_) owner_.defer(progress_);
}

void staged_link::on_record(const protocol::write_part& record) {
  if (record.slot > rma_post::silent) throw violation("it named a slot that does not exist");
  std::byte* const memory = keys_->resolve({record.address, record.payload.size(), record.key}, true);
  if (!memory) return refuse_access();
  protocol::writer(memory).put_bytes(record.payload);
  path_->stay_awake();
  if (record.slot == rma_post::silent) return;
  landed_ |= std::uint64_t{1} << record.slot;
  owner_.defer(progress_);
}

void staged_link::on_record(const protocol::writes_landed& record) {
  if ((record.number & ~writing_) != 0) throw violation("it confirmed a write that was never made");
  writing_ &= ~record.number;
  path_->stay_awake();
  for (std::uint64_t slots = record.number; events_ && slots != 0; slots &= slots - 1) {
    events_->on_transferred(static_cast<unsigned>(std::countr_zero(slots)), 0);
  }
}

void staged_link::on_record(const protocol::read_request& record) {
  if (++reply_count_ > most_replies) throw violation("it has too many reads unanswered");
  replies_.add(job::kind::reply,
               {.local = {}, .remote = {{{record.address, record.size, record.key}}}, .remote_count = 1});
  owner_.defer(progress_);
}

void staged_link::on_record(const protocol::read_part& record) {
  if (asked_ == 0 || record.payload.size() > asked_) throw violation("it answered a read that was never made");
  asked_ -= record.payload.size();
  job& read = reads_.front();
  path_->stay_awake();
  for (protocol::reader in(record.payload); !in.rest().empty();) {
    const local_span into = read.post.local[read.local];
    const std::size_t size = std::min(into.size, in.rest().size());
    protocol::writer(into.data).put_bytes(in.take(size));
    if (!read.advance_local(size)) continue;
    if (!in.rest().empty()) throw violation("it answered a read with too many bytes");
    const unsigned slot = read.post.slot;
    reads_.drop_front();
    return events_->on_transferred(slot, 0);
  }
}

}  // namespace cofab::detail
